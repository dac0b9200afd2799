"""Scores data in one pass: the loss, and any metrics."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from ortdata._execution.feed import Batches, Feed
from ortdata._execution.programs import Programs
from ortdata._execution.ranks import Ranks, SharedError
from ortdata._execution.tally import NO_WEIGHT, Tally, batch_weights
from ortdata._step import BINARY_LOGITS, LOGITS, PREDICTION, loss_graph, metrics_graph
from ortdata.metrics import Metric, MetricsSource, ScoredBatch, named_metrics


@dataclass
class _Findings:
    """What one rank has seen: a tally for each term, and each metric's arrays for each batch."""

    tallies: list[Tally]
    collected: dict[str, list[tuple[np.ndarray, ...]]] = field(
        default_factory=lambda: defaultdict(list)
    )


class Scorer:
    """Gives the mean loss, without penalties, and the metrics by their names."""

    def __init__(self, programs: Programs, metrics: MetricsSource = ()) -> None:
        self._programs, self._objective = programs, programs.recipe.objective
        measured, output = list(self._objective.measured), self._objective.output
        default = output if output in measured else measured[0]
        self._metrics = named_metrics(metrics, measured, default)
        self._builder = metrics_graph if self._metrics else loss_graph

    @property
    def metrics(self) -> dict[str, Metric]:
        return {name: metric for name, (metric, _) in self._metrics.items()}

    def check_ahead(self, feed: Feed) -> None:
        """Find a fault in validation data now, and not after an epoch has changed the weights."""
        filled = (batches for batches in feed.plain() if batches.block.rows)
        for batches in islice(filled, 1 if feed.can_repeat else 0):
            self._programs.prepare(self._builder, batches)
            if self._metrics:
                first = batches.block._replace(starts=batches.block.starts[:1])
                self._add(Batches(first, batches.source), self._nothing())

    def score(self, feed: Feed | None, ranks: Ranks) -> dict[str, float]:
        """Over what all the ranks hold. The loss comes first, as ``"loss"``."""
        found = ranks.gather(self._nothing() if feed is None else self._read(feed))
        if not any(tally.weight for each in found for tally in each.tallies):
            raise SharedError(NO_WEIGHT)
        scores = {"loss": 0.0}
        for term, *own in zip(self._objective.terms, *(x.tallies for x in found), strict=True):
            tally = Tally(sum(t.total for t in own), sum(t.weight for t in own))
            scores["loss"] += term.weight * tally.mean
        for name, metric in self.metrics.items():
            parts = [part for each in found for part in each.collected[name]]
            scores[name] = float(metric.result(*_joined(name, parts))) if parts else np.nan
        return scores

    def _nothing(self) -> _Findings:
        return _Findings([Tally() for _ in self._objective.terms])

    def _read(self, feed: Feed) -> _Findings:
        findings, is_empty = self._nothing(), True
        for batches in feed.plain():
            is_empty = False
            if batches.block.rows:
                self._add(batches, findings)
        if is_empty:
            raise ValueError("The data to evaluate gave no batches.")
        return findings

    def _add(self, batches: Batches, findings: _Findings) -> None:
        program, terms = self._programs.prepare(self._builder, batches), self._objective.terms
        batches = self._programs.weighed(batches)[0]
        means = []
        for start, outputs in zip(batches.block.starts, program.each(batches), strict=True):
            means.append([mean.item() for mean in outputs[: len(terms)]])
            if self._metrics:
                shown = self._shown(
                    batches, start, dict(zip(program.outputs, outputs, strict=True))
                )
                for name, (metric, output) in self._metrics.items():
                    findings.collected[name].append(metric.collect(shown[output]))
        for index, (term, tally) in enumerate(zip(terms, findings.tallies, strict=True)):
            tally.add(
                [row[index] for row in means], batch_weights(batches, term), batches.block.rows
            )

    def _shown(
        self, batches: Batches, start: int, outputs: Mapping[str, np.ndarray]
    ) -> dict[str, ScoredBatch]:
        arrays, _, rows = batches.block
        _, y, weight = batches.source.split([array[start : start + rows] for array in arrays])
        weight = np.ones(rows) if weight is None else weight.astype(np.float64)
        shown = {}
        for name in {output for _, output in self._metrics.values()}:
            term, prediction = self._objective.measured[name], outputs[f"{PREDICTION}:{name}"]
            if (target := y.get(term.output) if isinstance(y, dict) else y) is None:
                raise ValueError(f"Metrics need a target for {name!r}, but the data has none.")
            binary = outputs.get(f"{BINARY_LOGITS}:{name}")
            logits = outputs.get(f"{LOGITS}:{name}", prediction) if binary is None else binary
            shown[name] = ScoredBatch(
                prediction, logits, target, weight, binary is not None, term.loss._ignored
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
