"""Turns any feed that the runtime takes into the aligned rows of numbers that a step binds."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ortdata._onnx.model import Port, TextEncoder, axis_labels
from ortdata._onnx.parameters import some_of
from ortdata._onnx.tracing import batch_axes
from ortdata._runtime import RUNTIME_ERRORS, Session, SessionCache
from ortdata._step import Objective, Placement, fitted_shape
from ortdata.loader import Rows, ingest, is_sparse, unmasked


class InputConverter:
    """`ingest`, for one model.

    Text goes through the model's own encoder. An array whose first axis is not the rows gets a
    `Placement`, by which the graph gives it its shape back.
    """

    def __init__(self, objective: Objective) -> None:
        model = objective.model
        self._ports, self._text = model.inputs, model.text
        self._first = objective.output_inputs[:1] or objective.scored_inputs[:1]
        self._axes = batch_axes(model)
        self._labels = {name: labels[:1] for name, labels in axis_labels(model).items()}
        self._sessions: SessionCache[Session] = SessionCache(1)
        self._is_plain = self._text is None and all(
            axis == 0 and not self._may_be_time_major(name) and self._is_like(name, *self._first)
            for name, axis in self._axes.items()
        )

    def __call__(self, X: Any, y: Any = None, sample_weight: Any = None) -> Rows:
        if self._is_plain or is_sparse(X):
            return ingest(X, y, sample_weight)
        # Before anything below makes an array of it, which would drop a mask.
        for value in X.values() if isinstance(X, Mapping) else [X]:
            unmasked(value, "X")
        given = self._encoded(X, self._text) if self._text else X
        named = given if isinstance(given, Mapping) else dict.fromkeys(self._first, given)
        arrays = {name: self._shaped(name, value) for name, value in named.items()}
        placements = self._placements(arrays, _count(sample_weight if y is None else y))
        if not placements:
            return ingest(given, y, sample_weight)
        return ingest(placements, y, sample_weight)

    def _may_be_time_major(self, name: str) -> bool:
        shape, label = self._ports[name].shape or (), "".join(self._labels[name])
        return shape[:2] == (None, None) and "batch" not in label.lower()

    def _is_like(self, name: str, other: str | None = None) -> bool:
        """Whether the file gives the two inputs' first axes one name, or none."""
        return other is None or self._labels[name] == self._labels[other]

    def _shaped(self, name: str, value: Any) -> Any:
        """One number, in whatever shape, is taken for an input that holds one."""
        port = self._ports.get(name)
        if port and port.shape is not None and self._axes[name] is None and np.size(value) == 1:
            return np.reshape(value, [1] * len(port.shape))
        return np.asarray(value) if port and np.isscalar(value) else value

    def _placements(self, arrays: Mapping[str, Any], rows: int | None) -> dict[str, Any] | None:
        """The arrays by their fields' names, or None if all are to be taken as they are."""
        try:
            shapes = {name: np.shape(x) for name, x in arrays.items() if name in self._ports}
        except ValueError:
            return None
        axes = {
            n: axis for n in shapes if (axis := self._axes[n]) is not None and axis < len(shapes[n])
        }
        if len(shapes) < len(arrays) or not axes:
            return None
        lead = next((name for name in axes if axes[name] == 0), next(iter(axes)))
        if rows is None:
            rows = shapes[lead][axes[lead]]
        elif rows != shapes[lead][0] and self._may_be_time_major(lead):
            axes |= {n: 1 for n in axes if self._may_be_time_major(n) and shapes[n][1:2] == (rows,)}
        if rows not in (shapes[lead][0], shapes[lead][axes[lead]]):
            return None
        placed = {}
        for name, x in arrays.items():
            axis, shape = axes.get(name), shapes[name]
            is_bound = axis == 0 and self._labels[name] and self._is_like(name, lead)
            if axis is not None and shape[axis] != rows and not is_bound:
                axis = 0 if shape[0] == rows else None
            elif axis == 0:
                placed[name] = x
                continue
            placement = Placement(name, axis)
            placed[placement.field] = placement.by_rows(np.asarray(x), rows)
        return None if placed.keys() == arrays.keys() else placed

    def _encoded(self, X: Any, encoder: TextEncoder) -> dict[str, Any]:
        texts = [name for name, port in encoder.inputs.items() if port.dtype == object]
        names = [*texts, *(name for name in self._ports if name not in encoder.outputs)]
        if hasattr(X, "columns") and len(names) > 1:
            X = {name: X[name] for name in names if name in X.columns}
        given = dict(X) if isinstance(X, Mapping) else {texts[0]: X}
        if missing := [name for name in encoder.inputs if name not in given]:
            raise ValueError(
                f"Nothing feeds the model's input {some_of(missing)}. Give X as a table, or as a "
                f"dict with an array for each of {some_of(names)}."
            )
        feeds = {name: _fed(name, given[name], port) for name, port in encoder.inputs.items()}
        try:
            numbers = self._sessions.get(None, lambda: Session(encoder.model, threads=1)).run(feeds)
        except RUNTIME_ERRORS as error:
            raise ValueError(f"The model cannot encode this text: {error}") from error
        rest = {name: x for name, x in given.items() if name not in texts}
        return rest | dict(zip(encoder.outputs, numbers, strict=True))


def _count(values: Any) -> int | None:
    """The number of rows of a target, or of the first of several."""
    first: Any = next(iter(values.values()), None) if isinstance(values, Mapping) else values
    if isinstance(first, list | tuple):
        return len(first)
    return first.shape[0] if getattr(first, "ndim", 0) else None


def _fed(name: str, value: Any, port: Port) -> np.ndarray:
    array = np.asarray(value, port.dtype)
    for item in array.flat if port.dtype == object else ():
        if not isinstance(item, str):
            raise ValueError(
                f"The model's input {name!r} takes text, but is given {item!r:.80}. Convert "
                "numbers to text, and fill in missing values."
            )
    return array.reshape(fitted_shape(name, array.shape, port))
