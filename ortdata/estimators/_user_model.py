"""The model of `OrtClassifier` and `OrtRegressor`: a user's own ONNX file."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import onnx

from ortdata import losses
from ortdata._ir import ShapeError
from ortdata._onnx.exporter import Head, with_weights
from ortdata._step import Objective, fitted_shape
from ortdata.estimators._inputs import Order, Samples, Weights, batch_rows
from ortdata.estimators._model import RunEpochs, lent_trainer
from ortdata.estimators._tasks import Classification, Regression, Task
from ortdata.training import Trainer, model_of

# The weights that each trainer holds. An estimator's are replaced whole, and never edited.
_written: "WeakKeyDictionary[Trainer, Weights]" = WeakKeyDictionary()


class FittedFile(NamedTuple):
    """The model as `fit` read it, so that a pickle needs no file, and what has changed since."""

    model: bytes
    weights: Weights
    output: str
    seed: int
    # Of the head. The width is that of one row's scores.
    link: Any
    width: int


class UserModel:
    """An `EstimatorModel` that a `Trainer` trains and runs, from the estimator's `FittedFile`."""

    takes_any_rank = shows_bar = True
    advice = "Lower the optimizer's learning rate, scale the data, or use optim.ClipByGlobalNorm."
    schedule = "constant"

    def __init__(self, estimator: Any) -> None:
        self._estimator, self._attributes = estimator, vars(estimator)

    @property
    def _file(self) -> FittedFile:
        return self._attributes["_file"]

    @property
    def is_started(self) -> bool:
        return "_file" in self._attributes

    @property
    def weights(self) -> Weights:
        return self._file.weights

    def update(self, weights: Weights) -> None:
        self._attributes["_file"] = self._file._replace(weights=self.weights | weights)

    def check_settings(self) -> None:
        """The trainer checks them."""

    def start(self, task: Task, samples: Samples, rng: np.random.RandomState) -> None:
        given, seed = self._estimator, int(rng.randint(2**31))
        loss = given.loss or "squared_error"
        choice = {name: getattr(given, name) for name in ("trainable", "output", "adapter")}
        probe = model_of(Trainer(given.model, loss, seed=seed, **choice))
        model, weights = with_weights(probe.file_model, {}), probe.state.read()
        head = _head(task, probe.objective, samples)
        self._attributes["_file"] = FittedFile(
            model.SerializeToString(), weights, head.output, seed, head.link, head.width
        )

    def train(self, task: Task, samples: Samples, partial: bool, run: RunEpochs) -> None:
        with self._lent(task) as trainer:
            _written.pop(trainer, None)
            # A change of `trainable` brings in more weights.
            if not self.weights.keys() >= set(trainer.trainable):
                self.update(model_of(trainer).state.read() | self.weights)
            run(trainer, samples)

    def batches(self, trainer: Trainer, samples: Samples, order: Order) -> Iterable[Any]:
        """A last batch that the model cannot train on is filled up with earlier rows."""
        objective, asked, rows = model_of(trainer).objective, self._estimator.batch_size, len(order)
        if fixed := objective.model.fixed_rows:
            if asked not in ("auto", fixed) or rows < fixed:
                raise ValueError(
                    f"The model fixes its batch size at {fixed}, but batch_size is {asked!r} and "
                    f"there are {rows} rows to train on. Give batch_size={fixed} and at least that "
                    "many rows, or export the model with a dynamic batch axis."
                )
            return samples.loader(fixed, order, self._estimator.device, "overlap")
        size = batch_rows(asked, rows)
        ends_alone = bool(objective.statistics) and 1 in (size, rows % size)
        overlaps = ends_alone and not _trains_on(trainer, samples.take(slice(1)))
        if overlaps and 1 in (size, rows):
            raise ValueError(
                "A batch would have one row, but the model's BatchNormalization needs two or more. "
                "Give more rows, and a batch_size of at least 2."
            )
        return samples.loader(
            size, order, self._estimator.device, "overlap" if overlaps else "short"
        )

    def head(self, task: Task, dtype: np.dtype | None = None) -> Head:
        file = self._file
        with self._lent(task) as trainer:
            port = model_of(trainer).objective.model.outputs[file.output]
        row = port.shape[1:] if port.shape and isinstance(task, Regression) else (file.width,)
        if file.width == 1:
            row = (1,) * len(row)
        return Head(file.output, file.link, port.dtype, row)

    def scores(self, task: Task, X: Any, in_training: Trainer | None = None) -> np.ndarray:
        if in_training is not None:
            return in_training.predict(X)
        with self._lent(task) as trainer:
            return self._with_weights(trainer).predict(X)

    def to_onnx(self, task: Task, dtype: np.dtype | None = None) -> onnx.ModelProto:
        with self._lent(task) as trainer:
            return self._with_weights(trainer).to_onnx()

    def _with_weights(self, trainer: Trainer) -> Trainer:
        if _written.get(trainer) is not self.weights:
            model_of(trainer).state.write(self.weights)
            _written[trainer] = self.weights
        return trainer

    def _lent(self, task: Task) -> AbstractContextManager[Trainer]:
        given, file = self._estimator, self._file
        settings: dict[str, Any] = {
            "loss": given.loss or _default_loss(task, file.width),
            "optimizer": given.optimizer,
            "trainable": given.trainable,
            "output": file.output,
            "penalty": given.penalty,
            "adapter": given.adapter,
            "seed": file.seed,
        }

        def make() -> Trainer:
            trainer = Trainer(file.model, device=given.device, threads=given.threads, **settings)
            if frozen := file.weights.keys() - model_of(trainer).state.read().keys():
                trainer.set_parameters({name: file.weights[name] for name in frozen})
            return trainer

        return lent_trainer(given, (file.model, settings), make)


def _default_loss(task: Task, width: int) -> str:
    if isinstance(task, Regression):
        return "squared_error"
    return "binary_cross_entropy" if width == 1 or task.is_multilabel else "cross_entropy"


def _head(task: Task, objective: Objective, samples: Samples) -> Head:
    model, output, names = objective.model, objective.output, objective.output_inputs
    inputs = samples.X if isinstance(samples.X, dict) else dict.fromkeys(names[:1], samples.X)
    if not inputs.keys() >= set(names):
        has = f"has {list(inputs)}" if inputs is samples.X else "is one array"
        raise ValueError(
            f"Output {output!r} needs the inputs {names}, but X {has}. Give a dict with an array "
            "for each."
        )
    shapes = {name: fitted_shape(name, inputs[name].shape, model.inputs[name]) for name in names}
    if not isinstance(task, Classification):
        rates = isinstance(objective.loss, losses.Poisson)
        return Head.for_values(model, output, rates=rates, shapes=shapes)
    head = Head.for_classes(model, output, multilabel=task.is_multilabel, shapes=shapes)
    classes = len(task.classes)
    if head.width != classes and (head.width != 1 or classes > 2 or task.is_multilabel):
        raise ValueError(
            f"y has {classes} classes, but the model's output {output!r} has shape "
            f"{(len(samples.y), *head.row_shape)}. It must give a score for each class, or one "
            "for two classes."
        )
    return head


def _trains_on(trainer: Trainer, batch: Samples) -> bool:
    """BatchNormalization takes one row only if that has several values in each channel."""
    try:
        trainer.gradients(*batch)
    except ShapeError:
        return False
    return True
