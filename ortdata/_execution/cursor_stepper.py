"""Steps on a device. The host fills a few small tables for a block, and then only replays."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from math import prod

import numpy as np

from ortdata._compiler import Serialized, make_capturable
from ortdata._execution.feed import Batches, Feed, LoaderFeed
from ortdata._execution.programs import Program, Programs, runtime_errors
from ortdata._execution.staging import Pooled, PoolFeed
from ortdata._execution.stepper import Stepper
from ortdata._execution.tally import Tally
from ortdata._runtime import DeviceArray, Replayer, Scratch, Wiring
from ortdata._step import CURSOR, LAST_LOSS, ROWS, SHARES, SUMS, CursorGraph, next_name

Arrays = Mapping[str, DeviceArray]

# Bounds on the tables: their lines, and the row numbers in all of them.
_MAX_LINES, _MAX_NUMBERS = 256, 2**20
# Several steps share a replay only where launching it is a large part of their time.
_MAX_STEPS, _MAX_NODES, _MAX_WEIGHTS = 15, 1500, 2**20


class _ReplayedProgram(Program):
    def _load(self, serialized: Serialized, programs: Programs) -> None:
        graph, shape = serialized.model.graph, self.signature[0].shape
        make_capturable(graph)
        self.nodes = len(graph.node)
        self.replayer = Replayer(
            partial(programs.session, serialized.model.SerializeToString()),
            None if isinstance(shape[0], int) else "the batches have too many different shapes",
        )
        self._constants = programs.placed(serialized.constants)

    def wiring(self, inputs: Arrays, outputs: Arrays) -> Wiring:
        offered = {**self._constants, **inputs}
        return Wiring.of({name: x for name, x in offered.items() if name in self._inputs}, outputs)


class CursorStepper(Stepper):
    def __init__(self, programs: Programs) -> None:
        super().__init__(programs)
        self._scratches: dict[object, Scratch] = defaultdict(partial(Scratch, programs.device))
        empty = partial(DeviceArray.empty, device=programs.device)
        # Like the state, these alternate between two sides.
        self._progress = [
            {CURSOR: empty((), np.int64), SUMS: empty((2,), np.float64)} for _ in range(2)
        ]
        self._last_loss = empty((), np.float64)
        self._explained: set[str] | None = None

    def feeding(self, feed: Feed, verbose: bool) -> Feed:
        self._explained = set() if verbose else None
        is_loader = isinstance(feed, LoaderFeed)
        return PoolFeed(feed._data, self._programs.device) if is_loader else feed

    def run(self, batches: Batches, tally: Tally) -> None:
        if batches.block.rows == 0:
            tally.add([], [], 0)
            return
        single = self._programs.prepare_as(_ReplayedProgram, CursorGraph(1), batches)
        batches, weights = self._programs.weighed(self._pooled(batches._replace(unchecked=())))
        _, starts, rows = batches.block
        lines = int(np.clip(_MAX_NUMBERS // rows, 1, _MAX_LINES))
        tally.last = 0.0
        for first in range(0, len(starts), lines):
            part = batches._replace(block=batches.block._replace(starts=starts[first:][:lines]))
            tables = self._tables(part, weights[first:][:lines], lines)
            self._replay(self._schedule(single, part), part, tables, tally)
        for weight in weights:
            tally.weight += weight
        tally.rows += rows * len(weights)
        self._explain(single.replayer.obstacle)

    def _pooled(self, batches: Batches) -> Batches:
        """A batch that does not come from a loader is uploaded now."""
        if isinstance(batches.block.arrays[0], Pooled):
            return batches
        arrays = tuple(
            Pooled(host, self._scratches[index, host.dtype].shaped(host.shape, host.dtype))
            for index, host in enumerate(batches.block.arrays)
        )
        for array in arrays:
            array.pool.write(array.host)
        return batches._replace(block=batches.block._replace(arrays=arrays))

    def _tables(self, batches: Batches, weights: Sequence[float], lines: int) -> Arrays:
        """Each is as long whatever the number of batches, so that one graph serves them all."""
        arrays, starts, rows = batches.block
        scalars = self._records(len(starts))
        columns = {name: scalars[name] for name in self._scalars.dtype.names}
        positions = np.add.outer(np.asarray(starts, np.int64), np.arange(rows))
        columns[ROWS] = arrays[0].in_pool(positions).astype(np.int64, copy=False)
        columns[SHARES] = np.column_stack([weights, np.full(len(starts), rows, np.float64)])
        tables = {}
        for name, column in columns.items():
            tables[name] = self._scratches[name].shaped((lines, *column.shape[1:]), column.dtype)
            tables[name][: len(column)].write(column)
        return tables

    def _schedule(
        self, single: _ReplayedProgram, batches: Batches
    ) -> list[tuple[_ReplayedProgram, int, int]]:
        """Each program, with its steps in a replay, and its number of replays."""
        count, steps = len(batches.block.starts), self._steps_per_replay(single)
        if steps == 1 or count < steps:
            return [(single, 1, count)]
        several = self._programs.prepare_as(_ReplayedProgram, CursorGraph(steps), batches)
        return [(several, steps, count // steps), (single, 1, count % steps)]

    def _steps_per_replay(self, single: _ReplayedProgram) -> int:
        """An odd number, so that a replay ends on the state's other side, as one step does."""
        weights = sum(prod(group.shape) for group in self._state.layout.trained)
        if single.replayer.obstacle or weights > _MAX_WEIGHTS:
            return 1
        return max(min(_MAX_STEPS, _MAX_NODES // single.nodes) - 1, 0) | 1

    def _replay(
        self,
        schedule: list[tuple[_ReplayedProgram, int, int]],
        batches: Batches,
        tables: Arrays,
        tally: Tally,
    ) -> None:
        state, arrays = self._state, batches.block.arrays
        self._progress[state.side][CURSOR].write(0)
        self._progress[state.side][SUMS].write([tally.total, tally.total_by_rows])
        for program, steps, replays in schedule:
            shared = {name: arrays[index].pool for index, name in program.fed.items()} | {**tables}
            wirings = [self._wiring(program, shared, side) for side in (0, 1)]
            with runtime_errors("run the model on this batch"):
                for _ in range(replays):
                    program.replayer.run(wirings[state.side])
                    state.steps += steps
        tally.total, tally.total_by_rows = self._progress[state.side][SUMS].read().tolist()
        tally.last = self._last_loss.read().item()

    def _wiring(self, program: _ReplayedProgram, shared: Arrays, side: int) -> Wiring:
        current, other = (self._state.sides[k] | self._progress[k] for k in (side, 1 - side))
        following = {next_name(name): array for name, array in other.items()}
        return program.wiring({**shared, **current}, following | {LAST_LOSS: self._last_loss})

    def _explain(self, obstacle: str | None) -> None:
        if obstacle and self._explained is not None and obstacle not in self._explained:
            self._explained.add(obstacle)
            print(f"The step runs without a CUDA graph: {obstacle}.", file=sys.stderr)
