"""From gradients to the next state: the penalties, then the optimizer."""

from collections.abc import Mapping, Sequence

import numpy as np

from ortdata._builder import Graph, Tensor
from ortdata._step.layout import Group, Layout, slot_name
from ortdata._step.objective import Objective
from ortdata.optim import Optimizer

Tensors = Mapping[str, Tensor]


def penalised(
    objective: Objective,
    layout: Layout,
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
            value, slope = _norm(state[group.name], strength, penalty._degree)
            grads[index] += slope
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


def factors(optimizer: Optimizer, step: Tensor, rate_scale: Tensor | float) -> dict[str, Tensor]:
    """The optimizer's scalars for the update that follows `step` others, in float64."""
    return optimizer._factors(optimizer._schedule()._rate(step) * rate_scale, step)


def updated(
    optimizer: Optimizer, layout: Layout, state: Tensors, grads: Sequence[Tensor], scalars: Tensors
) -> dict[str, Tensor]:
    """The next trained weights and slots, by the name of their input."""
    names = [group.name for group in layout.trained]
    slots = [{slot: state[slot_name(name, slot)] for slot in layout.slots} for name in names]
    updates = optimizer._apply([state[name] for name in names], grads, slots, dict(scalars))
    result: dict[str, Tensor] = {}
    for name, (weights, own) in zip(names, updates, strict=True):
        result |= {name: weights} | {slot_name(name, slot): x for slot, x in own.items()}
    return result
