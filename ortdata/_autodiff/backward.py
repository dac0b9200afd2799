"""Reverse-mode differentiation. It knows no operator: those are in `rules`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from ortdata._autodiff.rules import RULES, Gradients, Rule, UnsupportedOperatorError
from ortdata._ir import Node, Shape, Size, Tensor, Tensors, ancestors, may_equal, operands, product

# The node that `with_gradient` adds. It is never run.
_JOINT = "Joint"
# (the places of the inputs that need a gradient, the outputs' gradients by place) -> the former's
Backward = Callable[[Sequence[int], Mapping[int, Tensor]], Gradients]


def with_gradient(values: Tensors, inputs: Tensors, backward: Backward) -> list[Tensor]:
    """The same values, whose gradients go to the inputs all at once, by `backward`."""
    graph, types = values[0].graph, [(x.dtype, x.known_shape) for x in values]
    ports = graph.add_node(_JOINT, inputs, {"backward": backward}, types=types)
    return [
        graph.alias(value, [port], lambda _, grad: (grad,), port.known_shape)
        if value.is_float
        else value
        for value, port in zip(values, ports, strict=True)
    ]


def pull_back(outputs: Tensors, upstream: Tensors, leaves: Tensors) -> list[Tensor]:
    """The leaves' gradients, given those of the outputs."""
    graph = leaves[0].graph
    fitted = [grad.assuming(y.shape) for y, grad in zip(outputs, upstream, strict=True)]
    return gradients(graph.alias(graph.constant(0.0), outputs, lambda *_: fitted), leaves)


def _joint_rule(wanted: Sequence[int], node: Node, *grads: Tensor | None) -> list[Tensor | None]:
    given = {place: grad for place, grad in enumerate(grads) if grad is not None}
    found = dict(zip(wanted, node["backward"](wanted, given), strict=True))
    return [found.get(place) for place in range(len(node.inputs))]


def own_rule(node: Node, active: set[Tensor]) -> Rule | None:
    if node.op == _JOINT:
        return Rule(partial(_joint_rule, [p for p, x in enumerate(node.inputs) if x in active]))
    if node.rule is not None:
        return Rule(node.rule)
    return None if node.domain else RULES.get(node.op)


def gradients(
    loss: Tensor,
    parameters: Sequence[Tensor],
    rule_of: Callable[[Node, set[Tensor]], Rule | None] = own_rule,
) -> list[Tensor]:
    """The gradient of the sum of `loss` for each parameter, which must be an input or a leaf."""
    graph = loss.graph
    nodes, active = _between(parameters, loss)
    if missing := [node.op for node in nodes if rule_of(node, active) is None]:
        raise UnsupportedOperatorError.listing(missing)
    found = {loss: graph.full(loss.shape, 1, loss.dtype)}
    for node in reversed(nodes):
        grads = [found.pop(output, None) for output in node.outputs]
        rule = rule_of(node, active)
        if rule is None or all(grad is None for grad in grads):
            continue
        with graph.within(node.source and node.source._replace(is_backward=True)):
            for x, grad in zip(node.inputs, rule.function(node, *grads), strict=False):
                if grad is not None and x in active:
                    grad = _unbroadcast(grad, x.shape, rule.broadcasts)
                    found[x] = found[x] + grad if x in found else grad
    return [found[x] if x in found else graph.full(x.shape, 0, x.dtype) for x in parameters]


def _between(parameters: Sequence[Tensor], loss: Tensor) -> tuple[list[Node], set[Tensor]]:
    """The nodes on a path of floats from a parameter to the loss, and the tensors on it."""
    active = set(parameters)
    nodes = []
    for node in ancestors([loss], lambda node: [x for x in operands(node) if x.is_float]):
        if active.intersection(operands(node)):
            active.update(x for x in node.outputs if x.is_float)
            nodes.append(node)
    return nodes, active


def _unbroadcast(grad: Tensor, shape: Shape, broadcasts: bool) -> Tensor:
    """Sum over the axes along which an input of this shape was repeated."""
    extra = grad.rank - len(shape)
    repeated = [axis for axis, dim in enumerate(shape, extra) if dim == 1 and grad.shape[axis] != 1]
    grad = _sum_leading(grad.sum(repeated, keepdims=True), extra)
    if not may_equal(grad.shape, shape):
        raise AssertionError(f"A rule gave a gradient of shape {grad.shape} for shape {shape}.")
    pairs = zip(shape, grad.shape, strict=True)
    if broadcasts and any(isinstance(mine, Size) and mine != theirs for mine, theirs in pairs):
        return _unbroadcast_at_run_time(grad, shape)
    return grad.assuming(shape)


def _sum_leading(grad: Tensor, axes: int) -> Tensor:
    rows, width = product(grad.shape[:axes]), grad.shape[axes:]
    if len(width) != 1 or rows == 1:
        return grad.sum(range(axes))
    # A bias's gradient, in the form that every back end runs fastest.
    return grad.reshape([rows, *width]).sum(0, keepdims=True).reshape(width)


def _unbroadcast_at_run_time(grad: Tensor, shape: Shape) -> Tensor:
    # A length that is not known may turn out to be 1, so the shapes are compared as the graph runs.
    graph = grad.graph
    differs = ~graph.ints(grad.shape).equals(graph.ints(shape))
    axes = graph.constant(np.arange(len(shape)), np.int64).op("Compress", differs, axis=0)
    settings = {"keepdims": 1, "noop_with_empty_axes": 1}
    return graph.add_node("ReduceSum", [grad, axes], settings, [shape])[0]
