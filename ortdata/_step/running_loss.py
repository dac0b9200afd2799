"""The mean loss of many batches, in which each part of the loss is weighted by what it counts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import add, mul
from typing import Self

# For each column of a `RunningLoss`, a number for each batch.
Shares = Sequence[Sequence[float]]


@dataclass
class RunningLoss:
    """Weighted sums of the losses so far, in two columns for each of a step's `loss_names`.

    The whole loss is weighted by its batch's sample weights, and by its rows as in scikit-learn.
    Each part is weighted by those sample weights, and by the labels that it counts.
    """

    totals: list[float] = field(default_factory=lambda: [0.0, 0.0])
    weights: list[float] = field(default_factory=lambda: [0.0, 0.0])
    last: float = 0.0

    @classmethod
    def merged(cls, each: Sequence[Self]) -> Self:
        width = max(len(one.totals) for one in each)
        for one in each:
            one.widen(width)
        totals = [sum(one.totals[column] for one in each) for column in range(width)]
        return cls(totals, [sum(one.weights[column] for one in each) for column in range(width)])

    @property
    def total(self) -> float:
        return self.totals[0]

    @property
    def weight(self) -> float:
        return self.weights[0]

    def mean(self, *, by_rows: bool = False) -> float:
        means = [t / w if w else 0.0 for t, w in zip(self.totals, self.weights, strict=True)]
        # Each part's share of the whole gives way to its mean over its own labels.
        return means[1] if by_rows else means[0] - sum(means[2::2]) + sum(means[3::2])

    def widen(self, columns: int) -> None:
        while len(self.totals) < columns:
            self.totals, self.weights = [*self.totals, 0.0], [*self.weights, 0.0]

    def add(self, losses: Sequence[Sequence[float]], shares: Shares) -> None:
        """`losses` has a value for each batch under each name. Later batches have not run."""
        self.widen(len(shares))
        for column, weights in enumerate(shares):
            values = losses[column // 2]
            self.totals[column] = _sum(map(mul, values, weights), self.totals[column])
            self.weights[column] = _sum(weights[: len(values)], self.weights[column])
        self.last = losses[0][-1]

    def advance(self, totals: list[float], last: float, shares: Shares) -> None:
        """Like `add`, where a device has gone on summing the totals itself."""
        self.totals, self.last = totals, last
        self.weights = [_sum(*each) for each in zip(shares, self.weights, strict=True)]


def _sum(values: Iterable[float], start: float) -> float:
    """One at a time, so that the bits do not depend on how batches fall into blocks."""
    return reduce(add, values, start)
