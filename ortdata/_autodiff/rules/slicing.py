"""Operators that cut, extend or repeat a tensor along its axes."""

from ortdata._autodiff.rules.gathering import padded, ungather
from ortdata._autodiff.rules.resampling import resampled
from ortdata._autodiff.rules.table import Call, Gradients, lowering, rule
from ortdata._ir import Dim, Node, ShapeError, Size, Tensor, is_static, larger, listed


def _axes(node: Node, count: Dim) -> list[int]:
    leading = range(count) if isinstance(count, int) else None
    axes = leading if node.input(3) is None else listed(node.input(3))
    if axes is None:
        raise ShapeError(f"The axes of a {node.op} must be constants.")
    return [axis % node.inputs[0].rank for axis in axes]


def _with_length(x: Tensor, axis: int, length: Dim) -> list[Dim]:
    return [*x.shape[:axis], length, *x.shape[axis + 1 :]]


@rule("Slice")
def _slice(node: Node, grad: Tensor) -> Gradients:
    x, starts, stops = node.inputs[:3]
    for k, axis in enumerate(_axes(node, starts.size)):
        start, stop, step = (
            None if bounds is None else bounds.slice(0, k, k + 1)
            for bounds in (starts, stops, node.input(4))
        )
        length = x.shape[axis]
        shape = _with_length(grad, axis, length)
        before = _skipped(listed(start), length) if step is None or step.scalar == 1 else None
        if before is not None:
            grad = padded(grad, axis, before, length - before - grad.shape[axis]).assuming(shape)
        else:
            places = x.graph.arange(length).op("Slice", start, stop, None, step)
            grad = ungather(grad, places, axis, shape)
    return (grad,)


def _skipped(starts: list[Dim] | None, length: Dim) -> Dim | None:
    """How many elements lie before a slice, if the sign of its start is known."""
    match starts:
        case [0]:
            return 0
        case [int(start)] if start < 0:
            return larger(length + start, 0)
        case [start] if not isinstance(start, Size) or start.is_never_negative:
            return -larger(-start, -length)
    return None


def spatial_padding(node: Node | Call) -> list[tuple[int, int]] | None:
    """What a Pad of images adds around each spatial axis, if that is fixed and all that it does."""
    x, pads = node.inputs[0], listed(node.inputs[1])
    axes = range(x.rank) if node.input(3) is None else listed(node.input(3))
    if pads is None or axes is None or not is_static(pads) or min(pads, default=0) < 0:
        return None
    found = {a % x.rank: (pads[k], pads[k + len(axes)]) for k, a in enumerate(axes)}
    pairs = [found.get(axis, (0, 0)) for axis in range(x.rank)]
    return pairs[2:] if pairs[:2] == [(0, 0)] * 2 else None


@lowering("Pad")
def _lower_pad(call: Call) -> list[Tensor] | None:
    x, mode = call.inputs[0], call["mode"]
    if mode == "constant" or not x.is_float or x.known_shape is None:
        return None
    if not (pairs := spatial_padding(call)):
        return None
    shape = [*x.shape[:2], *(n + sum(pair) for n, pair in zip(x.shape[2:], pairs, strict=True))]

    def expand(x: Tensor) -> Tensor:
        return x.graph.add_node("Pad", [x, *call.inputs[1:]], call.attributes, [shape])[0]

    return [resampled(x, [[mode, before] for before, _ in pairs], expand)]


@rule("Pad")
def _pad(node: Node, grad: Tensor) -> Gradients:
    x, pads = node.inputs[:2]
    if node["mode"] == "constant":
        inner = grad.op("Pad", -pads, None, node.input(3))
        value = node.input(2)
        outer = None if value is None else (grad.sum() - inner.sum()).reshape(value.shape)
        return inner, None, outer
    axes = _axes(node, x.rank)
    for k, axis in enumerate(axes):
        ends = pads.op("Gather", [k, k + len(axes)])
        if listed(ends) != [0, 0]:
            places = x.graph.arange(x.shape[axis]).op("Pad", ends, mode=node["mode"])
            grad = ungather(grad, places, axis, _with_length(grad, axis, x.shape[axis]))
    return (grad,)


@rule("Tile")
def _tile(node: Node, grad: Tensor) -> Gradients:
    x, repeats = node.inputs
    # Each axis becomes two: the repeats, then the original length.
    pairs = x.graph.concat([repeats.unsqueeze(1), x.graph.ints(x.shape).unsqueeze(1)], 1)
    split = grad.op("Reshape", pairs.reshape([2 * x.rank]), allowzero=1)
    return (split.sum(range(0, 2 * x.rank, 2)),)


@rule("Trilu")
def _trilu(node: Node, grad: Tensor) -> Gradients:
    return (grad.op("Trilu", node.input(1), upper=node["upper"]),)


@rule("ReverseSequence")
def _reverse_sequence(node: Node, grad: Tensor) -> Gradients:
    return (grad.op("ReverseSequence", node.inputs[1], **node.attributes),)
