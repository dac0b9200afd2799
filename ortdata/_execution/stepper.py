"""The hot loop: bind a batch, run the step, and nothing else."""

from typing import Any

import numpy as np

from ortdata._backends import STARTS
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
        self._table_key = (0, 1.0)
        recipe = programs.recipe
        self._table = scalar_table(recipe.optimizer, recipe.layout, 0, 1.0)
        self._scalars: Any = self._table[:1].copy()
        self._losses = {np.dtype(kind): np.zeros((), kind) for kind in (np.float32, np.float64)}
        # Whether batches have run whose update is still to come.
        self.is_inside_step = False
        # Whether rank 0 has ended the epoch, or a step was refused.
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
            losses = (self._take_all if program.repeats else self._take_each)(program, batches)
        tally.add(losses, weights[: len(losses)], batches.block.rows)
        self.is_halted = self._state.has_refused

    def begin(self, accumulate: int) -> None:
        """Called before the first batch of an epoch."""
        self.is_halted = False
        self._state.forget_refusal()

    def finish(self, tally: Tally, halt: bool) -> None:
        """Called after the last batch of an epoch. `halt` asks the other ranks to end theirs."""

    def _bind_scalars(self, program: Program) -> None:
        program.share({name: self._scalars[name].reshape(()) for name in self._scalars.dtype.names})
        program.share({LOSS: self._losses[program.outputs[LOSS]]})

    def _take_all(self, program: Program, batches: Batches) -> list[float]:
        """Take the steps in one call, which moves through the block by itself."""
        (arrays, starts, _), first = batches.block, self._state.steps
        if not len(starts):
            return []
        records, losses = self._records(len(starts)), np.zeros(len(starts), program.outputs[LOSS])
        columns = {name: records[name].copy() for name in records.dtype.names}
        columns |= {name: arrays[index] for index, name in program.fed.items()}
        program.run_once(columns | {STARTS: np.asarray(starts, np.int64), LOSS: losses})
        return losses[: self._state.steps - first + 1].tolist()

    def _take_each(self, program: Program, batches: Batches) -> list[float]:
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
        records = self._records(len(starts)).view(f"V{len(scalars)}").tolist()
        for start, record in zip(starts, records, strict=True):
            bind, binding = sides[state.steps & 1]
            for name, dtype, shape, address, stride in inputs:
                bind(name, host, dtype, shape, address + start * stride)
            scalars[:] = record
            run(binding, None)
            is_taken = state.commit()
            losses.append(loss[0])
            if not is_taken:
                break
        return losses

    def _records(self, count: int) -> Any:
        """The scalars of the next so many steps, as a structured array."""
        records, done = np.empty(count, self._table.dtype), 0
        while done < count:
            stretch, offset = divmod(self._state.steps + done, STRETCH)
            if self._table_key != (key := (stretch, self._state.rate_scale)):
                recipe = self._programs.recipe
                self._table = scalar_table(recipe.optimizer, recipe.layout, *key)
                self._table_key = key
            part = self._table[offset : offset + count - done]
            records[done : done + len(part)] = part
            done += len(part)
        return records
