"""Steps on a device. The host fills a few small tables for a block, and then only replays."""

from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np

from ortdata._execution.device.replaying import Arrays, ReplayedProgram, Staging
from ortdata._execution.feed import Batches, Feed
from ortdata._execution.programs import Programs, runtime_errors
from ortdata._execution.stepper import Stepper
from ortdata._execution.tally import Tally
from ortdata._runtime import DeviceArray, Wiring
from ortdata._step import CURSOR, LAST_LOSS, ROWS, SHARES, SUMS, CursorGraph, next_name

# Bounds on the tables: their lines, and the row numbers in all of them.
_MAX_LINES, _MAX_NUMBERS = 256, 2**20
# Several steps share a replay only where launching it is a large part of their time.
_MAX_STEPS, _MAX_NODES, _MAX_WEIGHTS = 15, 1500, 2**20


class CursorStepper(Stepper):
    """Replays whole steps, each of which finds its batch by a cursor on the device."""

    def __init__(self, programs: Programs) -> None:
        super().__init__(programs)
        self._staging = Staging(programs.device)
        empty = partial(DeviceArray.empty, device=programs.device)
        # Like the state, these alternate between two sides.
        self._progress = [
            {CURSOR: empty((), np.int64), SUMS: empty((2,), np.float64)} for _ in range(2)
        ]
        self._last_loss = empty((), np.float64)

    def feeding(self, feed: Feed, verbose: bool) -> Feed:
        return self._staging.feeding(feed, verbose)

    def run(self, batches: Batches, tally: Tally) -> None:
        if batches.block.rows == 0:
            tally.add([], [], 0)
            return
        single = self._programs.prepare_as(ReplayedProgram, CursorGraph(1), batches)
        batches, weights = self._programs.weighed(
            self._staging.pooled(batches._replace(unchecked=()))
        )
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
        self._staging.explain(single)

    def _tables(self, batches: Batches, weights: Sequence[float], lines: int) -> Arrays:
        """Each is as long whatever the number of batches, so that one graph serves them all."""
        arrays, starts, rows = batches.block
        scalars = self._records(len(starts))
        columns = {name: scalars[name] for name in self._scalars.dtype.names}
        positions = np.add.outer(np.asarray(starts, np.int64), np.arange(rows))
        columns[ROWS] = arrays[0].in_pool(positions).astype(np.int64, copy=False)
        columns[SHARES] = np.column_stack([weights, np.full(len(starts), rows, np.float64)])
        return {name: self._staging.table(name, column, lines) for name, column in columns.items()}

    def _schedule(
        self, single: ReplayedProgram, batches: Batches
    ) -> list[tuple[ReplayedProgram, int, int]]:
        """Each program, with its steps in a replay, and its number of replays."""
        count, steps = len(batches.block.starts), self._steps_per_replay(single)
        if steps == 1 or count < steps:
            return [(single, 1, count)]
        several = self._programs.prepare_as(ReplayedProgram, CursorGraph(steps), batches)
        return [(several, steps, count // steps), (single, 1, count % steps)]

    def _steps_per_replay(self, single: ReplayedProgram) -> int:
        """An odd number, so that a replay ends on the state's other side, as one step does."""
        weights = sum(prod(group.shape) for group in self._state.layout.trained)
        if single.replayer.obstacle or weights > _MAX_WEIGHTS:
            return 1
        return max(min(_MAX_STEPS, _MAX_NODES // single.nodes) - 1, 0) | 1

    def _replay(
        self,
        schedule: list[tuple[ReplayedProgram, int, int]],
        batches: Batches,
        tables: Arrays,
        tally: Tally,
    ) -> None:
        state = self._state
        self._progress[state.side][CURSOR].write(0)
        self._progress[state.side][SUMS].write([tally.total, tally.total_by_rows])
        for program, steps, replays in schedule:
            shared = {**program.pools(batches), **tables}
            wirings = [self._wiring(program, shared, side) for side in (0, 1)]
            with runtime_errors("run the model on this batch"):
                for _ in range(replays):
                    program.replayer.run(wirings[state.side])
                    state.steps += steps
        tally.total, tally.total_by_rows = self._progress[state.side][SUMS].read().tolist()
        tally.last = self._last_loss.read().item()

    def _wiring(self, program: ReplayedProgram, shared: Arrays, side: int) -> Wiring:
        current, other = (self._state.sides[k] | self._progress[k] for k in (side, 1 - side))
        following = {next_name(name): array for name, array in other.items()}
        return program.wiring({**shared, **current}, following | {LAST_LOSS: self._last_loss})
