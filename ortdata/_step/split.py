"""The step as two graphs, between which sums from many batches or ranks can be added up."""

from collections.abc import Mapping

import numpy as np

from ortdata._builder import Graph, Tensor
from ortdata._step.forward import BatchLoss, batch_inputs
from ortdata._step.graphs import (
    LOSS,
    Backward,
    Built,
    Recipe,
    backward,
    descend,
    scalar_inputs,
    state_inputs,
)
from ortdata._step.layout import Layout, next_name
from ortdata._step.scalars import DRAW
from ortdata._step.signature import Signature

LOSS_SUM = "ortdata:sum:loss"
WEIGHT_SUM = "ortdata:sum:weight"


def sum_shapes(layout: Layout) -> dict[str, tuple[int, ...]]:
    """What the first graph gives and the second takes, all in `layout.dtype`."""
    groups = (*layout.trained, *layout.statistics)
    return {_sum_name(group.name): group.shape for group in groups} | {LOSS_SUM: (), WEIGHT_SUM: ()}


def sums_graph(recipe: Recipe, signature: Signature) -> Built:
    """A batch's gradients, next statistics and loss, each times its weight, and that weight."""
    graph = Graph()
    return batch_sums(recipe, batch_inputs(graph, signature), graph.input(DRAW, np.float64, []))


def batch_sums(recipe: Recipe, batch: Mapping[str, Tensor], draw: Tensor) -> Built:
    layout = recipe.layout
    found = backward(recipe, batch, state_inputs(draw.graph, layout), draw, summed=True)
    weight = found.loss.weight
    statistics = [x * weight.cast(x.dtype) for x in found.statistics.values()]
    sums = [*found.grads, *statistics, found.loss.mean * weight, weight]
    outputs = {name: x.cast(layout.dtype) for name, x in zip(sum_shapes(layout), sums, strict=True)}
    return Built(outputs, found.loss.domains)


def update_graph(recipe: Recipe, signature: Signature) -> Built:
    """Divides the sums by their weight, adds the penalties, and updates the state."""
    graph, layout = Graph(), recipe.layout
    state = state_inputs(graph, layout)
    sums = {
        name: graph.input(name, layout.dtype, dims) for name, dims in sum_shapes(layout).items()
    }
    share = 1 / sums[WEIGHT_SUM]
    groups = (*layout.trained, *layout.statistics)
    means = {g.name: (sums[_sum_name(g.name)] * share).cast(g.dtype) for g in groups}
    found = Backward(
        BatchLoss(sums[LOSS_SUM] * share, sums[WEIGHT_SUM], {}),
        [means[group.name] for group in layout.trained],
        {group.name: means[group.name] for group in layout.statistics},
    )
    scalars = scalar_inputs(graph, recipe, graph.input(DRAW, np.float64, []))
    loss, following = descend(recipe, state, found, scalars)
    return Built({LOSS: loss} | {next_name(name): x for name, x in following.items()})


def _sum_name(group: str) -> str:
    return f"{group}:sum"
