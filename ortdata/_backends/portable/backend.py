"""The back end of ONNX Runtime's own CPU kernels: the reference, and the fallback."""

import math
from collections.abc import Mapping
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from ortdata._backends.base import Backend
from ortdata._backends.program import EMBED_UP_TO, RUNNING, BoundProgram, runtime_errors
from ortdata._backends.serializing import Serialized, serialize
from ortdata._backends.state import State
from ortdata._step import LOSS, RNG_COUNTER, Built, GraphKind, RunningLoss, Shares, Signature
from ortdata.loader import Block, row_bytes


class PortableBackend(Backend):
    """Keeps the state on the host, and calls the runtime once for each step."""

    # The sums of a step's batches so far, unless `sums` holds them.
    _earlier: np.ndarray | None = None

    def compile(self, built: Built, signature: Signature) -> Serialized:
        return serialize(built.outputs, embed_up_to=EMBED_UP_TO)

    def take_steps(
        self, program: BoundProgram, block: Block, shares: Shares, loss: RunningLoss
    ) -> bool:
        with self.lock:
            first = self.state.steps
            loss.add(self._steps(program, block), shares)
            return self._is_sound(first + len(block.starts))

    def add_gradients(
        self, program: BoundProgram, batch: Block, rng_counter: int, is_first: bool
    ) -> None:
        if is_first:
            self._earlier = None
        elif self._earlier is None:
            self._earlier = self.sums.buffer.copy()
        self._scalars[RNG_COUNTER] = rng_counter
        program.run(program.batch(batch.arrays, batch.starts[0], batch.rows))
        if self._earlier is not None:
            self._earlier += self.sums.buffer

    def collect_sums(self, is_shared: bool) -> None:
        if self._earlier is not None:
            self.sums.buffer[...], self._earlier = self._earlier, None

    def update(self, is_shared: bool) -> tuple[list[float], bool]:
        program, steps = self.program(GraphKind.UPDATE, ()), self.state.steps
        self._scalars[...] = self.next_scalars(1)
        program.run({}, "update the weights")
        self._commit(steps, program.losses[0])
        return program.losses.tolist(), self._is_sound(steps + 1)

    def _steps(self, program: BoundProgram, block: Block) -> Any:
        """The hot loop: bind each batch by its offset into the block, and run. Gives the losses."""
        arrays, starts, rows = block
        inputs = [
            (name, x.dtype, [rows, *x.shape[1:]], x.ctypes.data, row_bytes(x))
            for name, x in ((name, arrays[index]) for index, name in program.fed.items())
        ]
        sides = [(binding.bind_pointer, binding.native) for binding in program.bindings]
        run, host = program.bindings[0].run_bound, program.bindings[0].host
        scalars, losses, found = self._scalars.view(np.uint8).data, program.losses.data, []
        records = self.next_scalars(len(starts)).view(f"V{len(scalars)}").tolist()
        with runtime_errors(RUNNING):
            for step, start, record in zip(count(self.state.steps), starts, records):
                bind, binding = sides[step & 1]
                for name, dtype, shape, address, stride in inputs:
                    bind(name, host, dtype, shape, address + start * stride)
                scalars[:] = record
                run(binding, None)
                found.append(losses.tolist())
                if not self._commit(step, losses[0]):
                    break
        return list(zip(*found, strict=True))

    def _commit(self, step: int, loss: float) -> bool:
        """Make the step that has just run count, unless its loss is not finite."""
        if is_finite := math.isfinite(loss):
            self.state.steps = step + 1
        return is_finite

    def _is_sound(self, steps: int) -> bool:
        return self.state.steps == steps and self.state.is_finite()

    @cached_property
    def _scalars(self) -> Any:
        """Where the programs that train read their scalars."""
        return self.next_scalars(1).copy()

    def _new_state(self, weights: Mapping[str, np.ndarray]) -> State:
        return State(self.recipe.layout, weights)

    def _load(self, kind: GraphKind, built: Built, signature: Signature) -> BoundProgram:
        compiled = self.compile(built, signature)
        program = self._bound(built, signature, compiled)
        program.share(compiled.constants)
        if kind in (GraphKind.SUMS, GraphKind.UPDATE):
            program.share(self.sums.views)
        if kind in (GraphKind.STEP, GraphKind.UPDATE):
            names = self._loss_names
            program.losses = np.zeros(len(names), program.outputs[LOSS])
            program.share({name: program.losses[at, ...] for at, name in enumerate(names)})
        if kind in (GraphKind.STEP, GraphKind.SUMS, GraphKind.UPDATE):
            program.share({n: self._scalars[n].reshape(()) for n in self._scalars.dtype.names})
        return program
