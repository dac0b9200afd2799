"""Estimators that fit a user's own ONNX model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, is_dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from ortdata import losses
from ortdata._exporter import Head, with_weights
from ortdata._model import ModelSource
from ortdata._step import LossSource, PenaltySource, fitted_shape
from ortdata.estimators._base import Estimator, Weights
from ortdata.estimators._inputs import CONVERSION, Samples
from ortdata.estimators._tasks import Classifier, Regressor
from ortdata.optim import Optimizer
from ortdata.training import Trainer


class _Learned:
    # The model as `fit` read it, so that a pickle needs no file, and what has changed in it since.
    _model: bytes
    _weights: Weights
    _output: str
    _seed: int
    _link: str
    _score_width: int


@dataclass(eq=False, repr=False)
class _AnyModel(_Learned, Estimator):
    model: ModelSource
    _: KW_ONLY
    loss: LossSource | None = None
    optimizer: Optimizer | None = None
    trainable: Sequence[str] | None = None
    output: str | None = None
    penalty: PenaltySource = None

    _PRIVATE_STATE = (*Estimator._PRIVATE_STATE, *_Learned.__annotations__)
    _ADVICE = "Lower the optimizer's learning rate, scale the data, or use optim.ClipByGlobalNorm."
    _ANY_RANK = True

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_weights")

    def set_params(self, **params: Any) -> Self:
        """Set arguments, or their options by names such as ``optimizer__learning_rate``."""
        nested = {key: params.pop(key) for key in list(params) if "__" in key}
        super().set_params(**params)
        for key, value in nested.items():
            name, _, path = key.partition("__")
            super().set_params(**{name: _replaced(getattr(self, name, None), path, value, key)})
        return self

    def _checked_X(self, X: Any, reset: bool) -> Any:
        if np.ndim(X) == 2:
            return super()._checked_X(X, reset)
        # Only the model knows which of the other axes may vary.
        validate_data(self, X, reset=reset, skip_check_array=True, ensure_2d=False)
        return check_array(X, ensure_2d=False, allow_nd=True, input_name="X", **CONVERSION)

    def _train(
        self, samples: Samples, rng: np.random.RandomState, is_first: bool, partial: bool
    ) -> None:
        if is_first:
            self._start(samples, rng)
        with self._lent() as trainer:
            # A change of `trainable` brings in more weights.
            if not self._weights.keys() >= set(trainer.trainable):
                self._weights = trainer._state.read() | self._weights
            self._run_epochs(trainer, samples, rng, partial)

    def _start(self, samples: Samples, rng: np.random.RandomState) -> None:
        self._seed = int(rng.randint(2**31))
        probe = Trainer(self.model, self.loss or "squared_error", **self._choices_of_weights())
        objective, X = probe._recipe.objective, samples.X
        self._model = with_weights(objective.model, {}).SerializeToString()
        self._output, self._weights = objective.output, probe._state.read()
        if len(objective.output_inputs) != 1:
            raise ValueError(
                f"Output {objective.output!r} needs the inputs {objective.output_inputs}, but an "
                "estimator has one X. For several inputs, use ortdata.Trainer."
            )
        (name,) = objective.output_inputs
        shape = fitted_shape(name, X.shape, objective.model.inputs[name])
        head = self._head_for(objective, {name: shape})
        self._link, self._score_width = head.link, head.width

    def _head_for(self, objective: Any, shapes: Any) -> Head:
        raise NotImplementedError

    def _default_loss(self) -> str:
        raise NotImplementedError

    def _choices_of_weights(self) -> dict[str, Any]:
        return {"trainable": self.trainable, "output": getattr(self, "_output", self.output)}

    def _lent(self) -> AbstractContextManager[Trainer]:
        settings: dict[str, Any] = self._choices_of_weights() | {
            "loss": self.loss or self._default_loss(),
            "optimizer": self.optimizer,
            "penalty": self.penalty,
            "seed": self._seed,
        }

        def make() -> Trainer:
            trainer = Trainer(self._model, device=self.device, threads=self.threads, **settings)
            if frozen := self._weights.keys() - trainer._state.read().keys():
                trainer.set_parameters({name: self._weights[name] for name in frozen})
            return trainer

        return self._lent_trainer((self._model, settings), make)

    def _get_weights(self) -> Weights:
        return self._weights

    def _set_weights(self, weights: Weights) -> None:
        self._weights = self._weights | weights

    def _get_head(self) -> Head:
        with self._lent() as trainer:
            port = trainer._recipe.objective.model.outputs[self._output]
        link: Any = self._link
        row = port.shape[1:] if port.shape and link != "softmax" else (self._score_width,)
        row = (self._score_width,) if hasattr(self, "classes_") else row
        return Head(self._output, link, port.dtype, row)

    def _scores(self, X: Any) -> np.ndarray:
        self._require_fit()
        X = self._checked_X(X, reset=False)
        with self._lent() as trainer:
            trainer._state.write(self._weights)
            return trainer.predict(X)

    def _scores_in_training(self, trainer: Trainer, weights: Weights, X: Any) -> np.ndarray:
        return trainer.predict(X)

    def _scoring_model(self) -> Any:
        with self._lent() as trainer:
            trainer._state.write(self._weights)
            return trainer.to_onnx()

    def _shows_bar(self) -> bool:
        return bool(self.verbose)


def _replaced(options: Any, path: str, value: object, key: str) -> Any:
    name, _, rest = path.partition("__")
    if not (is_dataclass(options) and name in vars(options)) or isinstance(options, type):
        raise ValueError(
            f"{key!r} cannot be set, since {options!r:.80} has no option {name!r}. Give an object "
            "that has it, as in optimizer=optim.Adam()."
        )
    inner = _replaced(getattr(options, name), rest, value, key) if rest else value
    return replace(options, **{name: inner})


class OrtClassifier(Classifier, _AnyModel):
    """Fits any ONNX model as a classifier.

    The model gives a score for each class in the order of `classes_`, one score for two classes,
    or one for each label of multilabel data. It may end in Softmax, LogSoftmax or Sigmoid.

    Parameters
    ----------
    model : ModelProto, bytes or path
        It has one input, of any rank. It is never changed, and each fit starts from its weights.
    loss : optional
        As in `Trainer`. It is given class indices. By default cross-entropy, or binary
        cross-entropy for one score and for multilabel data.
    optimizer, trainable, output, penalty, device, threads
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

    def _head_for(self, objective: Any, shapes: Any) -> Head:
        multilabel = self._y_form != "labels"
        head = Head.for_classes(objective.model, self._output, multilabel=multilabel, shapes=shapes)
        width, classes = head.width, len(self.classes_)
        if width != classes and not (width == 1 and classes <= 2 and self._y_form == "labels"):
            raise ValueError(
                f"y has {classes} classes, but the model's output {self._output!r} has shape "
                f"{(next(iter(shapes.values()))[0], *head.row_shape)}."
                " It must give a score for each class, or one for two classes."
            )
        return head

    def _has_binary_outputs(self) -> bool:
        return self._score_width == 1 or self._y_form != "labels"

    def _default_loss(self) -> str:
        return "binary_cross_entropy" if self._has_binary_outputs() else "cross_entropy"


class OrtRegressor(Regressor, _AnyModel):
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

    def _head_for(self, objective: Any, shapes: Any) -> Head:
        rates = isinstance(objective.loss, losses.Poisson)
        return Head.for_values(objective.model, self._output, rates=rates, shapes=shapes)

    def _default_loss(self) -> str:
        return "squared_error"

    def _gives_vector(self) -> bool:
        return self._y_form == "vector" and self._score_width == 1
