"""The metrics, which equal scikit-learn's."""

import math
from dataclasses import dataclass

import numpy as np

from ortdata._options import check_number
from ortdata.metrics._base import Arrays, Metric, ScoredBatch


@dataclass(frozen=True)
class Accuracy(Metric):
    """The share of positions whose highest score is the label's. By name: ``"accuracy"``."""

    def collect(self, batch: ScoredBatch) -> Arrays:
        logits, labels, weights = batch.labelled
        return logits.argmax(axis=1) == labels, weights

    def result(self, hits: np.ndarray, weights: np.ndarray) -> float:
        return weighted_mean(hits, weights)


@dataclass(frozen=True)
class TopK(Metric):
    """The share of positions whose label is among the `k` highest. By name: ``"top_5"``.

    Parameters
    ----------
    k : int
        Any number serves in the name too, as in ``"top_3"``.
    """

    k: int = 5

    def __post_init__(self) -> None:
        check_number("k", self.k, 1, whole=True)

    @property
    def name(self) -> str:
        return f"top_{self.k}"

    def collect(self, batch: ScoredBatch) -> Arrays:
        logits, labels, weights = batch.labelled
        return label_ranks(logits, labels) <= self.k, weights

    def result(self, hits: np.ndarray, weights: np.ndarray) -> float:
        return weighted_mean(hits, weights)


@dataclass(frozen=True)
class F1(Metric):
    """The harmonic mean of precision and recall. By name: ``"f1"``.

    Parameters
    ----------
    average : {"macro", "weighted"}, optional
        By default it is that of class 1 among two classes, and the macro average among more.
        For several yes-or-no labels in a row, the default pools them, and these average over them.
    """

    average: str | None = None

    def __post_init__(self) -> None:
        if self.average not in (None, "macro", "weighted"):
            raise ValueError(f"average is {self.average!r}, but must be 'macro' or 'weighted'.")

    @property
    def name(self) -> str:
        return f"f1_{self.average}" if self.average else "f1"

    def collect(self, batch: ScoredBatch) -> Arrays:
        logits, labels, weights = batch.labelled
        predicted, (rows, *rest), count = logits.argmax(axis=1), batch.prediction.shape, 2
        is_multilabel = batch.is_binary and len(rest) == 1 and len(labels) > rows
        if is_multilabel and self.average:
            # Each label gets a class for no, and one for yes.
            first = np.tile(2 * np.arange(rest[0]), rows)
            predicted, labels, count = first + predicted, first + labels, 2 * rest[0]
        return predicted, labels, weights, np.array([[max(count, logits.shape[1]), is_multilabel]])

    def result(
        self, predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray, layouts: np.ndarray
    ) -> float:
        count, is_multilabel = layouts.max(axis=0)
        hits = np.bincount(labels, weights * (predicted == labels), count)
        support = np.bincount(labels, weights, count)
        either = support + np.bincount(predicted, weights, count)
        scores = 2 * hits / np.where(either, either, 1)
        if self.average is None and count == 2:
            return float(scores[1])
        shares = np.where(is_multilabel, 1, either > 0) if self.average != "weighted" else support
        counted = slice(1, None, 2) if is_multilabel else slice(None)
        return weighted_mean(scores[counted], shares[counted])


@dataclass(frozen=True)
class AUC(Metric):
    """The area under the ROC curve. By name: ``"auc"``.

    Among more than two classes, it is the mean over those in y of each against the rest.
    Several yes-or-no labels in a row are pooled, as in scikit-learn's micro average.
    """

    def collect(self, batch: ScoredBatch) -> Arrays:
        logits, labels, weights = batch.labelled
        wide = logits.astype(np.float64)
        # The margin ranks as the probability does, and does not saturate.
        return np.diff(wide) if wide.shape[1] == 2 else _log_softmax(wide), labels, weights

    def result(self, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
        if scores.shape[1] == 1:
            return _area(scores[:, 0], labels == 1, weights)
        present = np.unique(labels[weights > 0])
        areas = np.array([_area(scores[:, each], labels == each, weights) for each in present])
        return weighted_mean(areas, np.ones(len(areas)))


@dataclass(frozen=True)
class R2(Metric):
    """The share of y's variance that is explained, averaged over outputs. By name: ``"r2"``."""

    def collect(self, batch: ScoredBatch) -> Arrays:
        prediction, target = batch.prediction, batch.target
        if prediction.size != target.size:
            raise ValueError(
                f"r2 needs a y of the output's shape, {prediction.shape}, not {target.shape}."
            )
        columns = prediction.shape[-1] if prediction.ndim > 1 else 1
        found, wanted = (x.reshape(-1, columns).astype(np.float64) for x in (prediction, target))
        return found - wanted, wanted, batch.weights(len(wanted))

    def result(self, errors: np.ndarray, target: np.ndarray, weights: np.ndarray) -> float:
        unexplained = weights @ errors**2
        total = weights @ (target - np.average(target, 0, weights)) ** 2
        scores = np.where(total, 1 - unexplained / np.where(total, total, 1), unexplained == 0)
        return float(scores.mean())


@dataclass(frozen=True)
class Perplexity(Metric):
    """The exponential of the mean cross-entropy over positions. By name: ``"perplexity"``."""

    higher_is_better = False

    def collect(self, batch: ScoredBatch) -> Arrays:
        logits, labels, weights = batch.labelled
        return np.take_along_axis(_log_softmax(logits), labels[:, None], 1)[:, 0], weights

    def result(self, log_likelihoods: np.ndarray, weights: np.ndarray) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(-weighted_mean(log_likelihoods, weights)))


def label_ranks(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """From 1, for the highest score. Of equal scores the first wins, as in `Accuracy`."""
    own = np.take_along_axis(logits, labels[:, None], 1)
    is_earlier = np.arange(logits.shape[1]) < labels[:, None]
    return 1 + (~(logits <= own) | ((logits == own) & is_earlier)).sum(axis=1)


def weighted_mean(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.average(values, weights=weights)) if weights.any() else math.nan


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def _area(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> float:
    """The chance that a positive outranks a negative, where a tie counts half."""
    ranks = np.unique(scores, return_inverse=True)[1]
    positive, negative = (
        np.bincount(ranks, weights * side) for side in (is_positive, ~is_positive)
    )
    pairs = positive.sum() * negative.sum()
    return float(positive @ (negative.cumsum() - negative / 2) / pairs) if pairs else math.nan
