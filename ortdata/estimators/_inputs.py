"""The data of a fit, its batches, and checks that all estimators share."""

import warnings
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ortdata.loader import OrtDataLoader, ingest, is_sparse

Weights = dict[str, np.ndarray]

_AUTO_BATCH = 200
# The graph casts these a batch at a time. scikit-learn turns any other type into the first.
KEPT_TYPES = [np.dtype(code).type for code in "dfe?bBhHiIlL"]
CONVERSION: dict[str, Any] = {
    "accept_sparse": "csr",
    "dtype": KEPT_TYPES,
    "ensure_all_finite": False,
}


class Order:
    """The numbers of the training rows for each epoch, shuffled as scikit-learn does it."""

    def __init__(self, total: int, rows: np.ndarray | None, rng: Any) -> None:
        self.is_as_stored = rows is None and rng is None
        self._rows, self._rng = np.arange(total) if rows is None else rows, rng

    def __len__(self) -> int:
        return len(self._rows)

    def __call__(self, epoch: int) -> np.ndarray:
        if self._rng is not None:
            self._rng.shuffle(self._rows)
        return self._rows


class Samples(NamedTuple):
    X: Any
    y: np.ndarray
    weight: np.ndarray | None

    def take(self, rows: slice | np.ndarray) -> "Samples":
        weight = None if self.weight is None else self.weight[rows]
        X = {k: x[rows] for k, x in self.X.items()} if isinstance(self.X, dict) else self.X[rows]
        return Samples(X, self.y[rows], weight)

    def loader(self, size: int, order: Order, device: Any, last: Any = "short") -> OrtDataLoader:
        given = None if order.is_as_stored else order
        return OrtDataLoader(*self, size, device, False, seed=0, order=given, last_batch=last)


def batch_rows(batch_size: int | str, rows: int) -> int:
    if isinstance(batch_size, str):
        return _AUTO_BATCH
    if batch_size > rows:
        warnings.warn(
            "Got `batch_size` less than 1 or larger than sample size. It is going to be clipped",
            stacklevel=2,
        )
    return batch_size


def samples_of(X: Any, y: np.ndarray, sample_weight: Any) -> Samples:
    if isinstance(sample_weight, Real):
        sample_weight = np.full(len(y), sample_weight)
    rows = ingest(X, y, sample_weight)
    X, y, weight = rows.split(rows.arrays)
    if weight is not None and not weight.any():
        raise ValueError("sample_weight is zero in every row, but some weight must be above zero.")
    return Samples(X, y, None if weight is None or (weight == 1).all() else weight)


def named_inputs(X: Any) -> dict[str, Any] | None:
    """The array for each of a model's inputs, if X is a mapping or a structured array."""
    if isinstance(X, np.ndarray):
        return {name: X[name] for name in X.dtype.names} if X.dtype.names else None
    return dict(X) if isinstance(X, Mapping) and not is_sparse(X) else None


def is_plain(X: Any) -> bool:
    """Whether scikit-learn's conversion, which costs more than a small batch, would do nothing."""
    return type(X) is np.ndarray and X.ndim == 2 and X.size > 0 and X.dtype.type in KEPT_TYPES


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} is {value!r}, but must be one of {sorted(choices)}.")
