"""The hot loop: bind a batch, run the step, and nothing else."""

from typing import Any

import numpy as np

from ortdata._execution.feed import Batches, Feed
from ortdata._execution.programs import Program, Programs, runtime_errors
from ortdata._execution.tally import Tally
from ortdata._step import LOSS, STRETCH, scalar_table, step_graph
from ortdata.loader import row_bytes


class Stepper:
    """Takes a step for each batch, binding it by its offset into the block."""

    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._state = programs.state
        self._table_key: tuple[int, float] | None = None
        self._table: list[bytes] = []
        recipe = programs.recipe
        self._scalars: Any = scalar_table(recipe.optimizer, recipe.layout, 0, 1.0)[:1].copy()
        self._losses = {np.dtype(kind): np.zeros((), kind) for kind in (np.float32, np.float64)}
        # Whether batches have run whose update is still to come.
        self.is_inside_step = False
        # Whether rank 0 has ended the epoch.
        self.is_halted = False

    def feeding(self, feed: Feed, verbose: bool) -> Feed:
        """Called before a fit. Gives the feed to use."""
        return feed

    def run(self, batches: Batches, tally: Tally) -> None:
        if batches.block.rows == 0:
            tally.add([], [], 0)
            return
        program = self._programs.prepare(step_graph, batches, self._bind_scalars)
        batches, weights = self._programs.weighed(batches)
        with program.lock, runtime_errors("run the model on this batch"):
            losses = self._take_steps(program, batches)
        tally.add(losses, weights, batches.block.rows)

    def begin(self, accumulate: int) -> None:
        """Called before the first batch of an epoch."""

    def finish(self, tally: Tally, halt: bool) -> None:
        """Called after the last batch of an epoch. `halt` asks the other ranks to end theirs."""

    def _bind_scalars(self, program: Program) -> None:
        program.share({name: self._scalars[name].reshape(()) for name in self._scalars.dtype.names})
        program.share({LOSS: self._losses[program.outputs[LOSS]]})

    def _take_steps(self, program: Program, batches: Batches) -> list[float]:
        arrays, starts, rows = batches.block
        inputs = [
            (name, x.dtype, [rows, *x.shape[1:]], x.ctypes.data, row_bytes(x))
            for name, x in ((name, arrays[index]) for index, name in program.fed.items())
        ]
        sides = [(binding.bind_pointer, binding.native) for binding in program.bindings]
        run, host = program.bindings[0].run_bound, program.bindings[0].host
        state, scalars = self._state, self._scalars.view(np.uint8).data
        loss = self._losses[program.outputs[LOSS]].reshape(1).data
        losses: list[float] = []
        for start, record in zip(starts, self._records(len(starts)), strict=True):
            bind, binding = sides[state.steps & 1]
            for name, dtype, shape, address, stride in inputs:
                bind(name, host, dtype, shape, address + start * stride)
            scalars[:] = record
            run(binding, None)
            state.steps += 1
            losses.append(loss[0])
        return losses

    def _records(self, count: int) -> list[bytes]:
        """The scalars of the next so many steps."""
        records: list[bytes] = []
        while len(records) < count:
            stretch, offset = divmod(self._state.steps + len(records), STRETCH)
            if self._table_key != (key := (stretch, self._state.rate_scale)):
                recipe = self._programs.recipe
                table = scalar_table(recipe.optimizer, recipe.layout, *key)
                self._table, self._table_key = table.view(f"V{table.itemsize}").tolist(), key
            records += self._table[offset : offset + count - len(records)]
        return records
