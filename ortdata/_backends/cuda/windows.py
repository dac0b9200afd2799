"""Convolutions as sums of products that read the image where it lies, and max pooling."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from ortdata._backends.cuda.stages import (
    Bound,
    Index,
    LaunchPart,
    blocks_for,
    c_type,
    emit,
    offset,
    within,
)
from ortdata._backends.cuda.sums import SMALL_MATMUL, Operand, Sum
from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Strided
from ortdata._backends.native.lowerings.windows import has_explicit_window
from ortdata._ir import Node, typical

# Of multiplications: up to here, cuDNN's changes of layout cost more than its tiles gain.
_MEDIUM = 2**30
# With so few channels in a group, the time goes into reading the image.
_THIN = 4


class _Axis(NamedTuple):
    kernel: int
    stride: int
    dilation: int
    before: int


def _axes(node: Node) -> list[_Axis]:
    if (numbers := node["window"]) is not None:
        return [_Axis(*numbers[at : at + 4]) for at in range(0, len(numbers), 5)]
    names = ("kernel_shape", "strides", "dilations", "pads")
    return [_Axis(*each) for each in zip(*(node[name] for name in names), strict=False)]


def _groups(node: Node) -> int:
    return node["groups"] or node["group"]


def suits_a_kernel(node: Node, tensor_cores: bool) -> bool:
    """The runtime has no operator for the weights' gradient. cuDNN is better at a large other."""
    if node.op == "Conv":
        (_, w, *_), y = node.inputs, node.output
        if not has_explicit_window(node):
            return False
    elif node.op == "ConvInputGradient":
        w, y = node.inputs
        if any(axis.stride > 1 for axis in _axes(node)):
            return False
    else:
        w, y = node.output, node.inputs[1]
    limit = _MEDIUM if tensor_cores else SMALL_MATMUL
    filters, channels = typical(w.shape[0]) / _groups(node), typical(w.shape[1])
    is_thin = max(filters, channels) <= _THIN
    is_small = typical(y.size) * prod(map(typical, w.shape[1:])) <= limit
    return is_thin or is_small or (tensor_cores and node.op == "ConvWeightGradient")


def convolution(
    tensor_cores: bool, assembler: Assembler, node: Node, *inputs: Any
) -> list[Strided]:
    """Of the image x, the weights w and the result y, the unknown one is a sum over the others."""
    out, axes = assembler.empty(node.output.dtype, node.output.shape), _axes(node)
    bias = inputs[2] if len(inputs) > 2 else None
    if node.op == "Conv":
        (x, w), y = inputs[:2], out
    elif node.op == "ConvInputGradient":
        x, (w, y) = out, inputs
    else:
        (x, y), w = inputs, out
    groups, none = _groups(node), [0] * len(axes)
    filters, channels, kernel = w.shape[0] // groups, w.shape[1], w.shape[2:]
    # The axes of the sum: image, group, filter, channel, the places in the kernel, and the pixels.
    space = [x.shape[0], groups, filters, channels, *kernel, *(x if x is out else y).shape[2:]]
    of_x = [x.strides[0], x.strides[1] * channels, 0, x.strides[1]]
    of_y = [y.strides[0], y.strides[1] * filters, y.strides[1], 0]
    weights = w.viewed(space, [0, w.strides[0] * filters, *w.strides, *none])
    if x is out:
        mirrored = [_Axis(k, 1, -dilation, -before) for k, _, dilation, before in axes]
        factors = [Operand(weights), _slid(y, space, of_y, mirrored)]
        result = x.viewed(space, [*of_x, *none, *x.strides[2:]])
    else:
        outputs = y.viewed(space, [*of_y, *none, *y.strides[2:]])
        known, result = (weights, outputs) if y is out else (outputs, weights)
        factors = [Operand(known), _slid(x, space, of_x, axes)]
    kept = [n if stride else 1 for n, stride in zip(space, result.strides, strict=True)]

    def finish(stage: LaunchPart, index: Index) -> list[str]:
        if bias is None:
            return []
        strides = [0, bias.strides[0] * filters, bias.strides[0], 0, *none, *none]
        return [f"total += {stage.load(bias.viewed(kept, strides), index)};"]

    emit(assembler, Sum(factors, result.viewed(kept, result.strides), finish).stages(tensor_cores))
    return [out]


def _slid(image: Strided, space: Sequence[Any], outer: Sequence[Any], axes: list[_Axis]) -> Operand:
    """What each place in the kernel sees from each pixel. `outer` is the other axes' strides."""
    rank, bounds = len(axes), []
    start, strides = image.offset, [*outer, *[0] * 2 * rank]
    for at, (axis, length) in enumerate(zip(axes, image.shape[2:], strict=True)):
        own, place, pixel = [0] * len(space), len(outer) + at, len(outer) + rank + at
        own[place], own[pixel] = axis.dilation, axis.stride
        reach = (axis.kernel - 1) * axis.dilation
        last = (space[pixel] - 1) * axis.stride + max(reach, 0) - axis.before
        if min(reach, 0) < axis.before or last >= length:
            coordinate = Strided(image.buffer, -axis.before, tuple(space), tuple(own))
            bounds.append(Bound(coordinate, length))
        start -= axis.before * image.strides[2 + at]
        strides = [n + step * image.strides[2 + at] for n, step in zip(strides, own, strict=True)]
    return Operand(replace(image.viewed(space, strides), offset=start), bounds)


def max_pool(assembler: Assembler, node: Node, x: Strided) -> list[Strided]:
    """Also gives the place in its window of each maximum: the first NaN, or the first of equals."""
    y, winners = (assembler.empty(x.dtype, node.output.shape) for _ in node.outputs)
    axes, stage = _axes(node), LaunchPart()
    kernel, places = [axis.kernel for axis in axes], range(2, x.rank)
    seen = _slid(x, [*x.shape[:2], *kernel, *y.shape[2:]], x.strides[:2], axes)
    index = {"i": [0, 1, *range(x.rank, seen.view.rank)], "k": places}
    lines = [
        f"Largest<{c_type(x.dtype)}> largest;",
        "#pragma unroll 9",
        f"for (int k = 0; k < {prod(kernel)}; ++k) {{",
        f"if ({within(seen.bounds, index)}) largest.offer(k, {stage.load(seen.view, index)});",
        "}",
    ]
    emit(assembler, stage.for_each(lines, {y: "largest.value", winners: "largest.place"}))
    return [y, winners]


def max_pool_gradient(
    assembler: Assembler, node: Node, x: Strided, _: Strided, winners: Strided, grad: Strided
) -> list[Strided]:
    """Each pixel adds up the windows that it has won, of the few that hold it."""
    out, stage, grad = assembler.empty(x.dtype, x.shape), LaunchPart(), assembler.dense(grad)
    lines = [f"{c_type(x.dtype)} total = 0;"]
    window, place, visits = f"unsigned(i) / {prod(x.shape[2:])}", "0", 1
    for at, (kernel, stride, dilation, before) in enumerate(_axes(node), 2):
        pixel = offset(Strided(x.buffer, before, x.shape, _only(at, x.rank)), "i")
        holding, steps = blocks_for((kernel - 1) * dilation + 1, stride), grad.shape[at]
        lines += [
            f"for (int back = 0; back < {holding}; ++back) {{",
            f"const unsigned step{at} = unsigned({pixel}) / {stride} - back;",
            f"const unsigned gap{at} = unsigned({pixel}) % {stride} + back * {stride};",
            f"if (step{at} >= {steps} || gap{at} % {dilation} || gap{at} / {dilation} >= {kernel})",
            "continue;",
        ]
        window = f"({window}) * {steps} + step{at}"
        place, visits = f"({place}) * {kernel} + gap{at} / {dilation}", visits * holding
    winner, share = (stage.lookup(each, window, x.size * visits) for each in (winners, grad))
    lines += [f"const auto share = {share};", f"if ({winner} == {place}) total += share;"]
    stage.cost = (stage.cost + 10 * x.rank) * visits
    emit(assembler, stage.for_each([*lines, "}" * (x.rank - 2)], {out: "total"}))
    return [out]


def _only(axis: int, rank: int) -> tuple[int, ...]:
    return tuple(int(at == axis) for at in range(rank))
