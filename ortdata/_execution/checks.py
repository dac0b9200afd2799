"""Finds values that would spoil the weights, before any step reads them."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NoReturn

import numpy as np

from ortdata._step import Objective, Placement, fitted_shape
from ortdata.loader import Rows, is_sparse
from ortdata.losses import ANY_NUMBER, Domain

_ELEMENTS_AT_ONCE = 2**17
_HANDLE_NAN = frozenset({"Imputer", "IsNaN"})


class Checker:
    def __init__(self, objective: Objective) -> None:
        self._ports = objective.model.inputs
        self._allows_nan = any(node.op_type in _HANDLE_NAN for node in objective.model.nodes)
        self._target_types = {
            t.target: objective.model.outputs[t.output].dtype for t in objective.terms
        }

    def check(self, rows: Rows, names: Sequence[str], targets: Mapping[str, Domain]) -> None:
        for label, name, array in zip(rows.labels, names, rows.arrays, strict=False):
            if target := targets.get(name):
                held = _held_by(self._target_types[name])
                _check(array, label, held if target is ANY_NUMBER else target)
                if target.fault and (fault := target.fault(array)):
                    raise ValueError(f"{label} {fault}.")
            elif port := self._ports.get((placement := Placement.of(name)).input):
                fitted_shape(placement.input, placement.shape(array.shape), port)
                shown = label if label in ("X", "y") else f"X[{placement.input!r}]"
                _check(array, shown, _held_by(port.dtype), self._allows_nan)


@cache
def _held_by(dtype: np.dtype) -> Domain:
    reason = f"the model takes {dtype}"
    if dtype.kind in "iu":
        return Domain(np.iinfo(dtype).min, np.iinfo(dtype).max, reason, whole=True)
    if dtype.kind == "f":
        return Domain(-float(np.finfo(dtype).max), float(np.finfo(dtype).max), reason)
    return Domain(0, 1, reason, whole=True) if dtype.kind == "b" else ANY_NUMBER


def _check(array: Any, label: str, domain: Domain, allow_nan: bool = False) -> None:
    values = array.data[: array.nnz] if is_sparse(array) else array.reshape(-1)
    # In pieces, so that the second pass reads from cache and no large temporary is made.
    for first in range(0, len(values), _ELEMENTS_AT_ONCE):
        piece = values[first : first + _ELEMENTS_AT_ONCE]
        if not _is_within(piece, domain):
            wrong = ~np.isfinite(piece) | (piece < np.float64(domain.low))
            wrong |= piece > np.float64(domain.high)
            if domain.whole and piece.dtype.kind == "f":
                wrong |= piece != np.floor(piece)
            if domain.ignored is not None:
                wrong &= piece != domain.ignored
            if allow_nan and not domain.whole:
                wrong &= ~np.isnan(piece)
            if wrong.any():
                _refuse(array, label, domain, first + int(wrong.argmax()), values)


def _is_within(values: np.ndarray, domain: Domain) -> bool:
    low, high = float(values.min()), float(values.max())
    if not (domain.low <= low and high <= domain.high and math.isfinite(high - low)):
        return False
    return not (domain.whole and values.dtype.kind == "f") or bool((values % 1 == 0).all())


def _refuse(array: Any, label: str, domain: Domain, index: int, values: np.ndarray) -> NoReturn:
    if is_sparse(array):
        row = int(np.searchsorted(array.indptr, index, side="right")) - 1
    else:
        row = index // (len(values) // len(array))
    value = values[index]
    if np.isfinite(value):
        hint = " For padding, use CrossEntropy(ignore_index=-100)." * bool(value == -100)
        raise ValueError(f"{label} holds {value} in row {row}, but {domain.reason}.{hint}")
    raise ValueError(
        f"{label} holds {'NaN' if np.isnan(value) else 'infinity'} in row {row}, but every value "
        "must be finite. Drop those rows, or fill them in."
    )
