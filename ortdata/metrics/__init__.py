"""Metrics, for `Trainer.score` and for `fit`'s validation data.

Each is also known by its `name`. They weigh rows by the sample weights, and leave out the
positions that the loss ignores. A metric of your own is a function ``(prediction, y) -> float``
of numpy arrays that hold all the rows, or a subclass of `Metric`.
"""

from ortdata.metrics._base import Metric, ScoredBatch
from ortdata.metrics._metrics import AUC, F1, R2, Accuracy, Perplexity, TopK
from ortdata.metrics._naming import MetricsSource, named_metrics
from ortdata.metrics._ranking import MRR, Recall

__all__ = [
    "AUC",
    "F1",
    "MRR",
    "R2",
    "Accuracy",
    "Metric",
    "Perplexity",
    "Recall",
    "ScoredBatch",
    "TopK",
]

for _name in __all__:
    globals()[_name].__module__ = __name__
