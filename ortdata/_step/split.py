"""The step as two graphs, between which sums from many batches or ranks can be added up."""

from collections.abc import Mapping
from functools import reduce

import numpy as np

from ortdata._ir import Graph, Tensor
from ortdata._step.forward import BatchLoss, batch_inputs
from ortdata._step.graphs import (
    LOSS,
    Backward,
    Built,
    Recipe,
    descend,
    packed_gradients,
    scalar_inputs,
    state_inputs,
    step_outputs,
    training_pass,
    unpacked_weights,
)
from ortdata._step.scalars import RNG_COUNTER
from ortdata._step.signature import Signature

_WEIGHT_SUM = "ortdata:sum:weight"
_COUNT = "ortdata:count"


def sum_shapes(recipe: Recipe) -> dict[str, tuple[int, ...]]:
    """What the first graph gives and the second takes, all in the layout's type.

    Each part of the loss is a mean over a count of its own, so it has sums of its own.
    """
    each = {group.name: group.shape for group in recipe.layout.trained} | {LOSS: (), _COUNT: ()}
    parts = range(len(recipe.objective.parts))
    shapes = {_sum_name(name, part): shape for part in parts for name, shape in each.items()}
    shapes |= {_sum_name(group.name): group.shape for group in recipe.layout.statistics}
    return shapes | {_WEIGHT_SUM: ()}


def sums_graph(recipe: Recipe, signature: Signature) -> Built:
    """A batch's gradients, next statistics and loss, each times its weight, and that weight."""
    graph = recipe.new_graph()
    return batch_sums(
        recipe, batch_inputs(graph, signature), graph.input(RNG_COUNTER, np.float64, [])
    )


def batch_sums(recipe: Recipe, batch: Mapping[str, Tensor], counter: Tensor) -> Built:
    layout, sums = recipe.layout, []
    state = state_inputs(counter.graph, layout)
    weights = unpacked_weights(layout, state)
    loss, statistics = training_pass(recipe, batch, weights, counter)
    for part in loss.parts:
        sums += packed_gradients(recipe, state, weights, part.mean, part.weight)
        sums += [part.mean * part.weight, part.weight]
    sums += [*(x * loss.weight.cast(x.dtype) for x in statistics.values()), loss.weight]
    outputs = {name: x.cast(layout.dtype) for name, x in zip(sum_shapes(recipe), sums, strict=True)}
    return Built(outputs, loss.domains)


def update_graph(recipe: Recipe, signature: Signature) -> Built:
    """Divides the sums by their weight, adds the penalties, and updates the state."""
    graph, layout = Graph(), recipe.layout
    state = state_inputs(graph, layout)
    sums = {
        name: graph.input(name, layout.dtype, dims) for name, dims in sum_shapes(recipe).items()
    }
    counts = [sums[_sum_name(_COUNT, part)] for part in range(len(recipe.objective.parts))]
    shares = [(count > 0).where(1 / count, 0) for count in counts]

    def means(name: str) -> list[Tensor]:
        return [sums[_sum_name(name, part)] * share for part, share in enumerate(shares)]

    def mean(name: str) -> Tensor:
        return reduce(Tensor.__add__, means(name))

    weight = sums[_WEIGHT_SUM]
    parts = [BatchLoss(*each, {}) for each in zip(means(LOSS), counts, strict=True)]
    found = Backward(
        BatchLoss(mean(LOSS), weight, {}, parts),
        [mean(group.name).cast(group.dtype) for group in layout.trained],
        {g.name: (sums[_sum_name(g.name)] / weight).cast(g.dtype) for g in layout.statistics},
    )
    scalars = scalar_inputs(graph, recipe, graph.input(RNG_COUNTER, np.float64, []))
    loss, following = descend(recipe, state, found, scalars)
    return Built(step_outputs(loss, found.loss, following))


def _sum_name(name: str, part: int = 0) -> str:
    return f"{name}:sum:{part}"
