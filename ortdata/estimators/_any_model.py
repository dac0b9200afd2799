"""Estimators that fit a user's own ONNX model."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, is_dataclass, replace
from typing import Any, Self

from sklearn.base import BaseEstimator

from ortdata._onnx.model import ModelSource
from ortdata._passes.adapters import LoRA
from ortdata._step import LossSource, PenaltySource
from ortdata.estimators._base import Classifier, Regressor
from ortdata.estimators._user_model import UserModel
from ortdata.optim import Optimizer


@dataclass(eq=False, repr=False)
class _ModelArguments:
    model: ModelSource
    _: KW_ONLY
    loss: LossSource | None = None
    optimizer: Optimizer | None = None
    trainable: Sequence[str] | None = None
    output: str | None = None
    penalty: PenaltySource = None
    adapter: LoRA | None = None

    _kind_of_model = UserModel

    def set_params(self, **params: Any) -> Self:
        """Set arguments, or their options by names such as ``optimizer__learning_rate``."""
        nested = {key: params.pop(key) for key in list(params) if "__" in key}
        BaseEstimator.set_params(self, **params)
        for key, value in nested.items():
            name, _, path = key.partition("__")
            BaseEstimator.set_params(
                self, **{name: _replaced(getattr(self, name, None), path, value, key)}
            )
        return self


def _replaced(options: Any, path: str, value: object, key: str) -> Any:
    name, _, rest = path.partition("__")
    if not (is_dataclass(options) and name in vars(options)) or isinstance(options, type):
        raise ValueError(
            f"{key!r} cannot be set, since {options!r:.80} has no option {name!r}. Give an object "
            "that has it, as in optimizer=optim.Adam()."
        )
    inner = _replaced(getattr(options, name), rest, value, key) if rest else value
    return replace(options, **{name: inner})


@dataclass(eq=False, repr=False)
class OrtClassifier(_ModelArguments, Classifier):
    """Fits any ONNX model as a classifier.

    The model gives a score for each class in the order of `classes_`, one score for two classes,
    or one for each label of multilabel data. It may end in Softmax, LogSoftmax or Sigmoid.

    Parameters
    ----------
    model : ModelProto, bytes or path
        It is never changed, and each fit starts from its weights. X may have any rank. For several
        inputs it is a dict, or a structured array, which scikit-learn's searches can split.
    loss : optional
        As in `Trainer`. It is given class indices. By default cross-entropy, or binary
        cross-entropy for one score and for multilabel data.
    optimizer, trainable, output, penalty, adapter, device, threads
        As in `Trainer`.
    max_iter, batch_size, shuffle, random_state, warm_start
        As in scikit-learn's `MLPClassifier`. `random_state` also fixes the dropout masks.
    tol, n_iter_no_change, early_stopping, validation_fraction
        When to stop, as in `MLPClassifier`.
    verbose : bool
        Show a progress bar.

    Attributes
    ----------
    classes_, n_iter_, t_, loss_, loss_curve_, best_loss_
    validation_scores_, best_validation_score_
        As in `MLPClassifier`.

    Examples
    --------
    >>> from ortdata import layers, optim
    >>> model = layers.sequential([layers.Linear(2)], 1, seed=0)
    >>> classifier = OrtClassifier(model, optimizer=optim.Adam(0.1), tol=0.01)
    >>> classifier.fit([[-2.0], [-1.0], [1.0], [2.0]], list("aabb")).predict([[3.0]]).tolist()
    ['b']
    """

    __module__ = "ortdata"


@dataclass(eq=False, repr=False)
class OrtRegressor(_ModelArguments, Regressor):
    """Fits any ONNX model as a regressor.

    The parameters and attributes are `OrtClassifier`'s. y has the shape of the model's output, and
    the default `loss` is ``"squared_error"``. Under ``"poisson"``, `predict` gives the rate.

    Examples
    --------
    >>> from ortdata import layers, optim
    >>> model = layers.sequential([layers.Linear(1)], 1, seed=0)
    >>> regressor = OrtRegressor(model, optimizer=optim.SGD(0.3))
    >>> regressor.fit([[-1.0], [1.0]], [-1.0, 3.0]).predict([[3.0]]).round().tolist()
    [7.0]
    """

    __module__ = "ortdata"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
