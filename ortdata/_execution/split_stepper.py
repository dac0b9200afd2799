"""Steps whose gradients are summed over several batches, several ranks, or both."""

import math
from itertools import accumulate as running_totals

import numpy as np

from ortdata._execution.feed import Batches
from ortdata._execution.programs import Program, Programs, runtime_errors
from ortdata._execution.ranks import Ranks
from ortdata._execution.stepper import Stepper
from ortdata._execution.tally import Tally
from ortdata._step import DRAW, LOSS, WEIGHT_SUM, sum_shapes, sums_graph, update_graph

# The flat buffer ends in votes, so that one all-reduce a step is all that ranks exchange.
# `Ranks.sum_in_place` fills in the last.
_VOTES = _HAS_BATCH, _HALT, _NEW_RATE, _HEAD_COUNT = -4, -3, -2, -1
# Each part of a step gets dropout masks of its own, by a draw this far from the next part's.
_DRAWS_APART = 2**32


class SplitStepper(Stepper):
    """Runs a step as two programs: one sums a batch's gradients, and the other updates."""

    def __init__(self, programs: Programs, ranks: Ranks) -> None:
        super().__init__(programs)
        self._ranks = ranks
        self._shapes = sum_shapes(programs.recipe)
        length = sum(map(math.prod, self._shapes.values())) + len(_VOTES)
        self._sums = np.zeros(length, programs.recipe.layout.dtype)
        self._agreed_rate_scale = 1.0
        self._weight = self._views(self._sums)[WEIGHT_SUM]
        # Those of a step's batches so far, unless `_sums` holds them.
        self._earlier: np.ndarray | None = None
        self._draw = np.zeros((), np.float64)
        self.begin(1)

    def begin(self, accumulate: int) -> None:
        self._accumulate, self._parts, self._weight_so_far = accumulate, 0, 0.0
        self.is_inside_step = False
        super().begin(accumulate)

    def run(self, batches: Batches, tally: Tally) -> None:
        program, batches = self._prepare(batches) if batches.block.rows else (None, batches)
        block = batches.block
        for start in block.starts:
            if self.is_halted or not math.isfinite(tally.total):
                return
            self._add(program, batches._replace(block=block._replace(starts=[start])))
            if self._parts == self._accumulate:
                self._exchange(tally, has_batch=True)

    def end_step(self, tally: Tally) -> None:
        """Update from the batches so far, which are fewer than a step's."""
        self._exchange(tally, has_batch=True)

    def finish(self, tally: Tally, halt: bool) -> None:
        # A rank that runs out of batches first adds zeros, until none has any left.
        goes_on = self._ranks.size > 1
        while goes_on and not self.is_halted and math.isfinite(tally.total):
            goes_on = self._exchange(tally, has_batch=False, halt=halt)

    def _add(self, program: Program | None, batch: Batches) -> None:
        if program is not None and (weights := self._programs.weighed(batch)[1]):
            self._check_range(weights[0])
            part = self._parts * self._ranks.size + self._ranks.rank
            self._draw[...] = self._state.steps + part * _DRAWS_APART
            self._sum(program, batch)
            self._weight_so_far += weights[0]
        self._parts += 1
        self.is_inside_step = self._parts < self._accumulate

    def _prepare(self, batches: Batches) -> tuple[Program, Batches]:
        return self._programs.prepare(sums_graph, batches, self._bind_sums), batches

    def _sum(self, program: Program, batch: Batches) -> None:
        """Add a batch's sums to those of the step so far, if it has any."""
        if not self._weight_so_far:
            self._earlier = None
        elif self._earlier is None:
            self._earlier = self._sums.copy()
        program.run(batch)
        if self._earlier is not None:
            self._earlier += self._sums

    def _collect(self) -> None:
        """Put the step's sums into `_sums`."""
        if self._earlier is not None:
            self._sums[...], self._earlier = self._earlier, None

    def _check_range(self, weight: float) -> None:
        """The gradients are summed times this weight, in the type of the model."""
        limit = math.sqrt(np.finfo(self._sums.dtype).max)
        if not 1 / limit < weight < limit:
            raise ValueError(
                f"A batch's sample weights sum to {weight:g}, but with accumulate or comm must sum "
                f"to between {1 / limit:.0e} and {limit:.0e}. Scale them all by one factor."
            )

    def _exchange(self, tally: Tally, has_batch: bool, halt: bool = False) -> bool:
        """Sum over the ranks and update. Says whether any rank had a batch."""
        sums = self._sums
        if self._weight_so_far:
            self._collect()
        else:
            sums.fill(0)
        self._parts, self._weight_so_far, self.is_inside_step = 0, 0.0, False
        sums[_HAS_BATCH], sums[_HALT] = has_batch, halt
        sums[_NEW_RATE] = self._state.rate_scale != self._agreed_rate_scale
        self._ranks.sum_in_place(sums)
        if sums[_NEW_RATE]:
            self._agreed_rate_scale = self._ranks.from_leader(self._state.rate_scale)
            self._state.rate_scale = self._agreed_rate_scale
        self.is_halted = bool(sums[_HALT])
        if (weight := self._weight.item()) and not self.is_halted:
            tally.add([self._update()], [weight], 0)
        elif has_batch:
            tally.add([], [], 0)
        return bool(sums[_HAS_BATCH])

    def _update(self) -> float:
        program = self._programs.without_batch(Program, update_graph, self._bind_update)
        self._scalars[...] = self._records(1)
        binding = program.bindings[self._state.side]
        with runtime_errors("update the weights"):
            binding.run_bound(binding.native, None)
        self.is_halted = not self._state.commit()
        return self._losses[program.outputs[LOSS]].item()

    def _bind_sums(self, program: Program) -> None:
        program.share(self._views(self._sums) | {DRAW: self._draw})

    def _bind_update(self, program: Program) -> None:
        self._bind_scalars(program)
        program.share(self._views(self._sums))

    def _views(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        parts = np.split(flat, list(running_totals(map(math.prod, self._shapes.values()))))
        pairs = zip(self._shapes.items(), parts, strict=False)
        return {name: part.reshape(shape) for (name, shape), part in pairs}
