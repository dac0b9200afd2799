"""Averages the losses of batches by their weight."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ortdata._execution.feed import Batches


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


def weighed(batches: Batches) -> tuple[Batches, list[float]]:
    """The batches that have any weight, and the weight of each."""
    arrays, starts, rows = batches.block
    if batches.source.has_weight:
        positions = np.add.outer(np.asarray(starts, np.intp), np.arange(rows))
        weights = arrays[-1][positions].sum(axis=1, dtype=np.float64).tolist()
    else:
        weights = [rows] * len(starts)
    if all(weights):
        return batches, weights
    kept = [start for start, weight in zip(starts, weights, strict=True) if weight]
    return batches._replace(block=batches.block._replace(starts=kept)), list(filter(None, weights))
