"""What each batch counts for in the mean loss."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from ortdata._step import Shares, Term
from ortdata.training._feed import Batches

NO_WEIGHT = (
    "No row of the data counts towards the loss: every sample weight is 0, or every label is "
    "ignored."
)


def shares_of(batches: Batches, parts: Sequence[Sequence[Term]] = ()) -> Shares:
    """The columns of a `RunningLoss`, for these parts of a loss.

    The first is 0 for a batch that counts for nothing.
    """
    rows = [batches.block.rows] * len(batches.block.starts)
    if len(parts) < 2:
        return [_counts(batches, parts[0][0] if parts else None), rows]
    counts = [_counts(batches, terms[0]) for terms in parts]
    weights = [weight * any(own) for weight, *own in zip(_counts(batches), *counts, strict=True)]
    return [weights, rows, *(column for own in counts for column in (weights, own))]


def weighed(batches: Batches, parts: Sequence[Sequence[Term]] = ()) -> tuple[Batches, Shares]:
    """The batches that count for anything, and their shares."""
    shares = shares_of(batches, parts)
    if all(shares[0]):
        return batches, shares
    kept = [[*compress(column, shares[0])] for column in shares]
    return batches.only([*compress(batches.block.starts, shares[0])]), kept


def _counts(batches: Batches, term: Term | None = None) -> list[float]:
    """Each batch's rows, or its positions that the term does not ignore, by the sample weights."""
    (arrays, starts, rows), source = batches.block, batches.source
    ignored = None if term is None else term.loss._ignored
    if not rows or (ignored is None and not source.has_weight):
        return [rows] * len(starts)
    positions = np.add.outer(np.asarray(starts, np.intp), np.arange(rows)).ravel()
    weights = arrays[-1][positions].astype(np.float64) if source.has_weight else 1.0
    if term is not None and ignored is not None:
        labels = term.target_in(source.split(arrays)[1], positions)
        weights = weights * (labels != ignored).sum(axis=tuple(range(1, labels.ndim)))
    return np.reshape(weights, (-1, rows)).sum(axis=1).tolist()
