"""Turns what users hold into arrays that the runtime reads correctly through a pointer."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from ortdata._excerpts import shorten

T = TypeVar("T")

_MAX_AXES = 64
# Booleans, integers and floats of up to 64 bits, in this machine's byte order.
_TENSOR_TYPES = frozenset(np.dtype(code) for code in "?bBhHiIlLqQefd")


@dataclass(slots=True, eq=False)
class Rows:
    """Aligned arrays: X (or its values, in the order of `keys`), then y (or its values, in the
    order of `target_keys`), then the weights.

    Each is C-contiguous and native-endian, but for a sparse X, which is a CSR matrix.
    """

    arrays: tuple[Any, ...]
    keys: tuple[Any, ...] | None
    has_target: bool
    has_weight: bool
    target_keys: tuple[Any, ...] | None = None

    def __len__(self) -> int:
        return self.arrays[0].shape[0]

    @property
    def labels(self) -> list[Any]:
        """What users call each array."""
        inputs = ["X"] if self.keys is None else list(self.keys)
        targets = [f"y[{key!r}]" for key in self.target_keys or ()] or ["y"] * self.has_target
        return inputs + targets + ["sample_weight"] * self.has_weight

    def split(self, values: Any) -> tuple[Any, Any, Any]:
        """Group a value for each array as (X, y, weight), with None for what is absent."""
        X = values[0] if self.keys is None else dict(zip(self.keys, values, strict=False))
        y = values[-1 - self.has_weight] if self.has_target else None
        if self.target_keys is not None:
            y = dict(zip(self.target_keys, values[len(self.keys or [X]) :], strict=False))
        return X, y, values[-1] if self.has_weight else None

    def pack(self, values: Any) -> Any:
        """Group a value for each array as a batch: X, (X, y) or (X, y, weight)."""
        parts = self.split(values)
        if self.has_weight:
            return parts
        return parts[:2] if self.has_target else parts[0]


def ingest(X: Any, y: Any = None, sample_weight: Any = None) -> Rows:
    """Check and align the data, copying only what cannot be read where it lies."""
    if not _is_dict(X):
        keys, arrays = None, [_input(X, "X")]
    elif X:
        keys, arrays = tuple(X), [_input(value, f"X[{key!r}]") for key, value in X.items()]
    else:
        raise ValueError("X is an empty dict, but must hold an array for each of a model's inputs.")
    target_keys = tuple(y) if _is_dict(y) else None
    if target_keys == ():
        raise ValueError("y is an empty dict, but must hold an array for each output with a loss.")
    if target_keys:
        arrays += [_target(y[key], f"y[{key!r}]") for key in target_keys]
    elif y is not None:
        arrays.append(_target(y, "y"))
    if sample_weight is not None:
        arrays.append(_weights(sample_weight))
    rows = Rows(tuple(arrays), keys, y is not None, sample_weight is not None, target_keys)
    _check_aligned(rows)
    return rows


def _is_dict(value: object) -> bool:
    # scipy's DOK format is a dict too.
    return type(value) is not np.ndarray and isinstance(value, Mapping) and not is_sparse(value)


def _target(value: Any, name: str) -> np.ndarray:
    target = _dense(value, name)
    return target.reshape(-1, 1) if target.ndim == 1 else target


def is_sparse(value: object) -> bool:
    # Asks the type, since a DataFrame has an attribute for each column, whatever its name.
    return type(value) is not np.ndarray and hasattr(type(value), "tocsr")


def check_sparse(value: Any, name: str) -> None:
    """SciPy builds a compressed matrix from any indices, and then writes wherever they point."""
    if is_sparse(value) and hasattr(value, "check_format"):
        try:
            # The check replaces attributes, so it gets a shallow copy.
            copy.copy(value).check_format(full_check=True)
        except ValueError as error:
            raise ValueError(
                f"{name} is sparse with shape {value.shape}, but its indices do not fit: {error}."
            ) from error


def _check_aligned(rows: Rows) -> None:
    counts = [array.shape[0] for array in rows.arrays]
    if counts.count(counts[0]) != len(counts):
        found = ", ".join(f"{label} has {n}" for label, n in zip(rows.labels, counts, strict=True))
        raise ValueError(f"Every array must have the same number of rows, but {shorten(found)}.")


def _input(value: Any, name: str) -> Any:
    if not is_sparse(value):
        return _dense(value, name)
    if value.ndim != 2:
        raise ValueError(f"{name} is sparse with shape {value.shape}, but must have two axes.")
    _check_type(value.dtype, name)
    check_sparse(value, name)
    return value.tocsr()


def _dense(value: Any, name: str) -> np.ndarray:
    array = value if type(value) is np.ndarray else _convert(value, name)
    if array.ndim == 0:
        raise ValueError(
            f"{name} is a single value of type {type(value).__name__}, but must be an array with "
            "a row for each sample."
        )
    # On Windows and Apple's processors the two are equal, but the runtime knows only one of them.
    if array.dtype.type is np.longdouble and array.dtype == np.float64:
        array = array.view(np.float64)
    if array.dtype in _TENSOR_TYPES and array.flags.c_contiguous and array.flags.aligned:
        return array
    if array.dtype == object:
        array = _convert(array.tolist(), name)
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    _check_type(native, name)
    return np.require(array, native, ["C_CONTIGUOUS", "ALIGNED"])


def _convert(value: Any, name: str) -> np.ndarray:
    if is_sparse(value):
        check_sparse(value, name)
        return value.toarray()
    if hasattr(value, "iloc"):
        return _from_pandas(value, name)
    unmasked(value, name)
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name} is not one array: its rows must all have the same shape ({error})"
        ) from error
    # A netCDF variable shows its mask only once it is read.
    return array if type(array) is np.ndarray else np.asarray(unmasked(array, name))


def unmasked(value: T, name: str) -> T:
    """Refuse masked values, also in nested lists: numpy would drop the mask and expose the fill."""
    level: Any = value if type(value) is list else [value]
    for _ in range(_MAX_AXES):
        if not level or _are_numbers(level):
            break
        if (kinds := set(map(type, level))) != {list}:
            if any(hasattr(kind, "harden_mask") for kind in kinds) and (
                count := sum(np.count_nonzero(np.ma.getmask(item)) for item in level)
            ):
                raise ValueError(
                    f"{name} has {count} masked values, and a plain array has no mask. Drop those "
                    "rows, or fill them with `.filled(value)`: NaN stands for a missing value."
                )
            is_nested = any(issubclass(kind, list | tuple) for kind in kinds)
            level = [item for item in level if isinstance(item, list | tuple)] if is_nested else []
        level = [] if not level or _are_numbers(level[0]) else [*chain.from_iterable(level)]
    return value


def _are_numbers(items: Sequence[Any]) -> bool:
    """Such a list needs no search: among plain numbers, numpy reads a masked value as NaN."""
    return len(items) > 0 and type(items[0]) in (int, float)


def _from_pandas(table: Any, name: str) -> np.ndarray:
    """Columns in their common type. pandas itself gives objects for booleans beside numbers."""
    if table.ndim == 1 or table.shape[1] == 0:
        return np.asarray(table)
    if len(types := set(table.dtypes)) == 1 and types <= _TENSOR_TYPES:
        return np.asarray(table)
    columns = [_dense(column, f"Column {label!r} of {name}") for label, column in table.items()]
    return np.stack(columns, axis=1)


def _check_type(dtype: np.dtype, name: str) -> None:
    if dtype not in _TENSOR_TYPES:
        found = "text" if dtype.kind in "SUT" else f"values of type {dtype}"
        raise ValueError(
            f"{name} holds {found}, but must hold booleans, integers or floats of up to 64 bits. "
            "Encode labels and categories as numbers, and fill in missing values."
        )


def _weights(value: Any) -> np.ndarray:
    weights = _dense(value, "sample_weight")
    if weights.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but must hold one number for each row."
        )
    weights = weights if weights.ndim == 1 else weights.reshape(-1)
    if weights.size and not (weights.min() >= 0 and weights.max() < np.inf):
        row = np.argmin((weights >= 0) & (weights < np.inf))
        raise ValueError(
            f"sample_weight holds {weights[row]} in row {row}, but weights must be finite and "
            "not negative."
        )
    # The runtime reads a denormal as zero.
    if weights.dtype == np.float32 and weights[weights < np.finfo(np.float32).tiny].any():
        return weights.astype(np.float64)
    return weights
