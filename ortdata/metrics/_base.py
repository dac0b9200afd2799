"""What every metric is, and the batch that it is shown."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

Arrays = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class ScoredBatch:
    """One output for one batch, with its target, as `Metric.collect` gets it.

    Attributes
    ----------
    prediction : array
        The model's output.
    logits : array
        The scores before any Softmax or Sigmoid, with the classes on the last axis.
    target : array
        y. A loader makes a column of a vector. It is empty where InfoNCE has none.
    sample_weight : array
        One for each row.
    is_binary : bool
        Whether each score is a yes-or-no answer of its own.
    ignored : int or None
        The label of the positions that the loss leaves out.
    X : tuple of arrays
        The model's inputs.
    is_contrastive : bool
        Whether the loss is InfoNCE, so that the prediction holds embeddings.
    """

    prediction: np.ndarray
    logits: np.ndarray
    target: np.ndarray
    sample_weight: np.ndarray
    is_binary: bool
    ignored: int | None
    X: Arrays = ()
    is_contrastive: bool = False

    @cached_property
    def labelled(self) -> Arrays:
        """The logits (positions, classes), label and weight of each position that counts."""
        logits, target = self.logits, self.target
        if self.is_binary and target.size == logits.size:
            logits, target = np.stack([np.zeros_like(logits), logits], -1), target > 0.5
        elif target.shape == self.prediction.shape and target.ndim > 1:
            axis = -1 if logits.shape == target.shape else 1
            target = target.argmax(axis)
        logits, labels = logits.reshape(-1, logits.shape[-1]), target.reshape(-1)
        counts = slice(None) if self.ignored is None else labels != self.ignored
        if len(labels) != len(logits) or not np.isin(labels[counts], range(logits.shape[1])).all():
            raise ValueError(
                f"A metric of classes needs a class in y for each position of the output, which "
                f"has shape {self.prediction.shape}, but y has shape {self.target.shape} and holds "
                f"{self.target.min()} to {self.target.max()}."
            )
        return logits[counts], labels[counts].astype(np.intp), self.weights(len(labels))[counts]

    def weights(self, positions: int) -> np.ndarray:
        """The sample weights, spread over so many positions."""
        return np.repeat(self.sample_weight, positions // len(self.sample_weight))


class Metric:
    """The base of all metrics. A subclass defines `collect` and `result`, in numpy.

    It keeps a few numbers of each position, so that a large output is never held whole. Callbacks
    that watch it read `higher_is_better`.

    Examples
    --------
    >>> class WorstError(metrics.Metric):
    ...     higher_is_better = False
    ...     def collect(self, batch):
    ...         return (abs(batch.prediction - batch.target).max(axis=1),)
    ...     def result(self, errors):
    ...         return errors.max()
    >>> trainer = Trainer(layers.sequential([layers.Linear(1)], 1))
    >>> trainer.set_parameters({"0.bias": [1.0]})
    >>> trainer.score((np.zeros((2, 1)), np.array([2.0, 5.0])), [WorstError()])
    {'worsterror': 4.0}
    """

    higher_is_better: ClassVar[bool] = True
    # If not, it also scores the embeddings that InfoNCE trains with no y.
    needs_target: ClassVar[bool] = True

    @property
    def name(self) -> str:
        """Its key in the result of `score`. In a history it follows ``val_``."""
        return type(self).__name__.lower()

    def collect(self, batch: ScoredBatch) -> Arrays:
        """A tuple of arrays, each to be joined along its first axis over batches and ranks."""
        raise NotImplementedError(f"{type(self).__name__} must define `collect`.")

    def result(self, *collected: Any) -> float:
        """The score, from the joined arrays."""
        raise NotImplementedError(f"{type(self).__name__} must define `result`.")


@dataclass(frozen=True)
class FunctionMetric(Metric):
    """A user's function of all predictions and targets."""

    function: Callable[[np.ndarray, np.ndarray], float]
    higher_is_better = False

    @property
    def name(self) -> str:
        function = getattr(self.function, "func", self.function)
        return getattr(function, "__name__", type(function).__name__).strip("<>")

    def collect(self, batch: ScoredBatch) -> Arrays:
        # A loader makes a column of a vector.
        prediction, target = batch.prediction, batch.target
        is_vector = target.shape[1:] == (1,) and prediction.shape != target.shape
        return prediction, np.array(target[:, 0] if is_vector else target)

    def result(self, prediction: np.ndarray, target: np.ndarray) -> float:
        # scikit-learn's metrics take the two the other way round.
        if next(iter(inspect.signature(self.function).parameters), "") == "y_true":
            return float(self.function(target, prediction))
        return float(self.function(prediction, target))
