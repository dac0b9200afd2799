"""The step as a plain graph, which any runtime can drive with no help from ortdata."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ortdata._autodiff import Mode
from ortdata._formats import EXPORTED_STEP
from ortdata._ir import Graph, Tensor
from ortdata._step.forward import forward
from ortdata._step.graphs import Recipe, backward, descend, state_inputs, unpacked_weights
from ortdata._step.layout import StateLayout, next_name
from ortdata._step.objective import Objective
from ortdata._step.terms import Term


@dataclass(frozen=True)
class PortableStep:
    """The outputs of two graphs, the names that a client knows their state by, and how to call."""

    step: dict[str, Tensor]
    predict: dict[str, Tensor]
    names: dict[str, str]
    protocol: dict[str, Any]


def counter_name(objective: Objective) -> str:
    """The input that holds the number of steps taken, as int64 of shape (1,)."""
    return _unused("step", objective)


def exported_graphs(recipe: Recipe, rate_scale: float) -> PortableStep:
    objective = recipe.objective
    weights, plan = objective.model.weights, recipe.optimizer
    # Unpacked, so that a client finds each weight under its own name.
    changing, inputs = (objective.trainable, objective.statistics), objective.model.inputs
    layout = StateLayout.of(weights, *changing, plan, packed=False, inputs=inputs)
    recipe = Recipe(objective, recipe.optimizer, layout, recipe.seed)
    step, protocol = _step(recipe, rate_scale)
    keys = {
        name: group.key(next(iter(group.members)), slot) for name, group, slot in layout.entries()
    }
    protocol["state"] = {keys.get(name, name): after for name, after in protocol["state"].items()}
    return PortableStep(step, _predict(recipe), keys, protocol)


def _step(recipe: Recipe, rate_scale: float) -> tuple[dict[str, Tensor], dict[str, Any]]:
    graph, objective = Graph(), recipe.objective
    batch = _model_inputs(graph, objective, objective.scored_inputs)
    state = state_inputs(graph, recipe.layout)
    counter = graph.input(counter_name(objective), np.int64, [1])
    target: Any = {}
    for term in objective.terms:
        if term.needs_target:
            batch[term.target] = _target(recipe, term, batch, state)
            target[term.output] = batch[term.target].name
    if objective.loss_is_output:
        target = next((name for name in batch if name not in objective.output_inputs), None)
    elif not objective.is_by_output:
        target = next(iter(target.values()), None)
    steps = counter.reshape([])
    # In the weights' type, because the runtimes for browsers and phones leave out float64.
    scalars = recipe.optimizer.factors(steps.cast(recipe.layout.dtype), rate_scale)
    loss, following = descend(recipe, state, backward(recipe, batch, state, steps), scalars)
    following[counter.name] = counter + 1
    protocol: dict[str, Any] = {
        "version": EXPORTED_STEP.version,
        "inputs": [name for name in objective.scored_inputs if name != target],
        "target": target,
        "loss": _unused("loss", objective),
        "state": {name: next_name(name) for name in following},
    }
    if objective.model.copies:
        protocol["copies"] = objective.model.copies
    outputs = {protocol["loss"]: loss} | {next_name(name): x for name, x in following.items()}
    return outputs, protocol


def _predict(recipe: Recipe) -> dict[str, Tensor]:
    graph, objective = Graph(), recipe.objective
    batch = _model_inputs(graph, objective, objective.output_inputs)
    layout = replace(recipe.layout, trained=[replace(g, slots={}) for g in recipe.layout.trained])
    weights = unpacked_weights(layout, state_inputs(graph, layout))
    output = forward(objective, objective.output, batch, weights, Mode())
    return {objective.output: output}


def _model_inputs(graph: Graph, objective: Objective, names: Collection[str]) -> dict[str, Tensor]:
    batch = {}
    for name in names:
        port = objective.model.inputs[name]
        if not port.shape:
            raise ValueError(
                f"To export the step, the model must state the rank of its input {name!r}, "
                "with a first axis of rows."
            )
        batch[name] = graph.input(name, port.dtype, [port.shape[0] or "batch", *port.shape[1:]])
    return batch


def _target(
    recipe: Recipe, term: Term, batch: dict[str, Tensor], state: dict[str, Tensor]
) -> Tensor:
    objective = recipe.objective
    weights = unpacked_weights(recipe.layout, state)
    prediction = forward(objective, term.output, batch, weights, Mode())
    dtype, shape = term.loss._usual_target(prediction)
    rows = objective.model.inputs[objective.scored_inputs[0]].shape
    assert rows
    lengths = [dim if isinstance(dim, int) else None for dim in shape[1:]]
    return prediction.graph.input(
        _unused(f"target_{term.output}" if objective.is_by_output else "target", objective),
        dtype,
        [rows[0] or "batch", *lengths],
    )


def _unused(name: str, objective: Objective) -> str:
    taken = {*objective.model.inputs, *objective.model.weights}
    while name in taken or next_name(name) in taken:
        name += "_"
    return name
