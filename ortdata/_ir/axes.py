"""How the axes of a node's output come from those of its inputs.

An input's axis is *carried* to an output's if each position there depends on the same position
here and on no other, or on the only one where it broadcasts. Analyses follow rows or tokens by
this map, forwards or backwards. An operator with no rule carries nothing.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ortdata._ir.inference import listed
from ortdata._ir.operators import Kind
from ortdata._ir.sizes import Dim, Shape, product
from ortdata._ir.tensor import Node, Tensor

# For each leading input: from its axes to the output's.
AxisMap = Sequence[dict[int, int]]


class Place(NamedTuple):
    """Where some positions lie in a tensor: `axis` is laid out as ``(outer, positions, inner)``."""

    axis: int
    inner: Dim = 1

    def stride(self, shape: Shape) -> Dim:
        """The number of elements from one position to the next."""
        return self.inner * product(shape[self.axis + 1 :])


def carried_axes(y: Tensor) -> dict[int, dict[int, int]]:
    """By an input's index in y's node, from its axes to y's. For a reshape, see `places_in`."""
    node = y.node
    assert node is not None
    rule = None if node.domain else _BY_NAME.get(node.op) or _BY_KIND.get(node.operator.kind)
    found = enumerate(rule(node, y) if rule else ())
    return {index: axes for index, axes in found if node.input(index) is not None}


def places_in(shape: Shape, count: Dim, stride: Dim) -> list[Place]:
    """Where a reshape leaves `count` positions that lie `stride` apart, the likeliest first.

    There are several places only for a single position, and none if it parts them.
    """
    places = []
    for axis in sorted(range(len(shape)), key=lambda axis: shape[axis] != count):
        after = product(shape[axis + 1 :])
        if divides(after, stride) and divides(stride * count, shape[axis] * after):
            places.append(Place(axis, stride // after))
    return places


def divides(part: Dim, whole: Dim) -> bool:
    return part != 0 and whole // part * part == whole


def _aligned(x: Tensor | None, y: Tensor) -> dict[int, int]:
    return {} if x is None else {axis: axis + y.rank - x.rank for axis in range(x.rank)}


def _all_but(x: Tensor, axes: Iterable[int] | None) -> dict[int, int]:
    """None stands for axes that are not known."""
    others = range(x.rank) if axes is None else {axis % x.rank for axis in axes}
    return {axis: axis for axis in range(x.rank) if axis not in others}


def _along(axes: Callable[[Node], Any]) -> Callable[[Node, Tensor], AxisMap]:
    """The rule of an operator that works along these axes of its first input."""
    return lambda node, y: [_all_but(y, axes(node))]


def _reduction(node: Node, y: Tensor) -> AxisMap:
    x = node.inputs[0]
    kept = _all_but(x, listed(node.input(1)) or None if node["axis"] is None else [node["axis"]])
    return [kept if y.rank == x.rank else {axis: at for at, axis in enumerate(kept)}]


def _matmul(node: Node, y: Tensor) -> AxisMap:
    a, b = (_aligned(x, y) for x in node.inputs)
    del a[len(a) - 1], b[len(b) - 2]
    return [a, b]


def _gather(node: Node, _: Tensor) -> AxisMap:
    x, indices = node.inputs
    along = node["axis"] % x.rank
    data = {axis: axis + (indices.rank - 1) * (axis > along) for axis in _all_but(x, [along])}
    return [data, {axis: along + axis for axis in range(indices.rank)}]


def _recurrent(node: Node, y: Tensor) -> AxisMap:
    rows = y.rank - 2
    return [] if node["layout"] else [{1: rows}, {}, {}, {}, {0: rows}, {1: rows}, {1: rows}]


def _quantization(node: Node, y: Tensor) -> AxisMap:
    scale = {0: node["axis"] % y.rank} if node.inputs[1].rank == 1 else _aligned(node.inputs[1], y)
    return [_aligned(y, y), scale, scale]


def _sliced(node: Node) -> Any:
    return range(node.inputs[1].size) if node.input(3) is None else listed(node.input(3))


def _padded(node: Node) -> Any:
    pads = listed(node.inputs[1])
    axes = range(node.inputs[0].rank) if node.input(3) is None else listed(node.input(3))
    return pads and axes and [axis for axis, n in zip([*axes, *axes], pads, strict=True) if n != 0]


def _resized(node: Node) -> Any:
    x, y = node.inputs[0], node.output
    is_cropped = node["coordinate_transformation_mode"] == "tf_crop_and_resize"
    return None if is_cropped else [a for a in range(x.rank) if x.shape[a] != y.shape[a]]


def _tiled(node: Node) -> Any:
    repeats = listed(node.inputs[1])
    return repeats and [axis for axis, n in enumerate(repeats) if n != 1]


_BY_KIND: dict[Kind, Callable[[Node, Tensor], AxisMap]] = {
    Kind.ELEMENTWISE: lambda node, y: [_aligned(x, y) for x in node.inputs],
    Kind.CONCATENATION: lambda node, y: [_all_but(y, [node["axis"]])] * len(node.inputs),
    Kind.REDUCTION: _reduction,
    Kind.CONVOLUTION: lambda *_: [{0: 0}],
    Kind.POOLING: lambda *_: [{0: 0, 1: 1}],
    Kind.RECURRENT: _recurrent,
}
# For an IR in which the other norms, Einsum and attention are already decomposed.
_BY_NAME: dict[str, Callable[[Node, Tensor], AxisMap]] = {
    **dict.fromkeys(
        ["Hardmax", "LogSoftmax", "LpNormalization", "Softmax", "Split", "TopK"],
        _along(lambda node: [node["axis"]]),
    ),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], lambda *_: [{0: 0}]),
    **dict.fromkeys(["DequantizeLinear", "QuantizeLinear"], _quantization),
    "BatchNormalization": lambda _, y: [_aligned(y, y), *[{0: 1}] * 4],
    "CumSum": _along(lambda node: listed(node.inputs[1])),
    "Expand": lambda node, y: [_aligned(node.inputs[0], y)],
    "Gather": _gather,
    "GatherElements": lambda node, y: [_all_but(y, [node["axis"]]), _aligned(y, y)],
    "Gemm": lambda node, y: [
        {node["transA"]: 0},
        {1 - node["transB"]: 1},
        _aligned(node.input(2), y),
    ],
    "MatMul": _matmul,
    "Pad": _along(_padded),
    "Resize": _along(_resized),
    "Slice": _along(_sliced),
    "Tile": _along(_tiled),
    "Transpose": lambda node, _: [{axis: at for at, axis in enumerate(node["perm"])}],
    "Trilu": _along(lambda _: [-2, -1]),
}
