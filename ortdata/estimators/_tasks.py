"""Classification and regression: from y to a target, and from a model's scores back to y."""

import math
from typing import Any, Self

import numpy as np
import onnx
from scipy import sparse
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.multiclass import type_of_target, unique_labels

from ortdata.estimators._base import Estimator
from ortdata.estimators._inputs import Samples


class Classifier(ClassifierMixin, Estimator):
    classes_: np.ndarray
    # "labels", or for several labels a row, "dense" or "sparse".
    _y_form = "labels"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch, going on from the current weights and optimizer state.

        The first call needs `classes`: every label that any call will have. See also `fit`.
        """
        return self._learn(X, y, sample_weight, partial=True, classes=classes)

    def predict(self, X: Any) -> Any:
        """The likeliest label of each row, or for multilabel data, a 0 or 1 for each label."""
        chosen = self._choices(self._scores(X))
        if self._y_form == "labels":
            return self.classes_.take(chosen.ravel())
        return sparse.csr_array(chosen) if self._y_form == "sparse" else chosen

    def predict_proba(self, X: Any) -> np.ndarray:
        """A probability for each row and each of `classes_`."""
        scores = self._scores(X)
        return self._get_head().probabilities(scores)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))

    def to_onnx(self) -> onnx.ModelProto:
        """The fitted model, with the outputs ``"label"`` and ``"probabilities"``."""
        self._require_fit()
        classes = self.classes_ if self._y_form == "labels" else None
        self._get_head().add_labels(model := self._scoring_model(), classes)
        return model

    def _choices(self, scores: np.ndarray) -> np.ndarray:
        """The target that the scores predict."""
        if len(self.classes_) == 1:
            return np.zeros((len(scores), 1), np.int64)
        return self._get_head().choices(scores, self._y_form != "labels")

    def _target(self, y: Any, is_first: bool, partial: bool, classes: Any) -> np.ndarray:
        form, found = _form_and_classes(y)
        if is_first and partial and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        if classes is not None and form == "labels":
            classes = unique_labels(classes)
            if not (is_first or np.array_equal(classes, self.classes_)):
                raise ValueError(
                    f"`classes={classes!r}` is not the same as on last call to partial_fit, was: "
                    f"{self.classes_!r}"
                )
        if is_first:
            self._y_form = form
            self.classes_ = classes if classes is not None and form == "labels" else found
        self._check_classes(form, found, may_lack=partial and form == "labels")
        if form == "labels":
            return np.searchsorted(self.classes_, y).astype(np.int64, copy=False)
        return (y.toarray() if form == "sparse" else y) > 0

    def _check_classes(self, form: str, found: np.ndarray, may_lack: bool) -> None:
        if (form == "labels") != (self._y_form == "labels"):
            raise ValueError("y must be multilabel in every call or in none, but it has changed.")
        given, known = set(found.tolist()), set(self.classes_.tolist())
        if not may_lack and given != known:
            raise ValueError(
                "warm_start can only be used where `y` has the same classes as in the previous "
                f"call to fit. Previously got {self.classes_}, `y` has {found}"
            )
        if not given <= known:
            raise ValueError(
                f"`y` has classes not in `self.classes_`. `self.classes_` has {self.classes_}. "
                f"'y' has {found}."
            )

    def _strata(self, y: np.ndarray) -> np.ndarray | None:
        return y.ravel() if self._y_form == "labels" and len(self.classes_) <= 2 else None

    def _validation_score(self, scores: np.ndarray, held_out: Samples) -> float:
        is_right = (self._choices(scores) == held_out.y).all(axis=1)
        return float(np.average(is_right, weights=held_out.weight))


class Regressor(RegressorMixin, Estimator):
    # "vector" or "array".
    _y_form = "vector"

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch, going on from the current weights and optimizer state.

        The arguments are `fit`'s.
        """
        return self._learn(X, y, sample_weight, partial=True)

    def predict(self, X: Any) -> np.ndarray:
        """The prediction for each row: a vector if y was one."""
        scores = self._scores(X)
        found = self._get_head().values(scores)
        return found.ravel() if self._y_form == "vector" and found.size == len(found) else found

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination, averaged over the outputs."""
        return _r2(np.asarray(y), self.predict(X), sample_weight)

    def to_onnx(self) -> onnx.ModelProto:
        """The fitted model. Its one output, ``"prediction"``, is what `predict` gives."""
        self._require_fit()
        self._get_head().add_prediction(model := self._scoring_model(), self._gives_vector())
        return model

    def _gives_vector(self) -> bool:
        raise NotImplementedError

    def _target(self, y: Any, is_first: bool, partial: bool, classes: Any) -> np.ndarray:
        y = y.toarray() if sparse.issparse(y) else y
        if is_first:
            self._y_form = "vector" if y.ndim == 1 else "array"
        return y.astype(np.float64) if y.dtype == object else y

    def _validation_score(self, scores: np.ndarray, held_out: Samples) -> float:
        with np.errstate(over="ignore"):
            found = self._get_head().values(scores)
            return _r2(held_out.y, found, held_out.weight) if np.isfinite(found).all() else math.nan


def _r2(y: np.ndarray, found: np.ndarray, weight: Any) -> float:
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
