"""The back end of a GPU. The host fills a few small tables for a block, and then only replays."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from math import prod
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnx

from ortdata._backends.base import Backend
from ortdata._backends.cuda.compiling import compiled_for_device
from ortdata._backends.cuda.index_check import IndexCheck
from ortdata._backends.cuda.placement import warn_of_cpu
from ortdata._backends.cuda.staging import Staging
from ortdata._backends.cuda.state import DeviceState
from ortdata._backends.program import EMBED_UP_TO, RUNNING, Program, runtime_errors
from ortdata._backends.serializing import Serialized
from ortdata._runtime import DeviceArray, Replayer, Session, Wiring
from ortdata._step import (
    BUILDERS,
    CURSOR,
    LAST_LOSS,
    LOSS,
    PART,
    ROWS,
    SHARES,
    SUMS,
    Built,
    CursorGraph,
    GraphKind,
    Recipe,
    RunningLoss,
    Shares,
    Signature,
    next_name,
    running_sums_graph,
)
from ortdata.loader import BatchRange, Block, Rows

Arrays = Mapping[str, DeviceArray]

# Bounds on the tables: their lines, and the row numbers in all of them.
_MAX_LINES, _MAX_NUMBERS = 256, 2**20
# Several steps share a replay only where launching it is a large part of their time.
_MAX_STEPS, _MAX_NODES, _MAX_WEIGHTS = 15, 1500, 2**20


class ReplayedProgram(Program):
    """A program that runs as CUDA graphs, one for each wiring."""

    def __init__(
        self,
        built: Built,
        signature: Signature,
        model: onnx.ModelProto,
        constants: Arrays,
        session: Callable[..., Session],
    ) -> None:
        super().__init__(built, signature, model)
        self.nodes, self._constants = len(model.graph.node), constants
        is_dynamic = any(isinstance(field.shape[0], str) for field in signature)
        obstacle = "the batches have too many different shapes" if is_dynamic else None
        with runtime_errors("load the model"):
            self.replayer = Replayer(partial(session, model.SerializeToString()), obstacle)

    def wiring(self, inputs: Arrays, outputs: Arrays) -> Wiring:
        offered = {**self._constants, **inputs}
        return Wiring.of({name: x for name, x in offered.items() if name in self.inputs}, outputs)

    def pools(self, block: Block) -> dict[str, DeviceArray]:
        return {name: block.arrays[index].pool for index, name in self.fed.items()}


class CudaBackend(Backend):
    """Keeps the state, the rows and the sums on the device, and replays captured graphs.

    Each step finds its batch by a cursor. The host learns of a divergence from the summed loss.
    """

    builders = BUILDERS | {GraphKind.STEP: CursorGraph(1), GraphKind.SUMS: running_sums_graph}
    checks_each_block = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._staging, self._index_check = Staging(self.device), IndexCheck()
        self._uploaded: WeakValueDictionary[bytes, DeviceArray] = WeakValueDictionary()

    def set_recipe(self, recipe: Recipe) -> None:
        super().set_recipe(recipe)
        self._index_check = IndexCheck()

    def staged(
        self,
        arrays: tuple[Any, ...],
        resident: Sequence[Any] | None,
        ranges: Sequence[BatchRange],
        order: np.ndarray | None,
    ) -> Iterator[Block]:
        return self._staging.blocks(arrays, resident, ranges, order)

    def check_indices(self, kind: GraphKind, data: Rows, signature: Signature) -> None:
        with self.lock:
            self._index_check.check(self.recipe, kind, data, signature)

    def compile(self, built: Built, signature: Signature) -> Serialized:
        return compiled_for_device(built.outputs, self.device, self.library, self.tf32, EMBED_UP_TO)

    def take_steps(
        self, program: ReplayedProgram, block: Block, shares: Shares, loss: RunningLoss
    ) -> bool:
        block = self._staging.pooled(block)
        lines = min(max(_MAX_NUMBERS // block.rows, 1), _MAX_LINES)
        loss.widen(len(shares))
        for first in range(0, len(block.starts), lines):
            part = block._replace(starts=block.starts[first : first + lines])
            weights = [column[first : first + lines] for column in shares]
            tables = self._tables(part, weights, lines)
            loss.advance(*self._replay_steps(program, part, tables, loss.totals), weights)
        return True

    def add_gradients(
        self, program: ReplayedProgram, batch: Block, rng_counter: int, is_first: bool
    ) -> None:
        batch, (earlier, following) = self._staging.pooled(batch), self._device_sums
        part = np.array([rng_counter, not is_first], np.float64)
        tables = {ROWS: _row_numbers(batch)[0], PART: part}
        inputs = {name: self._staging.table(name, values) for name, values in tables.items()}
        inputs |= program.pools(batch) | self.state.current | earlier
        self._replay(program, inputs, _as_next(following))
        self._device_sums.reverse()

    def collect_sums(self, is_shared: bool) -> None:
        for name, view in self.sums.views.items() if is_shared else ():
            view[...] = self._device_sums[0][name].read()

    def update(self, is_shared: bool) -> tuple[list[float], bool]:
        program, state, table = self.program(GraphKind.UPDATE, ()), self.state, self._staging.table
        for name, view in self.sums.views.items() if is_shared else ():
            self._device_sums[0][name].write(view)
        (record,) = self.next_scalars(1)
        inputs = {name: table(name, record[name]) for name in record.dtype.names}
        zero = np.zeros((), program.outputs[LOSS])
        losses = {name: table(name, zero) for name in self._loss_names}
        inputs |= state.current | self._device_sums[0]
        self._replay(program, inputs, _as_next(state.sides[1 - state.side]) | losses)
        state.steps += 1
        return [loss.read().item() for loss in losses.values()], True

    def _tables(self, block: Block, shares: Shares, lines: int) -> Arrays:
        """Each is as long whatever the number of batches, so that one graph serves them all."""
        scalars = self.next_scalars(len(block.starts))
        columns = {name: scalars[name] for name in scalars.dtype.names}
        columns |= {ROWS: _row_numbers(block), SHARES: np.array(shares, np.float64).T}
        return {name: self._staging.table(name, column, lines) for name, column in columns.items()}

    def _replay_steps(
        self, single: ReplayedProgram, block: Block, tables: Arrays, totals: list[float]
    ) -> tuple[list[float], float]:
        """Gives the totals of the running loss after the block's steps, and the last loss."""
        state, count, steps = self.state, len(block.starts), self._steps_per_replay(single)
        schedule = [(single, 1, count)]
        if 1 < steps <= count:
            several = self.program(GraphKind.STEP, single.signature, CursorGraph(steps))
            schedule = [(several, steps, count // steps), (single, 1, count % steps)]
        progress, last_loss = self._progress
        progress[state.side][CURSOR].write(0)
        progress[state.side][SUMS].write(totals)
        sides = [state.sides[side] | progress[side] for side in (0, 1)]
        for program, stride, replays in schedule:
            shared = {**program.pools(block), **tables}
            wirings = [
                program.wiring(shared | current, _as_next(other) | {LAST_LOSS: last_loss})
                for current, other in (sides, sides[::-1])
            ]
            with runtime_errors(RUNNING), program.replayer.queued():
                for _ in range(replays):
                    program.replayer.run(wirings[state.side])
                    state.steps += stride
        self.obstacle = single.replayer.obstacle
        return progress[state.side][SUMS].read().tolist(), last_loss.read().item()

    def _steps_per_replay(self, single: ReplayedProgram) -> int:
        """An odd number, so that a replay ends on the state's other side, as one step does."""
        weights = sum(prod(group.shape) for group in self.recipe.layout.trained)
        if single.replayer.obstacle or weights > _MAX_WEIGHTS:
            return 1
        return max(min(_MAX_STEPS, _MAX_NODES // single.nodes) - 1, 0) | 1

    def _replay(self, program: ReplayedProgram, inputs: Arrays, outputs: Arrays) -> None:
        with runtime_errors(RUNNING), program.replayer.queued():
            program.replayer.run(program.wiring(inputs, outputs))
        self.obstacle = program.replayer.obstacle or self.obstacle

    @cached_property
    def _progress(self) -> tuple[list[dict[str, DeviceArray]], DeviceArray]:
        """The cursor and the running loss, on two sides as the state is, and the last loss."""
        empty, columns = partial(DeviceArray.empty, device=self.device), 2 * len(self._loss_names)
        sides = [{CURSOR: empty((), np.int64), SUMS: empty((columns,), float)} for _ in range(2)]
        return sides, empty((), float)

    @cached_property
    def _device_sums(self) -> list[dict[str, DeviceArray]]:
        """A batch reads the first of these and writes the second. Then they change places."""
        views, empty = self.sums.views, partial(DeviceArray.empty, device=self.device)
        return [{name: empty(x.shape, x.dtype) for name, x in views.items()} for _ in range(2)]

    def _new_state(self, weights: Mapping[str, np.ndarray]) -> DeviceState:
        return DeviceState(self.recipe.layout, weights, self.device)

    def _load(self, kind: GraphKind, built: Built, signature: Signature) -> Program:
        compiled = self.compile(built, signature)
        model = compiled.model
        constants = {name: self._upload(array) for name, array in compiled.constants.items()}
        if kind in (GraphKind.STEP, GraphKind.SUMS, GraphKind.UPDATE):
            replayed = ReplayedProgram(built, signature, model, constants, self.session)
            warn_of_cpu(model.graph, replayed.replayer.nodes_on_cpu())
            return replayed
        program = self._bound(built, signature, compiled)
        warn_of_cpu(model.graph, program.session.nodes_on_cpu())
        program.share(constants)
        return program

    def _upload(self, array: np.ndarray) -> DeviceArray:
        """A large constant on the device, where every program shares one copy of it."""
        key = hashlib.sha1(array.data).digest() + f"{array.dtype}{array.shape}".encode()
        if (uploaded := self._uploaded.get(key)) is None:
            self._uploaded[key] = uploaded = DeviceArray.upload(array, self.device)
        return uploaded


def _as_next(arrays: Arrays) -> dict[str, DeviceArray]:
    return {next_name(name): array for name, array in arrays.items()}


def _row_numbers(block: Block) -> np.ndarray:
    """For each batch of a pooled block, where its rows lie in the pools."""
    positions = np.add.outer(np.asarray(block.starts, np.int64), np.arange(block.rows))
    return block.arrays[0].in_pool(positions).astype(np.int64, copy=False)
