"""Averages the losses of batches by their weight."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ortdata._execution.feed import Batches
from ortdata._step import Term

NO_WEIGHT = (
    "No row of the data counts towards the loss: every sample weight is 0, or every label is "
    "ignored."
)


@dataclass
class Tally:
    """The losses of an epoch's batches so far."""

    total: float = 0.0
    weight: float = 0.0
    last: float = 0.0
    # scikit-learn averages its batches by their rows, whatever their weights.
    total_by_rows: float = 0.0
    rows: int = 0

    @property
    def mean(self) -> float:
        return self.total / self.weight if self.weight else 0.0

    def add(self, losses: Sequence[float], weights: Sequence[float], rows: int) -> None:
        # One at a time, so that the sums do not depend on how batches fall into blocks.
        total, all_weight, by_rows = self.total, self.weight, self.total_by_rows
        for loss, weight in zip(losses, weights, strict=True):
            total += loss * weight
            all_weight += weight
            by_rows += loss * rows
        self.total, self.weight, self.total_by_rows = total, all_weight, by_rows
        self.rows += rows * len(losses)
        self.last = losses[-1] if losses else 0.0


def batch_weights(batches: Batches, term: Term | None) -> list[float]:
    """Each batch's rows, or its positions that the term does not ignore, by the sample weights."""
    (arrays, starts, rows), source = batches.block, batches.source
    ignored = None if term is None else term.loss._ignored
    if ignored is None and not source.has_weight:
        return [rows] * len(starts)
    positions = np.add.outer(np.asarray(starts, np.intp), np.arange(rows))
    weights = arrays[-1][positions].astype(np.float64) if source.has_weight else 1.0
    if term is not None and ignored is not None:
        counts = term.target_in(source.split(arrays)[1])[positions] != ignored
        weights = weights * counts.sum(axis=tuple(range(2, counts.ndim)))
    return np.sum(weights, axis=1).tolist()


def weighed(batches: Batches, term: Term | None = None) -> tuple[Batches, list[float]]:
    """The batches that have any weight, and the weight of each."""
    starts, weights = batches.block.starts, batch_weights(batches, term)
    if all(weights):
        return batches, weights
    kept = [start for start, weight in zip(starts, weights, strict=True) if weight]
    return batches._replace(block=batches.block._replace(starts=kept)), list(filter(None, weights))
