"""The graphs that a trainer runs. Each takes a batch and the state."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ortdata._autodiff import Mode, gradients
from ortdata._ir import Graph, Tensor
from ortdata._passes import Forward, Precision, run_passes
from ortdata._step.forward import BatchLoss, batch_inputs, batch_loss, forward
from ortdata._step.layout import StateLayout, next_name
from ortdata._step.objective import Objective
from ortdata._step.ort_gradients import foreign_gradients
from ortdata._step.scalars import RNG_COUNTER, scalar_name
from ortdata._step.scaling import SCALE, unless_overflowed
from ortdata._step.signature import Signature
from ortdata._step.update import penalised, updated
from ortdata.losses import Domain
from ortdata.optim import UpdatePlan

LOSS = "ortdata:loss"
PREDICTION = "ortdata:prediction"
ENGINES: dict[str, Callable[..., list[Tensor]]] = {
    "ortdata": gradients,
    "onnxruntime": foreign_gradients,
}


@dataclass(frozen=True)
class Recipe:
    """Everything but the batch's signature that the graphs depend on."""

    objective: Objective
    optimizer: UpdatePlan
    layout: StateLayout
    seed: int
    autodiff: str = "ortdata"
    precision: Precision | None = None
    recompute: bool = False
    # Whether the back end gains from leaving out the positions that no output needs.
    skips_work: bool = False
    # Whether our CPU kernels run its graphs even so, as for a profile's count of all the work.
    has_own_kernels: bool = False

    def new_graph(self) -> Graph:
        """An empty graph for the back end that will run it."""
        return Graph(has_own_kernels=self.skips_work or self.has_own_kernels)

    def inference(self, weights: Mapping[str, Tensor], outputs: Iterable[Tensor]) -> Forward:
        """What the passes are given of a graph that trains nothing."""
        return Forward([*outputs], [*weights.values()], skips_work=self.skips_work)


@dataclass(frozen=True)
class Built:
    outputs: dict[str, Tensor]
    # What the loss allows each target to hold.
    domains: Mapping[str, Domain] = field(default_factory=dict)


@dataclass(frozen=True)
class Backward:
    loss: BatchLoss
    # For each trained group, without the penalties.
    grads: list[Tensor]
    # The next value of each group of running statistics.
    statistics: dict[str, Tensor]


def step_graph(recipe: Recipe, signature: Signature) -> Built:
    """One whole update: the loss before it, and the next value of every array of state."""
    graph = recipe.new_graph()
    batch, state = batch_inputs(graph, signature), state_inputs(graph, recipe.layout)
    counter = graph.input(RNG_COUNTER, np.float64, [])
    found = backward(recipe, batch, state, counter)
    loss, following = descend(recipe, state, found, scalar_inputs(graph, recipe, counter))
    return Built(step_outputs(loss, found.loss, following), found.loss.domains)


def gradient_graph(recipe: Recipe, signature: Signature) -> Built:
    """The loss, then each trained group's gradient, both with the penalties."""
    # In full precision, where no gradient overflows.
    recipe = replace(recipe, layout=replace(recipe.layout, scaling={}), precision=None)
    graph = recipe.new_graph()
    batch, state = batch_inputs(graph, signature), state_inputs(graph, recipe.layout)
    found = backward(recipe, batch, state, graph.input(RNG_COUNTER, np.float64, []))
    grads, loss = _with_penalties(recipe, state, found)
    named = {f"ortdata:gradient:{index}": grad for index, grad in enumerate(grads)}
    return Built({LOSS: loss} | named, found.loss.domains)


def prediction_graph(recipe: Recipe, signature: Signature) -> Built:
    graph, objective = recipe.new_graph(), recipe.objective
    batch = batch_inputs(graph, signature)
    weights = unpacked_weights(recipe.layout, state_inputs(graph, recipe.layout))
    prediction = forward(objective, objective.output, batch, weights, Mode())
    return Built({PREDICTION: run_passes(recipe.inference(weights, [prediction]))[0]})


def loss_names(objective: Objective) -> list[str]:
    """A step's losses: the whole, then each part if they are means over different counts."""
    parts = len(objective.parts)
    return [LOSS, *(f"{LOSS}:{index}" for index in range(parts if parts > 1 else 0))]


def loss_outputs(whole: Tensor, loss: BatchLoss) -> dict[str, Tensor]:
    """The outputs of `loss_names`. The whole may hold penalties."""
    parts = loss.parts if len(loss.parts) > 1 else ()
    return {LOSS: whole} | {f"{LOSS}:{at}": x.mean.cast(whole.dtype) for at, x in enumerate(parts)}


def step_outputs(whole: Tensor, loss: BatchLoss, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return loss_outputs(whole, loss) | {next_name(name): x for name, x in state.items()}


def state_inputs(graph: Graph, layout: StateLayout) -> dict[str, Tensor]:
    return {
        name: graph.input(name, group.dtype, group.shape) for name, group, _ in layout.entries()
    }


def scalar_inputs(graph: Graph, recipe: Recipe, step: Tensor) -> dict[str, Tensor]:
    """An input for each of the optimizer's factors, as `scalar_table` lays them out."""
    names = recipe.optimizer.factors(step, 1.0)
    return {name: graph.input(scalar_name(name), recipe.layout.dtype, []) for name in names}


def backward(
    recipe: Recipe, batch: Mapping[str, Tensor], state: Mapping[str, Tensor], counter: Tensor
) -> Backward:
    """A forward pass in training mode, and the gradients of its mean loss."""
    weights = unpacked_weights(recipe.layout, state)
    loss, statistics = training_pass(recipe, batch, weights, counter)
    return Backward(loss, packed_gradients(recipe, state, weights, loss.mean), statistics)


def training_pass(
    recipe: Recipe, batch: Mapping[str, Tensor], weights: dict[str, Tensor], counter: Tensor
) -> tuple[BatchLoss, dict[str, Tensor]]:
    """The loss, and the next value of each group of running statistics."""
    mode = Mode(True, recipe.seed, counter)
    trained = [weights[name] for name in recipe.objective.trainable]
    settings = Forward((), trained, recipe.precision, recipe.recompute, recipe.skips_work)
    loss = batch_loss(recipe.objective, batch, weights, mode, settings)
    groups = recipe.layout.statistics
    return loss, {group.name: group.pack(weights | mode.statistics) for group in groups}


def packed_gradients(
    recipe: Recipe,
    state: Mapping[str, Tensor],
    weights: Mapping[str, Tensor],
    mean: Tensor,
    factor: Tensor | None = None,
) -> list[Tensor]:
    """For each trained group, the gradient of `mean`, times any factor."""
    layout, names = recipe.layout, recipe.objective.trainable
    value = mean if factor is None else mean * factor
    if layout.scaling:
        value = mean * state[SCALE].cast(mean.dtype)
    engine = ENGINES[recipe.autodiff]
    grads = dict(zip(names, engine(value, [weights[name] for name in names]), strict=True))
    packed = [group.pack(grads) for group in layout.trained]
    if layout.scaling:
        undo = (1 if factor is None else factor.cast(np.float32)) / state[SCALE]
        packed = [grad * undo for grad in packed]
    return packed


def descend(
    recipe: Recipe, state: Mapping[str, Tensor], found: Backward, scalars: Mapping[str, Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The penalised loss, and the next state."""
    grads, loss = _with_penalties(recipe, state, found)
    following = updated(recipe.optimizer, recipe.layout, state, grads, scalars) | found.statistics
    if recipe.layout.scaling:
        following = unless_overflowed(state, following, found.grads)
    return loss, following


def _with_penalties(
    recipe: Recipe, state: Mapping[str, Tensor], found: Backward
) -> tuple[list[Tensor], Tensor]:
    loss = found.loss
    return penalised(recipe.objective, recipe.layout, state, found.grads, loss.mean, loss.weight)


def unpacked_weights(layout: StateLayout, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    groups = (*layout.trained, *layout.statistics)
    return {name: x for group in groups for name, x in group.unpack(state[group.name]).items()}
