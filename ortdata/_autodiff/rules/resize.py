"""Resampling of spatial axes."""

from typing import Any

import numpy as np

from ortdata._autodiff.rules.resampling import resampled
from ortdata._autodiff.rules.table import Call, Gradients, UnsupportedOperatorError, lowering, rule
from ortdata._ir import Dim, Node, Tensor, is_static, listed, product

# Up to this length a matmul with the axis's whole matrix is faster than a scatter.
_MAX_DENSE_LENGTH = 256
_PLAIN_COORDINATES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")


@lowering("Resize")
def _lower_resize(call: Call) -> list[Tensor]:
    """States the lengths that ONNX's inference loses where the input's are open."""
    x, sizes, scales = call.inputs[0], _given(call, 3), _given(call, 2)
    shape: list[Dim | None] = list(x.shape)
    for index, axis in enumerate(_axes(call)):
        if sizes is not None:
            is_stated = sizes.value is not None and call["keep_aspect_ratio_policy"] == "stretch"
            shape[axis] = listed(sizes)[index] if is_stated else None
        elif scales is not None:
            shape[axis] = _scaled(x.shape[axis], scales, index)

    def expand(x: Tensor) -> Tensor:
        return x.graph.add_node("Resize", [x, *call.inputs[1:]], call.attributes, [shape])[0]

    maps = _maps(call, shape)
    return [resampled(x, maps, expand) if maps else expand(x)]


def _maps(call: Call, shape: list[Dim | None]) -> list[list[Any]] | None:
    """Those for `resampled`, if it can say what the node does."""
    x, coordinates = call.inputs[0], call["coordinate_transformation_mode"]
    if call["mode"] == "cubic" or call["antialias"] or coordinates not in _PLAIN_COORDINATES:
        return None
    if not x.is_float or None in shape or tuple(shape[:2]) != x.shape[:2]:
        return None
    scales = dict.fromkeys(range(x.rank), 0.0)
    if (given := _given(call, 2)) is not None:
        scales = dict.fromkeys(scales, 1.0) | dict(
            zip(_axes(call), np.asarray(given.value).tolist(), strict=True)
        )
    # The runtime copies what keeps its shape, whatever the scales.
    if {scales[0], scales[1]} - {0, 1} or tuple(shape) == x.shape:
        return None
    mode = "linear" if call["mode"] == "linear" else call["nearest_mode"]
    # Runtimes differ on what counts as half-way, which a whole factor leaves in no doubt.
    if mode.startswith("round") and not all(
        scale == int(scale) if (scale := scales[axis]) else _divides(x.shape[axis], shape[axis])
        for axis in range(2, x.rank)
    ):
        return None
    return [[mode, coordinates, scales[axis]] for axis in range(2, x.rank)]


def _divides(length: Any, other: Any) -> bool:
    return length == other or (is_static([length, other]) and length > 0 and other % length == 0)


@rule("Resize")
def _resize(node: Node, grad: Tensor) -> Gradients:
    """Resizing is linear and acts on one axis at a time.

    Each axis's weights are read off by resizing a probe, so they are the runtime's own in every
    coordinate and rounding mode.
    """
    x = node.inputs[0]
    if _crops(node) and not node.inputs[1].is_constant:
        raise UnsupportedOperatorError.listing(["Resize with a computed roi"])
    for axis in reversed(_axes(node)):
        if _is_kept(node, axis):
            continue
        length = x.shape[axis]
        is_short = isinstance(length, int) and length <= _MAX_DENSE_LENGTH
        has_many_taps = node["mode"] == "cubic" or node["antialias"]
        back = _back_by_matrix if is_short or has_many_taps else _back_by_scatter
        before, after = grad.shape[:axis], grad.shape[axis + 1 :]
        flat = grad.reshape([product(before), grad.shape[axis], product(after)])
        grad = back(node, axis, flat).reshape([*before, length, *after])
    return (grad,)


@rule("DepthToSpace")
def _depth_to_space(node: Node, grad: Tensor) -> Gradients:
    x, block = node.inputs[0], node["blocksize"]
    blocks = grad.reshape([*grad.shape[:2], x.shape[2], block, x.shape[3], block])
    order = (0, 3, 5, 1, 2, 4) if node["mode"] == "DCR" else (0, 1, 3, 5, 2, 4)
    return (blocks.transpose(*order).reshape(x.shape),)


@rule("SpaceToDepth")
def _space_to_depth(node: Node, grad: Tensor) -> Gradients:
    return (grad.op("DepthToSpace", blocksize=node["blocksize"]),)


def _back_by_matrix(node: Node, axis: int, grad: Tensor) -> Tensor:
    positions = node.graph.arange(node.inputs[0].shape[axis])
    weights = _resized(node, axis, positions.unsqueeze(1).equals(positions)).cast(grad.dtype)
    if grad.shape[2] == 1:
        return grad.squeeze(2) @ weights.swap_last_axes()
    return weights @ grad


def _back_by_scatter(node: Node, axis: int, grad: Tensor) -> Tensor:
    graph, length = node.graph, node.inputs[0].shape[axis]
    positions = graph.arange(length)
    total = graph.full([grad.shape[0], length, grad.shape[2]], 0, grad.dtype)
    # An output reads one position, or two neighbours: an even one and an odd one.
    period = 1 if node["mode"] == "nearest" else 2
    for residue in range(period):
        chosen = positions.op("Mod", period).equals(residue).cast(np.float32).unsqueeze(0)
        weights = _resized(node, axis, chosen)
        sources = _resized(node, axis, chosen * positions.cast(np.float32)) / weights.maximum(1e-30)
        places = sources.op("Round").cast(np.int64).unsqueeze(2).expand(grad.shape)
        is_copy = period == 1 and not _crops(node)
        shares = grad if is_copy else grad * weights.cast(grad.dtype).unsqueeze(2)
        total = total.op("ScatterElements", places, shares, axis=1, reduction="add")
    return total


def _resized(node: Node, axis: int, rows: Tensor) -> Tensor:
    """Each row, resized as the node resizes this axis."""
    graph, index = node.graph, _axes(node).index(axis)
    count, length = rows.shape[0], node.output.shape[axis]
    probe, roi = rows.cast(np.float32).unsqueeze(1, 2), None
    if _crops(node):
        start, end = _bounds(node, axis)
        roi = graph.constant([0, start, 1, end], np.float32)
    # The runtime copies what keeps its whole shape, whatever the scales. A spare axis makes the
    # probe change shape just where the node does.
    differs = ~graph.ints(node.inputs[0].shape).equals(graph.ints(node.output.shape))
    spare = 1 + differs.cast(np.float32).reduce("ReduceMax", keepdims=True)
    target: list[Tensor | None]
    if (scales := _given(node, 2)) is not None:
        target = [graph.concat([spare, scales.slice(0, index, index + 1)], 0)]
    elif node["keep_aspect_ratio_policy"] == "stretch":
        target = [None, graph.concat([spare.cast(np.int64), graph.ints([length])], 0)]
    else:
        before, after = _decisive_lengths(node)
        probe = probe.op("Expand", graph.concat([before, graph.ints([1])], 0))
        target = [None, graph.concat([after, node.inputs[3].slice(0, index, index + 1)], 0)]
    attributes = node.attributes | {"axes": [2, 3], "extrapolation_value": 0.0}
    inputs = [probe, roi, *target]
    (result,) = graph.add_node("Resize", inputs, attributes, [[count, 1, None, length]])
    return result.slice(2, 0, 1).reshape([count, length])


def _decisive_lengths(node: Node) -> tuple[Tensor, Tensor]:
    """Of the axis whose scale every axis takes, where the aspect ratio is kept."""
    before, after = node.graph.ints([node.inputs[0].shape[a] for a in _axes(node)]), node.inputs[3]
    choice = "ArgMin" if node["keep_aspect_ratio_policy"] == "not_larger" else "ArgMax"
    index = (after.cast(np.float32) / before.cast(np.float32)).op(choice)
    return before.op("Gather", index), after.op("Gather", index)


def _crops(node: Node) -> bool:
    return node["coordinate_transformation_mode"] == "tf_crop_and_resize"


def _bounds(node: Node, axis: int) -> list[float]:
    return node.inputs[1].value.reshape(2, -1)[:, _axes(node).index(axis)].tolist()


def _is_kept(node: Node, axis: int) -> bool:
    if _crops(node) and _bounds(node, axis) != [0, 1]:
        return False
    scales = _given(node, 2)
    if scales is None:
        return node.inputs[0].shape[axis] == node.output.shape[axis]
    return scales.value is not None and scales.value[_axes(node).index(axis)] == 1


def _axes(node: Node | Call) -> list[int]:
    rank = node.inputs[0].rank
    return [axis % rank for axis in node["axes"] or range(rank)]


def _given(node: Node | Call, index: int) -> Tensor | None:
    """Older opsets leave an input out by giving an empty one."""
    tensor = node.input(index)
    return None if tensor is None or tensor.known_shape == (0,) else tensor


def _scaled(length: Dim, scales: Any, index: int) -> Dim | None:
    if not scales.is_constant:
        return None
    scale = scales.value[index]
    if isinstance(length, int):
        return int(np.float32(length) * scale)
    return length * int(scale) if scale == int(scale) else None
