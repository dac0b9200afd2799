"""scikit-learn estimators that take a table's raw columns."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import onnx
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from ortdata import callbacks
from ortdata._formats import TABLE_ESTIMATOR_PICKLE
from ortdata._onnx.model import ModelSource, unused_name
from ortdata._options import check_flag, check_number
from ortdata._runtime import check_threads, parse_device, require_device, with_available_device
from ortdata.data import TableOptions
from ortdata.tabular._examples import Examples
from ortdata.tabular._fitting import VALIDATION_SHARE, FitOptions, choose_encoding, fit
from ortdata.tabular._frames import MATRIX, Columns, Frame, checked_weights, target_columns
from ortdata.tabular._model import TableEncoding, TableModel
from ortdata.tabular._predictor import Predictor
from ortdata.tabular._report import Report, evaluate, permutation_importance
from ortdata.tabular._targets import MAX_CLASSES

_TYPES = ("number", "text", "date", "time", "duration")

_PARAMETERS = """
    It needs no preprocessing and no tuning. X is a pandas, polars or Arrow table, or an array, with
    numbers, categories, dates, times and missing values. The model is an ensemble of networks.

    Parameters
    ----------
    epochs : int, optional
        The most to train. By default 4 to 300, by the number of rows.
    learning_rate : float, optional
        The highest rate. By default 0.01, 0.006 from 10,000 rows on, or 0.001 for a warm start.
    batch_size : int, optional
        By default 16 to 512, by the number of rows.
    types : dict, optional
        "number", "text", "date", "time" or "duration" by column, where its own type misleads.
    missing, decimal, date_order : optional
        How to read texts, as in `data.read_csv`. The model remembers them.
    warm_start : bool
        Whether `fit` trains a fitted model further, with its encoding and classes as they are.
        It keeps its weights if no epoch lowers the loss on a fifth of the rows.
    random_state : int, RandomState or None
    verbose : bool
        Show a progress bar.
    device : str
    threads : int, optional{more}

    Attributes
    ----------
    report_ : tabular.Report, or a list for several targets
        Scores on rows that were held out. Each is from one network, so the ensemble is better.
    history_ : History
    n_features_in_, feature_names_in_
"""


@dataclass(eq=False, repr=False)
class _TableEstimator(BaseEstimator):
    """What the classifier and the regressor do alike."""

    _: KW_ONLY
    epochs: int | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    types: Mapping[str, str] | None = None
    missing: Sequence[str] | None = None
    decimal: str | None = None
    date_order: str | None = None
    warm_start: bool = False
    random_state: Any = None
    verbose: bool = False
    device: Any = "cpu"
    threads: int | None = None

    _HAS_CLASSES: ClassVar[bool]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on a table. y is a column, or a table or matrix of several."""
        options, frame, remarks = self._fit_options(), Frame(X), list[str]()
        targets, tell = self._target_columns(y, frame), remarks.append
        weights = self._weights(targets, checked_weights(sample_weight, frame.rows))
        start: TableEncoding | TableModel
        if is_warm := self.warm_start and self.__sklearn_is_fitted__():
            examples = Examples.of_columns(self._columns(frame) | self._as_known(targets), weights)
            examples.hold_out(VALIDATION_SHARE, options.seed)
            start = TableModel.open(self.to_onnx())
        else:
            columns, known = frame.columns(self.types or {}, self._table_options())
            targets = {unused_name(name, columns): values for name, values in targets.items()}
            classes = {name: self._classes(values) for name, values in targets.items()}
            examples = Examples.of_columns(columns | _storable(targets), weights)
            if examples.training.sum() < 2:
                raise ValueError("X has 1 sample that counts, but training needs two.")
            listed = {
                n: None if c is None else _storable({n: c})[n].tolist() for n, c in classes.items()
            }
            start = choose_encoding(examples, list(columns), listed, known, options.seed, tell)
        model, history, reports = fit(start, examples, options, tell)
        for remark in remarks:
            warnings.warn(remark, stacklevel=2)
        self._model, self.history_, self.report_ = model, history, _one_or_list(reports)
        if not is_warm:
            self._set_inputs(frame.names, frame.width)
            self._is_column = len(getattr(y, "shape", None) or np.asarray(y).shape) == 2
            if self._HAS_CLASSES:
                self.classes_ = _one_or_list(list(classes.values()))
        return self

    def evaluate(self, X: Any, y: Any) -> Report | list[Report]:
        """Score these rows, beside a constant baseline. Several targets give a list."""
        return _one_or_list(evaluate(self._predictor(), [self._labelled(X, y)]))

    def permutation_importance(self, X: Any, y: Any) -> pd.Series:
        """By column, how much log loss rises or R² falls when it is shuffled. Give unseen rows."""
        rises = permutation_importance(self._predictor(), self._labelled(X, y), seed=0)
        return pd.Series(rises, name="importance")

    def to_onnx(self) -> onnx.ModelProto:
        """The whole model, from raw columns to predictions, as ``ortdata train`` writes it."""
        check_is_fitted(self)
        return self._model.to_onnx()

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.target_tags.multi_output = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        device = self.device if isinstance(self.device, str) else str(parse_device(self.device))
        attributes: dict[str, Any] = {**vars(self), "device": device}
        model = attributes.pop("_model", None)
        reports = attributes.pop("report_", [])
        return {
            "version": TABLE_ESTIMATOR_PICKLE.version,
            "attributes": attributes,
            "model": model and model.to_onnx().SerializeToString(),
            "reports": list(map(asdict, reports if isinstance(reports, list) else [reports])),
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        TABLE_ESTIMATOR_PICKLE.check(stored["version"], "This pickled estimator")
        self.__dict__.update(stored["attributes"])
        if stored["model"]:
            self._model = TableModel.open(stored["model"])
            self.__dict__.update(with_available_device({"device": self.device}, "This estimator"))
        if stored["reports"]:
            self.report_ = _one_or_list([Report(**report) for report in stored["reports"]])

    def _fit_options(self) -> FitOptions:
        for name in ("epochs", "batch_size"):
            if (count := getattr(self, name)) is not None:
                check_number(name, count, 1, whole=True)
        if self.learning_rate is not None:
            check_number("learning_rate", self.learning_rate, above=True)
        types = {} if self.types is None else self.types
        if not isinstance(types, Mapping) or any(kind not in _TYPES for kind in types.values()):
            raise ValueError(f"types is {types!r:.80}, but must map columns to one of {_TYPES}.")
        check_flag("warm_start", self.warm_start)
        check_threads(self.threads)
        seed = int(check_random_state(self.random_state).randint(2**31))
        return FitOptions(
            self.epochs,
            self.batch_size,
            self.learning_rate,
            int(self.random_state) if isinstance(self.random_state, Integral) else seed,
            require_device(self.device),
            self.threads,
            [callbacks.ProgressBar()] if self.verbose else [],
        )

    def _table_options(self) -> TableOptions:
        given = {name: getattr(self, name) for name in ("missing", "decimal", "date_order")}
        return TableOptions(**given, infer_durations=True)

    def _target_columns(self, y: Any, frame: Frame) -> Columns:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        return target_columns(y, frame.rows, self._HAS_CLASSES)

    def _classes(self, values: np.ndarray) -> np.ndarray | None:
        return None

    def _weights(self, targets: Columns, sample_weight: np.ndarray | None) -> np.ndarray | None:
        return sample_weight

    def _set_inputs(self, names: list[str] | None, count: int) -> None:
        self.n_features_in_ = count
        self.__dict__.pop("feature_names_in_", None)
        if names is not None:
            self.feature_names_in_ = np.array(names, object)

    def _columns(self, frame: Frame) -> Columns:
        order = list(self.feature_names_in_) if hasattr(self, "feature_names_in_") else None
        if None in (order, frame.names) and frame.width != self.n_features_in_:
            raise ValueError(
                f"X has {frame.width} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return frame.select(self._model.card, order, self._table_options())

    def _as_known(self, targets: Columns) -> Columns:
        """Under the names that the model has for them."""
        names, columns = self._model.card.target_columns, list(_storable(targets).values())
        if set(names) == set(targets):
            return _storable(targets)
        if len(names) == 1 and self._model.card.targets[0].width == len(columns) > 1:
            return {names[0]: np.column_stack(columns)}
        if len(columns) != len(names):
            raise ValueError(f"y has {len(columns)} columns, but the model predicts {len(names)}.")
        return dict(zip(names, columns, strict=True))

    def _labelled(self, X: Any, y: Any) -> Columns:
        frame = Frame(X)
        return self._columns(frame) | self._as_known(self._target_columns(y, frame))

    def _predictor(self) -> Predictor:
        check_is_fitted(self)
        # They are kept in the model, so that a prediction leaves the attributes as they are.
        made, key = self._model.predictors, (str(self.device), self.threads, os.getpid())
        if key not in made:
            made[key] = Predictor(self._model, self.device, self.threads)
        return made[key]

    def _outputs(self, X: Any) -> Columns:
        return self._predictor().run(self._columns(Frame(X)))


@dataclass(eq=False, repr=False)
class OrtTableClassifier(ClassifierMixin, _TableEstimator):
    __doc__ = "Predicts classes from a table's raw columns, and exports as one ONNX file.\n" + (
        _PARAMETERS.replace(
            "{more}", '\n    class_weight : dict, list of dicts for several targets, or "balanced"'
        )
        + "    classes_ : array, or a list for several targets\n"
    )
    __module__ = "ortdata"

    _: KW_ONLY
    class_weight: Any = None

    _HAS_CLASSES = True

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row, in a column for each target if there are several."""
        probabilities = self.predict_proba(X)
        if not isinstance(probabilities, list):
            return self.classes_[probabilities.argmax(axis=1)]
        pairs = zip(self.classes_, probabilities, strict=True)
        labels = [classes[own.argmax(axis=1)] for classes, own in pairs]
        is_mixed = len({own.dtype.kind for own in labels}) > 1
        return np.column_stack([own.astype(object) if is_mixed else own for own in labels])

    def predict_proba(self, X: Any) -> Any:
        """A column for each of `classes_`. Several targets give a list of such matrices."""
        outputs, targets = self._outputs(X), self._model.card.targets
        return _one_or_list([outputs[str(target.probabilities)] for target in targets])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _classes(self, values: np.ndarray) -> np.ndarray:
        check_classification_targets(values)
        classes = np.unique(values)
        if not 2 <= len(classes) <= MAX_CLASSES:
            found = "one class" if len(classes) == 1 else f"{len(classes):,} classes"
            raise ValueError(f"y has {found}, but must have from 2 to {MAX_CLASSES:,}.")
        return classes

    def _weights(self, targets: Columns, sample_weight: np.ndarray | None) -> np.ndarray | None:
        if self.class_weight is None:
            return sample_weight
        given = self.class_weight
        each = given if isinstance(given, list) else [given] * len(targets)
        if len(each) != len(targets):
            raise ValueError(
                f"class_weight has {len(each)} dicts, but y has {len(targets)} columns."
            )
        pairs = zip(each, targets.values(), strict=True)
        product = np.prod([compute_sample_weight(own, values) for own, values in pairs], axis=0)
        weights = product if sample_weight is None else product * sample_weight
        return checked_weights(weights, len(weights))


@dataclass(eq=False, repr=False)
class OrtTableRegressor(RegressorMixin, _TableEstimator):
    __doc__ = (
        "Predicts numbers from a table's raw columns, and exports as one ONNX file.\n"
        + _PARAMETERS.replace("{more}", "")
    )
    __module__ = "ortdata"

    _HAS_CLASSES = False

    def predict(self, X: Any) -> np.ndarray:
        """A value for each row, in a column for each target if y was a table or a matrix."""
        values = self._outputs(X)[self._model.card.targets[0].prediction]
        values = values.reshape(len(values), -1)
        return values if self._is_column or values.shape[1] > 1 else values[:, 0]


def load(path: ModelSource) -> OrtTableClassifier | OrtTableRegressor:
    """Open a file from ``ortdata train`` or an estimator's `to_onnx` as a fitted estimator."""
    model = TableModel.open(path)
    if model.is_plain:
        raise ValueError(
            "The model does not say which columns it reads, so it was not trained on a table. Give "
            "it to OrtClassifier or OrtRegressor."
        )
    card = model.card
    kinds = {target.classes is not None for target in card.targets}
    if len(kinds) > 1:
        raise ValueError(
            "The model predicts both classes and numbers, which no estimator does. Run it with "
            "`ortdata predict`, or on ONNX Runtime."
        )
    estimator = OrtTableClassifier() if True in kinds else OrtTableRegressor()
    estimator._model, estimator._is_column = model, False
    shape = model.ports()[next(iter(card.inputs))].shape or ()
    if list(card.types) == [MATRIX] and len(shape) == 2 and shape[1]:
        estimator._set_inputs(None, shape[1])
    else:
        estimator._set_inputs(list(card.types), len(card.types))
    if True in kinds:
        estimator.classes_ = _one_or_list([target.labels for target in card.targets])
    return estimator


def _storable(columns: Columns) -> Columns:
    """Labels as an ONNX file can hold them: numbers, or else texts."""
    return {
        name: values if values.dtype.kind in "biuf" else values.astype(str).astype(object)
        for name, values in columns.items()
    }


def _one_or_list(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items
