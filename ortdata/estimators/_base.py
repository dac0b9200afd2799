"""scikit-learn's conventions, around a task and a model."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
import onnx
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from ortdata._onnx.exporter import Head
from ortdata._options import check_flag, check_number, check_verbose
from ortdata._runtime import check_threads
from ortdata.estimators import _pickling
from ortdata.estimators._epochs import EpochFit
from ortdata.estimators._inputs import CONVERSION, is_plain, named_inputs, samples_of
from ortdata.estimators._model import EstimatorModel
from ortdata.estimators._tasks import Classification, Regression, Task, r2
from ortdata.loader import check_sparse, unmasked
from ortdata.training import DivergenceError


class _Record:
    """Declared apart from the arguments, which are the fields of a dataclass."""

    n_iter_: int
    t_: int
    loss_: float
    loss_curve_: list[float]
    best_loss_: float | None
    validation_scores_: list[float] | None
    best_validation_score_: float | None
    _stalled_epochs = 0
    _optimizer_state: dict[str, Any] | None = None


@dataclass(eq=False, repr=False)
class Estimator(_Record, BaseEstimator):
    """The arguments that all four estimators have, and the way from `fit` to a trained model.

    `Classifier` and `Regressor` supply the task. Each public class names its kind of model.
    """

    _: KW_ONLY
    batch_size: int | str = "auto"
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool | int = False
    warm_start: bool = False
    early_stopping: bool = False
    validation_fraction: float = 0.1
    n_iter_no_change: float = 10
    device: Any = "cpu"
    threads: int | None = None

    _kind_of_model: ClassVar[Any]

    def __getstate__(self) -> dict[str, Any]:
        return _pickling.stored(vars(self))

    def __setstate__(self, stored: dict[str, Any]) -> None:
        self.__dict__.update(_pickling.restored(stored))

    def __sklearn_is_fitted__(self) -> bool:
        return self._model().is_started

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for up to `max_iter` epochs.

        Parameters
        ----------
        X : array, DataFrame or sparse matrix
        y : array
            Labels or values. It may have a column for each of several labels or outputs.
        sample_weight : array, optional
            A finite, non-negative weight for each row.

        Raises
        ------
        ValueError
            If the input is bad, which leaves the estimator as it was, or if training diverges.
        """
        return self._learn(X, y, sample_weight, partial=False)

    def _model(self) -> EstimatorModel:
        return self._kind_of_model(self)

    def _task(self) -> Task:
        """The task that was fitted."""
        raise NotImplementedError

    def _target(self, y: Any, is_first: bool, partial: bool, classes: Any) -> np.ndarray:
        """y as the loss takes it. A first call also settles the task."""
        raise NotImplementedError

    def _learn(
        self, X: Any, y: Any, sample_weight: Any, *, partial: bool, classes: Any = None
    ) -> Self:
        """Bad input leaves the estimator as it was."""
        model, before = self._model(), dict(vars(self))
        self._check_settings(partial)
        is_first = not (model.is_started and (partial or self.warm_start))
        try:
            if is_first:
                self._forget()
            if y is None:
                raise ValueError(
                    f"{type(self).__name__} requires y to be passed, but the target y is None."
                )
            X = self._checked_X(X, reset=is_first)
            y = self._target(_checked_y(y, model.takes_any_rank), is_first, partial, classes)
            samples, task = samples_of(X, y, sample_weight), self._task()
            rng = check_random_state(self.random_state)
            if is_first:
                model.start(task, samples, rng)
            fit = EpochFit(self, task, model, rng, partial)
            fit.stalled_epochs, fit.optimizer_state = self._stalled_epochs, self._optimizer_state
            try:
                model.train(task, samples, partial, fit.run)
            finally:
                self._stalled_epochs = fit.stalled_epochs
                self._optimizer_state = fit.optimizer_state
        except DivergenceError:
            raise
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(before)
            raise
        return self

    def _forget(self) -> None:
        for name in list(vars(self)):
            if _pickling.is_learned(name):
                delattr(self, name)

    def _check_settings(self, partial: bool) -> None:
        if self.batch_size != "auto":
            check_number("batch_size", self.batch_size, 1, whole=True)
        if self.n_iter_no_change != math.inf:
            check_number("n_iter_no_change", self.n_iter_no_change, 1, whole=True)
        check_number("max_iter", self.max_iter, 1, whole=True)
        check_number("tol", self.tol)
        check_number("validation_fraction", self.validation_fraction, 0, 1, below=True)
        for name in ("shuffle", "warm_start", "early_stopping"):
            check_flag(name, getattr(self, name))
        check_verbose(self.verbose)
        check_threads(self.threads)
        self._model().check_settings()
        if partial and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")

    def _checked_X(self, X: Any, reset: bool) -> Any:
        """X as an array, a CSR matrix or a dict. The model checks its values."""
        fits = is_plain(X) and X.shape[1] == getattr(self, "n_features_in_", None)
        if fits and not hasattr(self, "feature_names_in_"):
            return X
        if self._model().takes_any_rank and (inputs := named_inputs(X)) is not None:
            return inputs
        X = unmasked(X, "X")
        if self._model().takes_any_rank and np.ndim(X) != 2:
            # Only the model knows which of the other axes may vary.
            validate_data(self, X, reset=reset, skip_check_array=True, ensure_2d=False)
            return check_array(X, ensure_2d=False, allow_nd=True, input_name="X", **CONVERSION)
        check_sparse(X, "X")
        return validate_data(self, X, reset=reset, **CONVERSION)

    def _fitted(self) -> tuple[Task, EstimatorModel]:
        if not (model := self._model()).is_started:
            check_is_fitted(self)
        return self._task(), model

    def _scores(self, X: Any) -> tuple[Head, np.ndarray]:
        task, model = self._fitted()
        return model.head(task), model.scores(task, self._checked_X(X, reset=False))

    def _to_onnx(self, dtype: np.dtype | None = None) -> onnx.ModelProto:
        """In this type, if the model's can be chosen."""
        task, model = self._fitted()
        task.add_outputs(model.head(task, dtype), proto := model.to_onnx(task, dtype))
        return proto


class Classifier(ClassifierMixin, Estimator):
    classes_: np.ndarray
    _y_form = "labels"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch, continuing from the current weights and optimizer state.

        The first call needs `classes`: every label that any call will have. See also `fit`.
        """
        return self._learn(X, y, sample_weight, partial=True, classes=classes)

    def predict(self, X: Any) -> Any:
        """The likeliest label of each row, or for multilabel data, a 0 or 1 for each label."""
        head, scores = self._scores(X)
        return self._task().predictions(head, scores)

    def predict_proba(self, X: Any) -> np.ndarray:
        """A probability for each row and each of `classes_`."""
        head, scores = self._scores(X)
        return head.probabilities(scores)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))

    def to_onnx(self) -> onnx.ModelProto:
        """The fitted model, with the outputs ``"label"`` and ``"probabilities"``."""
        return self._to_onnx()

    def _task(self) -> Classification:
        return Classification(self.classes_, self._y_form)

    def _target(self, y: Any, is_first: bool, partial: bool, classes: Any) -> np.ndarray:
        task, target = Classification.of(y, None if is_first else self._task(), partial, classes)
        self.classes_, self._y_form = task.classes, task.form
        return target


class Regressor(RegressorMixin, Estimator):
    _y_form = "vector"

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch, continuing from the current weights and optimizer state.

        The arguments are `fit`'s.
        """
        return self._learn(X, y, sample_weight, partial=True)

    def predict(self, X: Any) -> np.ndarray:
        """The prediction for each row: a vector if y was one."""
        head, scores = self._scores(X)
        return self._task().predictions(head, scores)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination, averaged over the outputs."""
        return r2(np.asarray(unmasked(y, "y")), self.predict(X), sample_weight)

    def to_onnx(self) -> onnx.ModelProto:
        """The fitted model. Its one output, ``"prediction"``, is what `predict` gives."""
        return self._to_onnx()

    def _task(self) -> Regression:
        return Regression(self._y_form)

    def _target(self, y: Any, is_first: bool, partial: bool, classes: Any) -> np.ndarray:
        task, target = Regression.of(y, None if is_first else self._task())
        self._y_form = task.form
        return target


def _checked_y(y: Any, any_rank: bool) -> Any:
    if type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biuU":
        return y
    check_sparse(unmasked(y, "y"), "y")
    y = check_array(y, "csr", dtype=None, ensure_2d=False, allow_nd=any_rank, input_name="y")
    return column_or_1d(y, warn=True) if y.shape[1:] == (1,) and not any_rank else y
