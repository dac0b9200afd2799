"""Operators that read or write an image at computed places."""

from functools import reduce
from itertools import product as combinations
from operator import add, mul

import numpy as np

from ortdata._autodiff.rules.gathering import add_at
from ortdata._autodiff.rules.table import Call, Gradients, UnsupportedOperatorError, lowering, rule
from ortdata._autodiff.rules.windows import padded, stated_window
from ortdata._ir import Dim, Node, ShapeError, Tensor, larger, listed, product

# The slope of the cubic kernel, which the standard takes from PyTorch.
_CUBIC = -0.75


@lowering("GridSample")
def _grid_sample(call: Call) -> list[Tensor] | None:
    """A weighted sum of the pixels around each point."""
    if not call.mode.training:
        return None
    x, grid = call.inputs
    (rows, channels), lengths, points = x.shape[:2], x.shape[2:], product(grid.shape[1:-1])
    columns = grid.cast(x.dtype).reshape([rows, points, len(lengths)]).transpose(0, 2, 1)
    # The grid lists the last axis first.
    positions = columns.split(1, [1] * len(lengths))[::-1]
    taps = [_taps(call, *pair) for pair in zip(positions, lengths, strict=True)]
    pixels, terms = x.reshape([rows, channels, product(lengths)]), []
    for corner in combinations(*taps):
        place = corner[0][0]
        for (index, _), length in zip(corner[1:], lengths[1:], strict=True):
            place = place * length + index
        found = pixels.op("GatherElements", place.expand([rows, channels, points]), axis=2)
        terms.append(found * reduce(mul, (weight for _, weight in corner)))
    return [reduce(add, terms).reshape([rows, channels, *grid.shape[1:-1]])]


def _taps(call: Call, position: Tensor, length: Dim) -> list[tuple[Tensor, Tensor]]:
    """The index and weight of each pixel that a position from -1 to 1 reads along one axis."""
    aligned = call["align_corners"]
    at = (position + 1) * 0.5 * (length - 1) if aligned else (position + 1) * 0.5 * length - 0.5
    first = at.op("Round" if call["mode"] == "nearest" else "Floor").detach()
    t, taps = at - first, []
    if call["mode"] == "cubic":
        weights = {-1: _far(t + 1), 0: _near(t), 1: _near(1 - t), 2: _far(2 - t)}
    else:
        weights = {0: 1 - t, 1: t} if call["mode"] == "linear" else {0: t * 0 + 1}
    for offset, weight in weights.items():
        index = first.cast(np.int64) + offset
        if call["padding_mode"] == "reflection":
            period = larger(2 * (length - aligned), 1)
            index = index.op("Mod", period)
            index = (index < length).where(index, -index + (period + (aligned - 1)))
        elif call["padding_mode"] == "zeros":
            weight = weight.masked((index >= 0) & (index < length))
        taps.append((index.op("Clip", 0, length - 1), weight))
    return taps


def _near(t: Tensor) -> Tensor:
    return (t * (_CUBIC + 2) - (_CUBIC + 3)) * t * t + 1


def _far(t: Tensor) -> Tensor:
    return (((t - 5) * t + 8) * t - 4) * _CUBIC


@rule("Col2Im")
def _col2im(node: Node, grad: Tensor) -> Gradients:
    lengths, kernel = listed(node.inputs[1]), listed(node.inputs[2])
    if lengths is None or kernel is None:
        raise ShapeError("The image_shape and block_shape of a Col2Im must follow from shapes.")
    if len(kernel) != 2 and max(node["dilations"] or [1]) > 1:
        raise UnsupportedOperatorError("The runtime's Col2Im is wrong with dilations, but in 2-D.")
    columns, window = padded(grad, stated_window(node, lengths, kernel))
    # Each spatial axis becomes two, the steps and the kernel, and the kernels then go first.
    for axis, slide in reversed(list(enumerate(window, 2))):
        columns = columns.op("Gather", slide.taps(node.graph), axis=axis)
    order = [0, 1, *range(3, columns.rank, 2), *range(2, columns.rank, 2)]
    return (columns.transpose(*order).reshape(node.inputs[0].shape),)


@lowering("MaxUnpool")
def _max_unpool(call: Call) -> list[Tensor]:
    x, places = call.inputs[:2]
    window = stated_window(call, x.shape[2:], call["kernel_shape"])
    usual = [
        *x.shape[:2],
        *((s.length - 1) * s.stride + s.span - s.before - s.after for s in window),
    ]
    if (shape := usual if call.input(2) is None else listed(call.input(2))) is None:
        raise ShapeError("The output_shape of a MaxUnpool must follow from shapes.")
    flat, order, size = places.reshape([x.size]), x.graph.arange(x.size), product(shape)
    # Where windows overlap, several values name one place, and the last is written.
    writers = x.graph.full([size], 0, np.int64).op("ScatterElements", flat, order)
    written = x.reshape([x.size]).masked(writers.op("Gather", flat).equals(order))
    return [add_at([size], flat, written, 0).reshape(shape)]
