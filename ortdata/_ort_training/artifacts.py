"""Drives the sessions of `onnxruntime.training.api`."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ortdata._options import check_number
from ortdata._ort_training.labels import check_labels, count_classes
from ortdata._runtime import RUNTIME_ERRORS, ortvalue_view, require_training
from ortdata._step import RunningLoss
from ortdata.loader import Rows
from ortdata.training import (
    Batches,
    Feed,
    History,
    check_batched,
    check_passes,
    scoring_feed,
    weighed,
)


def fit_artifacts(
    module: Any,
    optimizer: Any,
    data: Iterable[Any],
    epochs: int = 1,
    *,
    validation: Any = None,
    scheduler: Any = None,
) -> History:
    """Train what `generate_artifacts` made, on batches that are views of the data.

    This needs onnxruntime-training. `Trainer` trains the model itself, on any ONNX Runtime.

    Parameters
    ----------
    module : onnxruntime.training.api.Module
        Its first output is the loss. Its inputs take X, y and the sample weights in that order,
        and a dict X by name. Nothing is cast, so the arrays must have the inputs' types.
    optimizer : onnxruntime.training.api.Optimizer
    data : OrtDataLoader, batched Dataset, or iterable of batches
    epochs : int
    validation : optional
        Anything that `Trainer.evaluate` takes. The module's eval model scores it after each epoch.
    scheduler : onnxruntime.training.api.LinearLRScheduler, optional
        It takes a step after each update.

    Raises
    ------
    ValueError
        If a batch does not fit the module, has a class label that is out of range, or gives a loss
        that is not finite. That batch changes no weight.
    """
    require_training("fit_artifacts")
    _check_kind("module", module, "Module", "lazy_reset_grad")
    _check_kind("optimizer", optimizer, "Optimizer", "get_learning_rate")
    check_number("epochs", epochs, whole=True)
    check_batched(data)
    feed, held_out = Feed(data), None if validation is None else scoring_feed(validation)
    check_passes(feed, held_out, epochs, None)
    history = History(loss=[], learning_rate=[])
    driver, was_training = _Driver(module), module.training
    try:
        if held_out is not None:
            driver.require_eval_model()
        for _ in range(epochs):
            history["learning_rate"].append(optimizer.get_learning_rate())
            epoch = feed.epoch(None, lambda: 1)
            history["loss"].append(driver.train(epoch, optimizer, scheduler))
            if held_out is not None:
                history.setdefault("val_loss", []).append(driver.evaluate(held_out.plain()))
    finally:
        feed.close()
        module.train(was_training)
    return history


fit_artifacts.__module__ = "ortdata"


class _Driver:
    """Runs a module on batches."""

    def __init__(self, module: Any) -> None:
        self._module = module
        # The inputs that take a loader's column as a vector, as class labels do.
        self._vectors: set[str] = set()
        # For the input that takes labels, how many classes there are, once that has been tried.
        self._classes: dict[str, int | None] = {}

    def require_eval_model(self) -> None:
        try:
            has_one = bool(self._module.eval().output_names())
        except RUNTIME_ERRORS:
            has_one = False
        if not has_one:
            raise ValueError("validation needs an eval model. Give Module its `eval_model_uri`.")

    def train(self, epoch: Iterable[Batches], optimizer: Any, scheduler: Any) -> float:
        running = RunningLoss()
        self._module.train()
        for inputs, weight in self._batches(epoch):
            self._module.lazy_reset_grad()
            if not math.isfinite(loss := self._loss(inputs)):
                raise ValueError(_why_not_finite(loss, inputs, optimizer.get_learning_rate()))
            optimizer.step()
            if scheduler is not None:
                scheduler.step()
            running.add([[loss]], [[weight]])
        # Or the caller's next batch would add its gradient to the last one's.
        self._module.lazy_reset_grad()
        return running.mean()

    def evaluate(self, blocks: Iterable[Batches]) -> float:
        running = RunningLoss()
        self._module.eval()
        for inputs, weight in self._batches(blocks):
            running.add([[self._loss(inputs)]], [[weight]])
        return running.mean()

    def _batches(self, blocks: Iterable[Batches]) -> Iterator[tuple[dict[str, np.ndarray], float]]:
        names, unchecked = self._module.input_names(), list[Rows]()
        for block in blocks:
            places = _places(names, block.source)
            unchecked += block.unchecked
            kept, (weights, _) = weighed(block)
            arrays, starts, rows = kept.block
            for start, weight in zip(starts, weights, strict=True):
                inputs = {name: arrays[at][start : start + rows] for name, at in places.items()}
                while unchecked:
                    self._check_labels(unchecked.pop(), inputs)
                yield inputs, weight

    def _check_labels(self, rows: Rows, batch: dict[str, np.ndarray]) -> None:
        places = _places(list(batch), rows)
        target = len(rows.arrays) - 1 - rows.has_weight if rows.has_target else places.get("labels")
        for name in (name for name, at in places.items() if at == target):
            if batch[name].dtype.kind != "i":
                continue
            if name not in self._classes:
                self._classes[name] = count_classes(self._module, partial(self._probe, batch, name))
            check_labels(rows.arrays[places[name]], self._classes[name], self._module)

    def _probe(self, batch: dict[str, np.ndarray], name: str, label: int) -> float:
        """The loss for a label: on one row, in case the module sums, or else on a whole batch."""
        given = batch | {name: np.full_like(batch[name], label)}
        with suppress(ValueError):
            return self._loss({key: x[:1] for key, x in given.items()})
        return self._loss(given)

    def _loss(self, inputs: dict[str, np.ndarray]) -> float:
        shaped = (x.reshape(-1) if name in self._vectors else x for name, x in inputs.items())
        try:
            outputs = self._module(*map(ortvalue_view, shaped))
        except RUNTIME_ERRORS as error:
            # A module does not show its inputs' shapes, but checks them before it runs.
            for name, x in inputs.items():
                wants_vector = f"rank for input: {name} Got: 2 Expected: 1" in str(error)
                if wants_vector and x.shape[1:] == (1,):
                    self._vectors.add(name)
                    return self._loss(inputs)
            given = ", ".join(f"{name!r} as {x.dtype} {x.shape}" for name, x in inputs.items())
            raise ValueError(f"The module cannot run on {given}: {error}") from error
        return float((outputs[0] if isinstance(outputs, tuple) else outputs).numpy().mean())


def _places(names: list[str], rows: Rows) -> dict[str, int]:
    """For each of the module's inputs, in its order, the array of a batch that feeds it."""
    keys = list(rows.keys or ())
    order = [*keys, *(name for name in names if name not in keys)]
    if not len(order) == len(names) == len(rows.arrays):
        raise ValueError(
            f"A batch has {', '.join(map(str, rows.labels))}, but the module's inputs are "
            f"{', '.join(names)}. Give an array for each, as X (or a dict), y and sample_weight."
        )
    return {name: order.index(name) for name in names}


def _why_not_finite(loss: float, inputs: dict[str, np.ndarray], rate: float) -> str:
    for name, x in inputs.items():
        if not np.isfinite(x).all():
            return (
                f"The batch for {name!r} holds NaN or infinity. Drop those rows, or fill them in."
            )
    return f"Training diverged: the loss is {loss}, at a learning rate of {rate:g}. Lower it."


def _check_kind(name: str, value: object, kind: str, method: str) -> None:
    if not hasattr(value, method):
        raise TypeError(
            f"{name} is of type {type(value).__name__}, but must be an "
            f"onnxruntime.training.api.{kind}. To train an ONNX model, use Trainer(model)."
        )
