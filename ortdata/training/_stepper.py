"""Turns batches into updates."""

import math
from typing import Any

import numpy as np

from ortdata._step import GraphKind, RunningLoss, check_reduction
from ortdata.loader import Block
from ortdata.training._feed import Batches
from ortdata.training._model import TrainableModel
from ortdata.training._shares import shares_of, weighed

# Each batch of a step gets dropout masks of its own, by an RNG counter this far from the next's.
_COUNTERS_APART = 2**32
# The root of the largest float of so many bytes.
_LIMITS = {size: math.sqrt(np.finfo(f"f{size}").max) for size in (2, 4, 8)}


class Stepper:
    """Takes one epoch's steps on the model's back end.

    A step is one batch. With accumulation or ranks it has a reduction in the middle: the gradients
    of its batches are summed, then those of the ranks, and the update is made from the sums.
    """

    def __init__(self, model: TrainableModel, loss: RunningLoss, accumulate: int = 1) -> None:
        check_reduction(model.objective, accumulate, model.ranks.size)
        self.model, self._backend, self._ranks = model, model.backend, model.ranks
        self.loss, self._parts, self._accumulate = loss, model.objective.parts, accumulate
        self._reduces = accumulate > 1 or model.ranks.comm is not None
        # Of the step under way: how many batches it has had, and the shares of those that count.
        self._batches, self._shares = 0, list[list[float]]()
        self._agreed_rate_scale = 1.0
        self._is_sound, self._is_stopped = True, False
        # The blocks of the step under way and the one before, where a divergence has its cause.
        self.recent: list[Batches] = []

    @property
    def is_inside_step(self) -> bool:
        """Whether batches have run whose update is still to come."""
        return self._batches > 0

    @property
    def is_halted(self) -> bool:
        """Whether a step has diverged, or rank 0 has ended the epoch."""
        return self._is_stopped or not (self._is_sound and math.isfinite(self.loss.total))

    def has_diverged(self) -> bool:
        is_finite = self._backend.checks_each_block or self._backend.state.is_finite()
        return not (is_finite and self._is_sound and math.isfinite(self.loss.total))

    def run(self, batches: Batches) -> None:
        kind = GraphKind.SUMS if self._reduces else GraphKind.STEP
        program = self.model.prepare(kind, batches) if batches.block.rows else None
        self.recent.append(batches)
        (self._reduce if self._reduces else self._take_steps)(program, batches)

    def _take_steps(self, program: Any, batches: Batches) -> None:
        (block, *_), shares = weighed(batches, self._parts)
        self.loss.last, self.recent = 0.0, self.recent[-2:]
        if len(block.starts):
            self._is_sound = self._backend.take_steps(program, block, shares, self.loss)

    def _reduce(self, program: Any, batches: Batches) -> None:
        block, columns = batches.block, shares_of(batches, self._parts)
        for start, *shares in zip(block.starts, *columns, strict=True):
            if self.is_halted:
                return
            if shares[0]:
                self._check_range(shares[0])
                place = self._batches * self._ranks.size + self._ranks.rank
                counter = self._backend.state.steps + place * _COUNTERS_APART
                batch = Block(block.arrays, [start], block.rows)
                self._backend.add_gradients(program, batch, counter, is_first=not self._shares)
                self._shares.append(shares)
            self._batches += 1
            if self._batches == self._accumulate:
                self.end_step()

    def end_step(self, *, has_batch: bool = True, stop: bool = False) -> bool:
        """Sum over the ranks, and update from the batches so far. Says whether any rank had one."""
        backend, ranks = self._backend, self._ranks
        sums, state = backend.sums, backend.state
        if self._shares:
            backend.collect_sums(ranks.size > 1)
            sums.shares[:] = [*map(sum, zip(*self._shares, strict=True))]
        else:
            sums.buffer.fill(0)
        self._batches, self._shares = 0, []
        # With these in the buffer, one all-reduce a step is all that the ranks exchange.
        sums.votes[:-1] = has_batch, stop, state.rate_scale != self._agreed_rate_scale
        ranks.sum_in_place(sums.buffer)
        any_batch, self._is_stopped, has_new_rate, _ = map(bool, sums.votes.tolist())
        if has_new_rate:
            state.rate_scale = self._agreed_rate_scale = ranks.from_leader(state.rate_scale)
        if sums.shares[0] and not self._is_stopped:
            losses, self._is_sound = backend.update(ranks.size > 1)
            self.loss.add([[each] for each in losses], sums.shares[:, None].tolist())
        elif has_batch:
            self.loss.last = 0.0
        self.recent = self.recent if self.is_halted else self.recent[-1:]
        return any_batch

    def finish(self, stop: bool) -> None:
        """After this rank's last batch, add zeros until no rank has any, or `stop` them all."""
        while self._ranks.size > 1 and not self.is_halted:
            if not self.end_step(has_batch=False, stop=stop):
                return

    def _check_range(self, weight: float) -> None:
        """The gradients are summed times this weight, in the type of the model."""
        limit = _LIMITS[self._backend.sums.buffer.itemsize]
        if not 1 / limit < weight < limit:
            raise ValueError(
                f"A batch's sample weights sum to {weight:g}, but with accumulate or comm must sum "
                f"to between {1 / limit:.0e} and {limit:.0e}. Scale them all by one factor."
            )
