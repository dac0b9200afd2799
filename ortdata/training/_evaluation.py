"""Runs that leave the state as it is: scores, predictions and gradients."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np

from ortdata._step import (
    BINARY_LOGITS,
    LOGITS,
    PREDICTION,
    RNG_COUNTER,
    GraphKind,
    RunningLoss,
    compares_rows,
)
from ortdata.data import Dataset
from ortdata.loader import OrtDataLoader, Rows
from ortdata.losses import InfoNCE
from ortdata.metrics import MetricsSource, ScoredBatch, named_metrics
from ortdata.training._feed import Batches, Feed, in_parts, scoring_feed, whole
from ortdata.training._model import TrainableModel
from ortdata.training._ranks import Ranks, SharedError
from ortdata.training._shares import NO_WEIGHT, weighed

# For each metric, what it has kept of each batch.
Collected = dict[str, list[tuple[np.ndarray, ...]]]


def evaluation_feed(model: TrainableModel, data: Any) -> Feed:
    return scoring_feed(data, model.convert, in_pairs=compares_rows(model.objective))


def predict(model: TrainableModel, X: Any) -> np.ndarray:
    """The output for all rows. Where batches differ in length, an object array of the rows'."""
    if isinstance(X, (OrtDataLoader, Dataset)):
        blocks: Iterable[Batches] = scoring_feed(X, model.convert).plain()
    else:
        blocks = in_parts(model.convert(X), model.weight_count)
    parts = [
        output
        for each in blocks
        if each.block.rows
        for (output,) in model.prepare(GraphKind.PREDICTION, each).each(each.block, each.resident)
    ]
    if len(parts) == 1:
        return parts[0]
    if len({part.shape[1:] for part in parts}) > 1:
        return np.fromiter(chain.from_iterable(parts), object)
    return np.concatenate(parts)


def gradients(model: TrainableModel, rows: Rows) -> tuple[float, dict[str, np.ndarray]]:
    groups = model.recipe.layout.trained
    loss, grads = 0.0, [np.zeros(group.shape, group.dtype) for group in groups]
    if len(rows):
        program = model.prepare(GraphKind.GRADIENT, batches := whole(rows))
        program.share({RNG_COUNTER: np.array(model.state.steps, np.float64)})
        for value, *found in program.each(weighed(batches, model.objective.parts)[0].block):
            loss, grads = value.item(), found
    pairs = zip(groups, grads, strict=True)
    named = {name: x for group, grad in pairs for name, x in group.views(grad).items()}
    return loss, {name: named[name] for name in model.objective.trainable}


class Evaluator:
    """Gives the mean loss, without penalties, and the metrics by their names, in one pass."""

    def __init__(self, model: TrainableModel, metrics: MetricsSource = ()) -> None:
        self._model, self._objective = model, model.objective
        measured, output = list(self._objective.measured), self._objective.output
        default = output if output in measured else measured[0]
        # Each with the output that it reads.
        self.metrics = named_metrics(metrics, measured, default)
        self._kind = GraphKind.METRICS if self.metrics else GraphKind.LOSS

    def check_ahead(self, feed: Feed) -> None:
        """Find a fault in validation data now, and not after an epoch has changed the weights."""
        blocks = feed.plain() if feed.can_repeat else ()
        filled = (batches for batches in blocks if batches.block.rows)
        for batches in islice(filled, 1):
            first = batches.block.starts[: 1 if self.metrics else 0]
            self._add(batches.only(first), RunningLoss(), defaultdict(list))

    def score(self, feed: Feed | None, ranks: Ranks) -> dict[str, float]:
        """Over what all the ranks hold. The loss comes first, as ``"loss"``."""
        own: tuple[RunningLoss, Collected] = RunningLoss(), defaultdict(list)
        is_empty = feed is not None
        for batches in feed.plain() if feed else ():
            is_empty = False
            if batches.block.rows:
                self._add(batches, *own)
        if is_empty:
            raise ValueError("The data to evaluate gave no batches.")
        losses, collected = zip(*ranks.gather(own), strict=True)
        if not (loss := RunningLoss.merged(losses)).weight:
            raise SharedError(NO_WEIGHT)
        scores = {"loss": loss.mean()}
        for name, (metric, _) in self.metrics.items():
            parts = [part for each in collected for part in each[name]]
            scores[name] = float(metric.result(*_joined(name, parts))) if parts else np.nan
        return scores

    def _add(self, batches: Batches, loss: RunningLoss, collected: Collected) -> None:
        program = self._model.prepare(self._kind, batches)
        batches, shares = weighed(batches, self._objective.parts)
        losses, found = [], program.each(batches.block, batches.resident)
        for start, outputs in zip(batches.block.starts, found, strict=True):
            losses.append([each.item() for each in outputs[: len(shares) // 2]])
            if self.metrics:
                named = dict(zip(program.outputs, outputs, strict=True))
                shown = self._shown(batches, start, named)
                for name, (metric, output) in self.metrics.items():
                    collected[name].append(metric.collect(shown[output]))
        if losses:
            loss.add([*zip(*losses, strict=True)], shares)

    def _shown(
        self, batches: Batches, start: int, outputs: Mapping[str, np.ndarray]
    ) -> dict[str, ScoredBatch]:
        arrays, _, rows = batches.block
        (X, y, weight), own = batches.source.split(arrays), slice(start, start + rows)
        weight = np.ones(rows) if weight is None else weight[own].astype(np.float64)
        inputs = tuple(x[own] for x in (X.values() if isinstance(X, dict) else [X]))
        shown = {}
        for metric, name in self.metrics.values():
            term, prediction = self._objective.measured[name], outputs[f"{PREDICTION}:{name}"]
            target, is_contrastive = term.target_in(y, own), isinstance(term.loss, InfoNCE)
            if target is None and (metric.needs_target or not is_contrastive):
                raise ValueError(f"Metrics need a target for {name!r}, but the data has none.")
            binary = outputs.get(f"{BINARY_LOGITS}:{name}")
            shown[name] = ScoredBatch(
                prediction,
                outputs.get(f"{LOGITS}:{name}", prediction) if binary is None else binary,
                np.empty((rows, 0)) if target is None else target,
                weight,
                binary is not None,
                term.loss._ignored,
                inputs,
                is_contrastive,
            )
        return shown


def _joined(name: str, parts: list[tuple[np.ndarray, ...]]) -> Iterator[np.ndarray]:
    if not all(isinstance(part, tuple) for part in parts):
        raise TypeError(f"The metric {name!r} must give a tuple of arrays from `collect`.")
    for arrays in zip(*parts, strict=True):
        if len(shapes := {array.shape[1:] for array in arrays}) > 1:
            raise ValueError(
                f"The metric {name!r} takes all rows in one array, but they have the shapes "
                f"{sorted(shapes)[:4]}. Pad every batch to one length."
            )
        yield np.concatenate(arrays)
