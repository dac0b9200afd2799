"""From gradients to the next state: the penalties, then the optimizer."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from ortdata._ir import Graph, Tensor
from ortdata._onnx.parameters import Matcher
from ortdata._step.layout import Group, StateLayout, slot_name
from ortdata._step.objective import Objective
from ortdata.optim import Optimizer, UpdatePlan

Tensors = Mapping[str, Tensor]


def penalised(
    objective: Objective,
    layout: StateLayout,
    state: Tensors,
    grads: Sequence[Tensor],
    loss: Tensor,
    sample_weight: Tensor,
) -> tuple[list[Tensor], Tensor]:
    """The gradient of each trained group and the loss, with the penalties added."""
    grads = list(grads)
    for penalty, names in objective.penalties:
        for index, group in enumerate(layout.trained):
            if (strength := _strengths(loss.graph, group, names, penalty.strength)) is None:
                continue
            if penalty._per_sample_weight:
                strength = strength / sample_weight.cast(group.dtype)
            value, derivative = _norm(state[group.name], strength, penalty._degree)
            grads[index] += derivative
            loss = value.cast(loss.dtype) + loss
    return grads, loss.reshape([])


def _strengths(graph: Graph, group: Group, names: list[str], strength: float) -> Tensor | None:
    chosen = [name in names for name in group.members]
    if not any(chosen):
        return None
    each = strength if all(chosen) else np.repeat(chosen, group.sizes) * strength
    return graph.constant(each, group.dtype)


def _norm(weights: Tensor, strength: Tensor, degree: int) -> tuple[Tensor, Tensor]:
    """`sum(strength * abs(weights) ** degree)` and its gradient."""
    direction = weights if degree == 2 else weights.op("Sign")
    if strength.rank:
        scaled = direction * strength
        return scaled.op("Gemm", weights, transB=1), scaled * degree
    norm = weights.reduce("ReduceSumSquare" if degree == 2 else "ReduceL1")
    return norm * strength, direction * (strength * degree)


def update_plan(
    objective: Objective, optimizer: Optimizer, first_steps: Mapping[str, int]
) -> UpdatePlan:
    """A group's patterns may match frozen parameters, which `trainable` can thaw later."""
    select = partial(Matcher(objective.model).select, "Groups", usual=objective.parameters)
    return UpdatePlan.of(optimizer, objective.trainable, select, first_steps)


def updated(
    plan: UpdatePlan, layout: StateLayout, state: Tensors, grads: Sequence[Tensor], scalars: Tensors
) -> dict[str, Tensor]:
    """The next trained weights and slots, by the name of their input."""
    groups = layout.trained
    cohorts, weights = [group.cohort for group in groups], [state[group.name] for group in groups]
    slots = [{slot: state[slot_name(g.name, slot)] for slot in g.slots} for g in groups]
    result: dict[str, Tensor] = {}
    updates = plan.apply(cohorts, weights, grads, slots, scalars, [g.rows for g in groups])
    for group, (following, own) in zip(groups, updates, strict=True):
        result[group.name] = following
        result |= {slot_name(group.name, slot): x for slot, x in own.items()}
    return result
