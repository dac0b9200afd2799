"""Other nodes for those that the CUDA provider would round, leave to the CPU, or not capture."""

from collections.abc import Callable, Sequence

import numpy as np

from ortdata._backends.compilation import Compilation
from ortdata._ir import Body, Node, Tensor, computing, rewrite, unaliased

# The provider refuses to capture a wider Concat.
_MAX_CONCAT_INPUTS = 32
# A longer loop would take longer to load than its capture saves.
_MAX_UNROLLED_NODES = 10_000


def substitute(unit: Compilation) -> Compilation:
    def substituted(node: Node) -> list[Tensor] | None:
        rule = None if node.domain else _SUBSTITUTES.get(node.op)
        return rule(node) if rule else None

    # A substitute may hold such nodes itself.
    while rewrite(computing(unit.outputs.values()), substituted):
        pass
    return unit


def _softmax(node: Node) -> list[Tensor] | None:
    """For rows of up to 2,048, the provider takes a float64's exponential in float32."""
    x, axis = node.inputs[0], node["axis"]
    if x.dtype != np.float64 or x.known_shape is None:
        return None
    shifted = x - x.reduce("ReduceMax", axis, keepdims=True)
    total = shifted.exp().sum(axis, keepdims=True)
    return [shifted.exp() / total if node.op == "Softmax" else shifted - total.log()]


def _conv_transpose(node: Node) -> list[Tensor] | None:
    """Uneven pads fall to the CPU. Even ones with `output_padding` do not."""
    rank, pads = node.output.rank - 2, node["pads"]
    if not pads or pads[:rank] == pads[rank:]:
        return None
    even, extras, shape, cuts = [], [], [*node.output.shape], []
    for axis, stride in enumerate(node["strides"]):
        before, after = pads[axis], pads[rank + axis] - node["output_padding"][axis]
        pad = before if 0 <= before - after < stride else max(min(before, after), 0)
        even.append(pad)
        extras.append(max(pad - after, 0))
        if surplus := before - pad + max(after - pad, 0):
            cuts.append((axis + 2, before - pad, shape[axis + 2] + (before - pad)))
            shape[axis + 2] = shape[axis + 2] + surplus
    attributes = node.attributes | {"pads": even * 2, "output_padding": extras}
    (y,) = node.graph.add_node("ConvTranspose", node.inputs, attributes, [shape])
    for cut in cuts:
        y = y.slice(*cut)
    return [y]


def _concat(node: Node) -> list[Tensor] | None:
    """A wide one, such as packs the gradients of many small weights, becomes a tree."""
    if len(node.inputs) <= _MAX_CONCAT_INPUTS:
        return None
    firsts = range(0, len(node.inputs), _MAX_CONCAT_INPUTS)
    parts = [_joined(node.inputs[first:][:_MAX_CONCAT_INPUTS], node["axis"]) for first in firsts]
    return [_joined(parts, node["axis"])]


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    # Not by `concat`, which would merge the tree again.
    return parts[0].graph.add_node("Concat", parts, {"axis": axis})[0]


def _unrolled(node: Node) -> list[Tensor] | None:
    """No control flow is captured. So a Scan of fixed length, as in an LSTM, is written out."""
    body, count = node["body"], len(node.inputs) - node["num_scan_inputs"]
    if not isinstance(body, Body) or not _is_plain(body):
        return None
    states, sequences = node.inputs[:count], node.inputs[count:]
    steps = sequences[0].shape[0]
    if not isinstance(steps, int) or not 0 < steps * len(body.nodes) <= _MAX_UNROLLED_NODES:
        return None
    slices = [x.split(0, [1] * steps) for x in sequences]
    results: dict[int, list[Tensor]] = {}
    for step in range(steps)[:: -1 if node["scan_input_directions"][0] else 1]:
        outputs = _applied(body, [*states, *(parts[step].squeeze(0) for parts in slices)])
        states, results[step] = outputs[:count], [y.unsqueeze(0) for y in outputs[count:]]
    by_result = zip(*(results[step] for step in range(steps)), strict=True)
    return [*states, *(_joined(parts, 0) for parts in by_result)]


def _is_plain(body: Body) -> bool:
    """Whether it holds no further subgraph, and no length that is computed inside it."""
    return not any(node.captures or "body" in node.attributes for node in body.nodes) and all(
        x.known_shape is not None and None not in body.outer_shape(x) for x in body.tensors
    )


def _applied(body: Body, inputs: Sequence[Tensor]) -> list[Tensor]:
    values = dict(zip(body.inputs, inputs, strict=True))

    def value(x: Tensor) -> Tensor:
        return values.get(unaliased(x), x)

    for node in body.nodes:
        operands = [None if x is None else value(x) for x in node.inputs]
        types = [(x.dtype, x.shape) for x in node.outputs]
        made = node.graph.add_node(
            node.op, operands, node.attributes, types=types, domain=node.domain
        )
        values |= zip(node.outputs, made, strict=True)
    return [value(x) for x in body.outputs]


_SUBSTITUTES: dict[str, Callable[[Node], list[Tensor] | None]] = {
    "Concat": _concat,
    "ConvTranspose": _conv_transpose,
    "LogSoftmax": _softmax,
    "Scan": _unrolled,
    "Softmax": _softmax,
}
