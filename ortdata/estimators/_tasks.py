"""Classification and regression: from y to a target, and from a model's scores back to y."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx
from scipy import sparse
from sklearn.metrics import r2_score
from sklearn.utils.multiclass import type_of_target, unique_labels

from ortdata._onnx.exporter import Head
from ortdata.estimators._inputs import Samples


@dataclass(frozen=True)
class Classification:
    """The classes, and the form of y: "labels", or for several a row, "dense" or "sparse"."""

    classes: np.ndarray
    form: str

    @classmethod
    def of(cls, y: Any, known: Self | None, partial: bool, classes: Any) -> tuple[Self, np.ndarray]:
        """The task, which must agree with one that is `known`, and y as the loss takes it."""
        form, found = _form_and_classes(y)
        if known is None and partial and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        stated = unique_labels(classes) if classes is not None and form == "labels" else None
        task = known or cls(found if stated is None else stated, form)
        if stated is not None and not np.array_equal(stated, task.classes):
            raise ValueError(
                f"`classes={stated!r}` is not the same as on last call to partial_fit, was: "
                f"{task.classes!r}"
            )
        task._check_classes(form, found, may_lack=partial and form == "labels")
        if form == "labels":
            return task, np.searchsorted(task.classes, y).astype(np.int64, copy=False)
        return task, (y.toarray() if form == "sparse" else y) > 0

    @property
    def is_multilabel(self) -> bool:
        return self.form != "labels"

    def predictions(self, head: Head, scores: np.ndarray) -> Any:
        chosen = self._choices(head, scores)
        if not self.is_multilabel:
            return self.classes.take(chosen.ravel())
        return sparse.csr_array(chosen) if self.form == "sparse" else chosen

    def score(self, head: Head, scores: np.ndarray, held_out: Samples) -> float:
        is_right = (self._choices(head, scores) == held_out.y).all(axis=1)
        return float(np.average(is_right, weights=held_out.weight))

    def strata(self, y: np.ndarray) -> np.ndarray | None:
        return y.ravel() if not self.is_multilabel and len(self.classes) <= 2 else None

    def add_outputs(self, head: Head, model: onnx.ModelProto) -> None:
        head.add_labels(model, None if self.is_multilabel else self.classes)

    def _choices(self, head: Head, scores: np.ndarray) -> np.ndarray:
        """The target that the scores predict."""
        if len(self.classes) == 1:
            return np.zeros((len(scores), 1), np.int64)
        return head.choices(scores, self.is_multilabel)

    def _check_classes(self, form: str, found: np.ndarray, may_lack: bool) -> None:
        if (form != "labels") != self.is_multilabel:
            raise ValueError("y must be multilabel in every call or in none, but it has changed.")
        given, known = set(found.tolist()), set(self.classes.tolist())
        if not may_lack and given != known:
            raise ValueError(
                "warm_start can only be used where `y` has the same classes as in the previous "
                f"call to fit. Previously got {self.classes}, `y` has {found}"
            )
        if not given <= known:
            raise ValueError(
                f"`y` has classes not in `self.classes_`. `self.classes_` has {self.classes}. "
                f"'y' has {found}."
            )


@dataclass(frozen=True)
class Regression:
    """The form of y: "vector" or "array"."""

    form: str

    @classmethod
    def of(cls, y: Any, known: Self | None) -> tuple[Self, np.ndarray]:
        """The task, unless one is `known`, and y as the loss takes it."""
        y = y.toarray() if sparse.issparse(y) else y
        task = known or cls("vector" if y.ndim == 1 else "array")
        return task, y.astype(np.float64) if y.dtype == object else y

    def predictions(self, head: Head, scores: np.ndarray) -> np.ndarray:
        found = head.values(scores)
        return found.ravel() if self.form == "vector" and found.size == len(found) else found

    def score(self, head: Head, scores: np.ndarray, held_out: Samples) -> float:
        with np.errstate(over="ignore"):
            found = head.values(scores)
            return r2(held_out.y, found, held_out.weight) if np.isfinite(found).all() else math.nan

    def strata(self, y: np.ndarray) -> None:
        return None

    def add_outputs(self, head: Head, model: onnx.ModelProto) -> None:
        head.add_prediction(model, self.form == "vector" and head.width == 1)


Task = Classification | Regression


def r2(y: np.ndarray, found: np.ndarray, weight: Any) -> float:
    return r2_score(y.reshape(len(y), -1), found.reshape(len(found), -1), sample_weight=weight)


def _form_and_classes(y: Any) -> tuple[str, np.ndarray]:
    y = y.ravel() if y.shape[1:] == (1,) and not sparse.issparse(y) else y
    is_plain = y.ndim == 1 and y.dtype.kind in "biuU"
    kind = "multiclass" if is_plain else type_of_target(y, input_name="y")
    if kind in ("binary", "multiclass"):
        return "labels", np.unique(y)
    if kind == "multilabel-indicator":
        return "sparse" if sparse.issparse(y) else "dense", np.arange(y.shape[1])
    raise ValueError(
        f"Unknown label type: y is {kind}, but must hold a class for each row, or a 0 or 1 for "
        "each row and label. For continuous values, use a regressor."
    )
