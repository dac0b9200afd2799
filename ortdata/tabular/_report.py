"""Scores of predictions, each beside that of the best constant, and what they owe each column."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortdata._extras import require
from ortdata._step import some_of
from ortdata.data import Column
from ortdata.tabular._card import Target
from ortdata.tabular._predictor import Predictor
from ortdata.tabular._targets import true_values
from ortdata.tabular._wording import counted

# AUC needs all probabilities in memory, so past this many classes there is none.
_MAX_AUC_CLASSES = 100
_CLASSES_SHOWN, _POINTS_KEPT, _REPEATS = 20, 2_000, 3
_LEAST_PROBABILITY = float(np.finfo(np.float32).eps)
_TITLES = {
    "accuracy": "accuracy",
    "auc": "AUC",
    "log_loss": "log loss",
    "r2": "R2",
    "rmse": "root mean squared error",
    "mae": "mean absolute error (MAE)",
}


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """How well one column is predicted. Print it, or `plot` it.

    Attributes
    ----------
    target : str
    scores : dict
        ``accuracy``, ``auc`` and ``log_loss`` for classes, or ``r2``, ``rmse`` and ``mae``. AUC is
        the mean of each class's against the rest. A score that the rows leave undefined is NaN.
    baseline : dict
        The same, for the constant prediction that is best on these very rows.
    recall, support : dict
        By class, the share of its rows that are found, and their number.
    """

    __module__ = "ortdata.tabular"

    target: str
    scores: dict[str, float]
    baseline: dict[str, float]
    recall: dict[Any, float] = field(default_factory=dict)
    support: dict[Any, int] = field(default_factory=dict)
    # What `plot` draws: the commonest classes' confusion matrix, or some (predicted, true) pairs.
    _drawn: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> Iterator[str]:
        """A line for each score."""
        for name, value in self.scores.items():
            own, constant = (_figure(name, x) for x in (value, self.baseline[name]))
            yield f"{_TITLES[name]}: {own} (baseline {constant})"
        commonest = max(self.support, key=self.support.__getitem__, default=None)
        # With many classes, the worst matter most.
        worst = set(sorted(self.recall, key=self.recall.__getitem__)[:_CLASSES_SHOWN])
        for label, recall in self.recall.items():
            if label in worst:
                rows, base = counted(self.support[label], "row"), float(label == commonest)
                yield f"recall of {label!r:.60}: {recall:.4f} (baseline {base:.4f}) in {rows}"
        if hidden := len(self.recall) - len(worst):
            yield f"recall is no lower for the other {counted(hidden, 'class')}"

    def plot(self, ax: Any = None) -> Any:
        """Draw the confusion matrix or the residuals, and return the matplotlib Axes."""
        if ax is None:
            _, ax = require("matplotlib.pyplot", "plot").subplots(layout="constrained")
        ax.set_title(self.target, parse_math=False)
        if not self.support:
            predicted, true = self._drawn.T
            ax.scatter(predicted, true - predicted, s=6, alpha=0.5)
            ax.axhline(0, color="black", linewidth=0.8)
            ax.set(xlabel="predicted", ylabel="true less predicted")
            return ax
        labels = [str(label)[:20] for label in _commonest(self.support)]
        shares = self._drawn / np.maximum(self._drawn.sum(axis=1, keepdims=True), 1)
        ax.imshow(shares, cmap="Blues", vmin=0, vmax=1.5)
        for (row, column), count in np.ndenumerate(self._drawn):
            ax.text(column, row, f"{count:,}", ha="center", va="center", fontsize="small")
        ax.set_xticks(range(len(labels)), labels, rotation=45, ha="right", parse_math=False)
        ax.set_yticks(range(len(labels)), labels, parse_math=False)
        ax.set(xlabel="predicted", ylabel="true")
        return ax


class _ReportBuilder:
    """Gathers one target's true values and predictions, a block at a time."""

    def __init__(self, target: Target) -> None:
        self._target, self._parts = target, list[list[np.ndarray]]()
        # A label that spells none of the model's classes gets the next index, and counts as missed.
        self._indices = {label: index for index, label in enumerate(target.classes or ())}

    def add(self, block: Mapping[str, Any], predicted: np.ndarray) -> None:
        """`predicted` has a row of probabilities or of values for each of the block's."""
        if self._target.classes is None:
            true = true_values(block, self._target)
            if predicted.size != true.size:
                raise ValueError(
                    f"The model gives {predicted[0].size} values a row, but {self._target.name} "
                    f"has {true[0].size}."
                )
            self._widths = [np.size(block[name][0]) for name in self._target.columns]
            self._parts.append([true, predicted.reshape(true.shape)])
            return
        labels, width = block[self._target.columns[0]].tolist(), predicted.shape[1]
        indices = self._target.indices(labels)
        for label in [label for label in dict.fromkeys(labels) if label not in indices]:
            indices[label] = self._indices.setdefault(label, len(self._indices))
        true = np.array([indices[label] for label in labels], np.int32)
        own = predicted[np.arange(len(true)), true % width] * (true < width)
        kept = predicted if width <= _MAX_AUC_CLASSES else predicted[:, :0].copy()
        self._parts.append([true, predicted.argmax(axis=1).astype(np.int32), own, kept])

    def reports(self) -> list[Report]:
        target, gathered = self._target, map(np.concatenate, zip(*self._parts, strict=True))
        if target.classes:
            if all(true.min() >= target.width for true, *_ in self._parts):
                raise ValueError(
                    f"{target.name} has {some_of(list(self._indices)[target.width :])}, but the "
                    f"model's classes are {some_of(target.classes)}."
                )
            return [_of_classes(target.columns[0], list(self._indices), *gathered)]
        by_column = (np.split(x, np.cumsum(self._widths)[:-1], axis=1) for x in gathered)
        return [_of_numbers(*each) for each in zip(target.columns, *by_column, strict=True)]


def reports_of(
    targets: Sequence[Target], scored: Iterable[tuple[Mapping[str, Column], Iterable[np.ndarray]]]
) -> list[Report]:
    """A report for each target column. `scored` has blocks, with what is predicted by target."""
    builders = list(map(_ReportBuilder, targets))
    for block, predicted in scored:
        for builder, own in zip(builders, predicted, strict=True):
            builder.add(block, own)
    return [report for builder in builders for report in builder.reports()]


def evaluate(predictor: Predictor, blocks: Iterable[Mapping[str, Column]]) -> list[Report]:
    """The reports of the whole model, on raw columns."""
    targets = predictor.card.targets
    names = [str(each.probabilities if each.classes else each.prediction) for each in targets]
    return reports_of(targets, ((x, map(predictor.run(x).__getitem__, names)) for x in blocks))


def permutation_importance(
    predictor: Predictor, rows: Mapping[str, np.ndarray], seed: int
) -> dict[str, float]:
    """By column, highest first, how much log loss rises or R2 falls when the column is shuffled."""

    def loss(changed: Mapping[str, np.ndarray]) -> float:
        scores = [report.scores for report in evaluate(predictor, [{**rows, **changed}])]
        return float(np.mean([s["log_loss"] if "log_loss" in s else -s["r2"] for s in scores]))

    rng, count, usual = np.random.RandomState(seed), len(next(iter(rows.values()))), loss({})
    orders = [rng.permutation(count) for _ in range(_REPEATS)]
    rises = {
        name: float(np.mean([loss({name: rows[name][order]}) for order in orders])) - usual
        for name in predictor.card.types
    }
    return dict(sorted(rises.items(), key=lambda item: -item[1]))


def _of_numbers(name: str, true: np.ndarray, predicted: np.ndarray) -> Report:
    squared, variance = np.square(true - predicted).mean(), true.var(axis=0).mean()
    varies = bool(np.ptp(true, axis=0).any())
    scores = [1 - squared / variance if varies else math.nan, math.sqrt(squared)]
    scores.append(np.abs(true - predicted).mean())
    baseline = [0 if varies else math.nan, math.sqrt(variance)]
    baseline.append(np.abs(true - np.median(true, axis=0)).mean())
    step = math.ceil(len(true) / max(_POINTS_KEPT // true.shape[1], 1))
    points = np.column_stack([predicted[::step].ravel(), true[::step].ravel()])
    keys = ("r2", "rmse", "mae")
    return Report(name, _named(keys, scores), _named(keys, baseline), _drawn=points)


def _of_classes(name: str, classes: list[Any], *gathered: np.ndarray) -> Report:
    true, chosen, own_probability, probabilities = gathered
    counts = np.bincount(true, minlength=len(classes))
    hits = np.bincount(true[true == chosen], minlength=len(classes))
    present = np.flatnonzero(counts).tolist()
    shares = counts[present] / len(true)
    has_auc = len(present) > 1 and probabilities.size
    aucs = (_auc(true == n, probabilities[:, n]) for n in present if n < probabilities.shape[1])
    auc = np.mean(list(aucs)) if has_auc else math.nan
    log_loss = abs(np.log(np.maximum(own_probability, _LEAST_PROBABILITY), dtype=np.float64).mean())
    scores = [hits.sum() / len(true), auc, log_loss]
    baseline = [shares.max(), 0.5 if has_auc else math.nan, (shares * np.log(1 / shares)).sum()]
    drawn = _commonest({n: counts[n] for n in present})
    confusion = [np.bincount(chosen[true == n], minlength=len(classes))[drawn] for n in drawn]
    keys = ("accuracy", "auc", "log_loss")
    return Report(
        name,
        _named(keys, scores),
        _named(keys, baseline),
        {classes[n]: float(hits[n] / counts[n]) for n in present},
        {classes[n]: int(counts[n]) for n in present},
        np.array(confusion),
    )


def _auc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a positive row outscores a negative one, with half for a tie."""
    positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
    below, up_to = negatives.searchsorted(positives), negatives.searchsorted(positives, "right")
    return (below + up_to).mean() / (2 * len(negatives))


def _commonest(support: Mapping[Any, Any]) -> list[Any]:
    kept = set(sorted(support, key=lambda label: -support[label])[:_CLASSES_SHOWN])
    return [label for label in support if label in kept]


def _named(keys: Sequence[str], values: Sequence[Any]) -> dict[str, float]:
    return dict(zip(keys, map(float, values), strict=True))


def _figure(name: str, value: float) -> str:
    if math.isnan(value):
        return "undefined"
    return f"{value:.6g}" if name in ("rmse", "mae") else f"{value:.4f}"
