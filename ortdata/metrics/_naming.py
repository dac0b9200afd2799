"""From what users give as `metrics` to a metric and an output for each name."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ortdata.metrics import _metrics
from ortdata.metrics._base import FunctionMetric, Metric
from ortdata.metrics._metrics import F1, TopK
from ortdata.metrics._ranking import MRR, Recall

MetricSource = str | Metric | Callable[[Any, Any], float]
Listed = MetricSource | Iterable[MetricSource]
MetricsSource = Listed | Mapping[str, Listed]

_DEFAULTS = [kind() for kind in Metric.__subclasses__() if kind.__module__ == _metrics.__name__]
_DEFAULTS += [F1("macro"), F1("weighted"), MRR(), Recall()]
_BY_NAME = {metric.name: metric for metric in _DEFAULTS}


def named_metrics(
    metrics: MetricsSource, outputs: Sequence[str], default: str
) -> dict[str, tuple[Metric, str]]:
    """A dict's key is the output that its metrics score, or else the name of its one metric."""
    found = []
    groups: Any = metrics.items() if isinstance(metrics, Mapping) else [(None, metrics)]
    for key, listed in groups:
        is_one = isinstance(listed, str) or not isinstance(listed, Iterable)
        for metric in map(_metric, [listed] if is_one else listed):
            if key is None:
                found.append((metric.name, metric, default))
            elif key in outputs:
                found.append((f"{key}_{metric.name}", metric, key))
            elif is_one:
                found.append((str(key), metric, default))
            else:
                raise ValueError(f"metrics has {key!r}, but the loss reads only {list(outputs)}.")
    names = ["loss", *(name for name, _, _ in found)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(
            f"Two quantities would be called {repeated[0]!r}. Name each, as in "
            "metrics={'name': metric}."
        )
    return {name: (metric, output) for name, metric, output in found}


def _metric(source: Any) -> Metric:
    if isinstance(source, Metric):
        return source
    if isinstance(source, str) and source in _BY_NAME:
        return _BY_NAME[source]
    if isinstance(source, str) and (top := re.fullmatch(r"(top_|recall@)(\d+)", source)):
        return (TopK if top[1] == "top_" else Recall)(int(top[2]))
    if callable(source) and not isinstance(source, type):
        return FunctionMetric(source)
    raise ValueError(
        f"A metric is {source!r:.80}, but must be one of {sorted(_BY_NAME)}, an object from "
        "ortdata.metrics, or a function of the predictions and y."
    )
