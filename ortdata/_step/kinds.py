"""The kinds of graph that a trainer runs."""

from collections.abc import Callable
from enum import StrEnum

from ortdata._step.graphs import Built, Recipe, gradient_graph, prediction_graph, step_graph
from ortdata._step.scoring import loss_graph, metrics_graph
from ortdata._step.signature import Signature
from ortdata._step.split import sums_graph, update_graph

Builder = Callable[[Recipe, Signature], Built]


class GraphKind(StrEnum):
    """What a graph is for. Checkpoints store these values."""

    STEP = "step"
    # The two halves of a step whose gradients are summed over several batches or ranks.
    SUMS = "sums"
    UPDATE = "update"
    GRADIENT = "gradient"
    LOSS = "loss"
    METRICS = "metrics"
    PREDICTION = "prediction"


BUILDERS: dict[GraphKind, Builder] = {
    GraphKind.STEP: step_graph,
    GraphKind.SUMS: sums_graph,
    GraphKind.UPDATE: update_graph,
    GraphKind.GRADIENT: gradient_graph,
    GraphKind.LOSS: loss_graph,
    GraphKind.METRICS: metrics_graph,
    GraphKind.PREDICTION: prediction_graph,
}
