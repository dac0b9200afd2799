"""Joins to a convolution or a BatchNorm the element-wise nodes that its epilogue can do.

In their order, those are a scale and a shift for each channel, a residual, and a ReLU or a Clip.
The node gains three inputs, for the first three, and the attribute `clip`.
"""

from math import inf

import numpy as np

from ortdata._backends.native.selection import Selection
from ortdata._ir import Kind, Node, Readers, Tensor, rewrite

# The kernels that have an epilogue, and the number of their own inputs.
_OWN_INPUTS = {"Conv": 3, "ConvTranspose": 3, "ConvInputGradient": 2, "BatchNorm": 3}


def convolves(selection: Selection) -> bool:
    """Whether a kernel gives images with their channels last."""
    return any(n.operator.kind is Kind.CONVOLUTION and selection.entry(n) for n in selection.nodes)


def fuse_epilogues(selection: Selection) -> None:
    if not convolves(selection):
        return
    # The gradients go first, as a Clip's reads the value that the fused kernel no longer writes.
    for rule in (_with_mask, _with_epilogue):
        readers = Readers(selection.nodes, selection.outputs, selection.reads, selection.resolve)
        native = [node for node in selection.nodes if selection.entry(node)]
        if rewrite(native, lambda node: rule(node, selection, readers)):  # noqa: B023
            selection.refresh()


def _bounds(node: Node) -> tuple[float, float] | None:
    """Those that the node clips to, if that is all that it does."""
    if node.op != "Clip":
        return (0.0, inf) if node.op == "Relu" else None
    given = zip((node.input(1), node.input(2)), (-inf, inf), strict=True)
    low, high = (default if x is None else x.scalar for x, default in given)
    return None if low is None or high is None or not low <= high else (float(low), float(high))


def _joined(node: Node, other: Tensor, so_far: list[Tensor | None]) -> list[Tensor | None] | None:
    """The scale, the shift and the residual, with the node's other operand among them."""
    (scale, shift, residual), y = so_far, node.output
    if residual is not None:
        return None
    channels, shape = y.shape[1], (*[1] * (y.rank - other.rank), *other.shape)
    if shape != (1, channels, *[1] * (y.rank - 2)):
        return [scale, shift, other] if node.op == "Add" and other.shape == y.shape else None
    if scale is None or shift is None:
        scale, shift = (y.graph.full([channels], value, y.dtype) for value in (1, 0))
    vector = other.reshape([channels])
    return [scale * vector if node.op == "Mul" else scale, shift.op(node.op, vector), None]


def _with_epilogue(node: Node, selection: Selection, readers: Readers) -> list[Tensor] | None:
    y, bounds = node.output, _bounds(node)
    if y.rank < 3 or not (bounds or node.op in ("Add", "Sub", "Mul")):
        return None
    for place in (0, 1) if node.op in ("Add", "Mul") else (0,):
        maker = readers.only(node.inputs[place], *_OWN_INPUTS)
        if maker is None or not selection.entry(maker) or "clip" in maker.attributes:
            continue
        given = [maker.input(at) for at in range(_OWN_INPUTS[maker.op] + 3)]
        joined = given[-3:] if bounds else _joined(node, node.inputs[1 - place], given[-3:])
        if joined is None or maker.output.shape != y.shape:
            continue
        settings = maker.attributes | ({"clip": bounds} if bounds else {})
        with y.graph.within(maker.source, node.order):
            result, *statistics = _like(maker, [*given[:-3], *joined], settings)
        for old, new in zip(maker.outputs[1:], statistics, strict=True):
            y.graph.replace(old, new)
        readers.inherit(result, y)
        return [result]
    return None


def _with_mask(node: Node, selection: Selection, readers: Readers) -> list[Tensor] | None:
    """A BatchNorm's gradient finds again where its ReLU or Clip let the gradient through."""

    def maker(x: Tensor, *ops: str) -> Node | None:
        return selection.resolve(x).made_by(*ops)

    if node.op != "BatchNormGradient" or node.output.rank < 3:
        return None
    norm, times = maker(node.inputs[3], "BatchNorm"), readers.only(node.inputs[0], "Mul")
    cast = times and maker(times.inputs[1], "Cast")
    test = cast and maker(cast.inputs[0], "Greater", "Equal")
    clip = test and maker(test.inputs[0], "Relu" if test.op == "Greater" else "Clip")
    if not (norm and times and test and clip) or times.inputs[0].shape != node.output.shape:
        return None
    bounds, other = _bounds(clip), selection.resolve(test.inputs[1])
    is_its_mask = other.scalar == 0 if test.op == "Greater" else other is norm.outputs[0]
    if not (bounds and is_its_mask) or selection.resolve(clip.inputs[0]) is not norm.outputs[0]:
        return None
    passes = (float(np.finfo(node.output.dtype).tiny), inf) if clip.op == "Relu" else bounds
    inputs = [times.inputs[0], *node.inputs[1:], norm.inputs[2]]
    return _like(node, inputs, node.attributes | {"passes": passes})


def _like(node: Node, inputs: list, settings: dict) -> list[Tensor]:
    types = [(y.dtype, y.shape) for y in node.outputs]
    if node.domain:
        return node.graph.composite(node.op, inputs, settings, types)
    return node.graph.add_node(node.op, inputs, settings, types=types)
