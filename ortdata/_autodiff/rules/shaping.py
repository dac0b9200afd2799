"""Operators that move elements without changing them."""

import numpy as np

from ortdata._autodiff.rules.table import Call, Gradients, lowering, rule
from ortdata._ir import Node, Tensor


@rule("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(node: Node, grad: Tensor) -> Gradients:
    return (grad.reshape(node.inputs[0].shape),)


@rule("Expand", broadcasts=True)
def _expand(node: Node, grad: Tensor) -> Gradients:
    return (grad,)


@rule("Transpose")
def _transpose(node: Node, grad: Tensor) -> Gradients:
    return (grad.transpose(*np.argsort(node["perm"]).tolist()),)


@lowering("Concat")
def _drop_empty_parts(call: Call) -> list[Tensor] | None:
    """An empty key-value cache need not have the other lengths of what is joined to it."""
    axis = call["axis"]
    parts = [x for x in call.inputs if x.known_shape is None or x.shape[axis] != 0]
    return [call.graph.concat(parts, axis)] if 0 < len(parts) < len(call.inputs) else None


@rule("Concat")
def _concat(node: Node, grad: Tensor) -> Gradients:
    return grad.split(node["axis"], [x.shape[node["axis"]] for x in node.inputs])


@rule("Split")
def _split(node: Node, *grads: Tensor | None) -> Gradients:
    parts = [
        node.graph.full(output.shape, 0, output.dtype) if grad is None else grad
        for output, grad in zip(node.outputs, grads, strict=True)
    ]
    return (node.graph.concat(parts, node["axis"]),)
