"""Steps on a device whose gradients are summed over several batches, several ranks, or both."""

from typing import Any

import numpy as np

from ortdata._execution.device.replaying import ReplayedProgram, Staging
from ortdata._execution.feed import Batches, Feed
from ortdata._execution.programs import Programs, runtime_errors
from ortdata._execution.ranks import Ranks
from ortdata._execution.split_stepper import SplitStepper
from ortdata._runtime import DeviceArray
from ortdata._step import (
    LOSS,
    PART,
    ROWS,
    next_name,
    running_sums_graph,
    update_graph,
)


class DeviceSplitStepper(SplitStepper):
    """Each batch and each update is a replay. The sums come to the host only for other ranks."""

    def __init__(self, programs: Programs, ranks: Ranks) -> None:
        super().__init__(programs, ranks)
        self._staging, dtype = Staging(programs.device), self._sums.dtype
        # A batch reads the first of these and writes the second. Then they change places.
        self._totals = [
            {name: DeviceArray.empty(dims, dtype, programs.device) for name, dims in shapes}
            for shapes in [self._shapes.items()] * 2
        ]
        self._exchanged = list(self._shapes) if ranks.size > 1 else []

    def feeding(self, feed: Feed, verbose: bool) -> Feed:
        return self._staging.feeding(feed, verbose)

    def _prepare(self, batches: Batches) -> tuple[ReplayedProgram, Batches]:
        program = self._programs.prepare_as(ReplayedProgram, running_sums_graph, batches)
        return program, self._staging.pooled(batches)

    def _sum(self, program: Any, batch: Batches) -> None:
        (arrays, (start,), rows), (earlier, following) = batch.block, self._totals
        numbers = arrays[0].in_pool(np.arange(start, start + rows)).astype(np.int64, copy=False)
        tables = {ROWS: numbers, PART: np.array([self._draw, self._weight_so_far > 0], np.float64)}
        inputs = {name: self._staging.table(name, values) for name, values in tables.items()}
        inputs |= program.pools(batch) | self._state.sides[self._state.side] | earlier
        with runtime_errors("run the model on this batch"):
            outputs = {next_name(name): array for name, array in following.items()}
            program.replayer.run(program.wiring(inputs, outputs))
        self._totals.reverse()
        self._staging.explain(program)

    def _collect(self) -> None:
        views = self._views(self._sums)
        self._weight[...] = self._weight_so_far
        for name in self._exchanged:
            views[name][...] = self._totals[0][name].read()

    def _update(self) -> float:
        program = self._programs.without_batch(ReplayedProgram, update_graph)
        views, state, (record,) = self._views(self._sums), self._state, self._records(1)
        for name in self._exchanged:
            self._totals[0][name].write(views[name])
        scalars = {name: self._staging.table(name, record[name]) for name in record.dtype.names}
        loss = self._staging.table(LOSS, np.zeros((), program.outputs[LOSS]))
        following = {next_name(name): x for name, x in state.sides[1 - state.side].items()}
        inputs = scalars | state.sides[state.side] | self._totals[0]
        with runtime_errors("update the weights"):
            program.replayer.run(program.wiring(inputs, following | {LOSS: loss}))
        state.commit()
        return loss.read().item()
