"""Sums over the batch and the spatial axes, which are the gradients of filters and biases."""

from collections.abc import Sequence

import numpy as np

from ortdata._autodiff.rules.windows import Window, numbers_of, padded
from ortdata._ir import Shape, Tensor, product

# A matrix product is slow with few columns, so inputs with fewer channels are stacked up to this.
_WIDE_ENOUGH = 48
# The same for copies in short runs.
_LONG_ENOUGH = 8
# From this length on, a product for each row is faster than multiplying first and then summing.
_LONG_ROW = 512


def channel_sums(x: Tensor) -> Tensor:
    return x.graph.composite("ChannelSums", [x], {}, [_sums(x)])[0]


def channel_dots(a: Tensor, b: Tensor) -> Tensor:
    """`channel_sums(a * b)`, for two tensors of one shape."""
    return a.graph.composite("ChannelSums", [a, b], {}, [_dots(a, b)])[0]


def _sums(x: Tensor) -> Tensor:
    return _row_sums(x.reshape([*x.shape[:2], product(x.shape[2:])])).sum(0)


def _dots(a: Tensor, b: Tensor) -> Tensor:
    planes, pixels = a.shape[0] * a.shape[1], product(a.shape[2:])
    if not isinstance(pixels, int) or pixels < _LONG_ROW or a.dtype != np.float32:
        return _sums(a * b)
    left, right = (x.reshape([planes, 1, pixels]) for x in (a, b))
    # Not a Reshape: the runtime has its fast kernel only for a transposed right side.
    (columns,) = a.graph.add_node("Transpose", [right], {"perm": [0, 2, 1]})
    return (left @ columns).reshape(a.shape[:2]).sum(0)


def kernel_gradient(x: Tensor, y: Tensor, window: Window, groups: int) -> Tensor:
    """The adjoint of a convolution from `x` to `y` in its weights."""
    settings, expansion = (
        {"groups": groups, "window": numbers_of(window)},
        [_by_places(x, y, window, groups)],
    )
    return x.graph.composite("ConvWeightGradient", [x, y], settings, expansion)[0]


def _by_places(x: Tensor, y: Tensor, window: Window, groups: int) -> Tensor:
    """A matrix product for each place in the kernel, with the slice of `x` which that place
    sees. Unfolding `x` as a whole is slower, and takes the kernel's size times its memory.
    """
    channels, filters, steps = x.shape[1], y.shape[1], y.shape[2:]
    kernel, count = [slide.kernel for slide in window], y.shape[0] * product(steps)
    first_axis = 1 if _prefers_batch_last(x, y, window) else 2
    order = (*range(1, x.rank), 0) if first_axis == 1 else (1, 0, *range(2, x.rank))
    x, window = padded(x.transpose(*order), window, first_axis=first_axis)
    views = [
        _seen_from(place, x, window, steps, first_axis).reshape(
            [groups, channels // groups, 1, count]
        )
        for place in np.ndindex(*kernel)
    ]
    rows = y.transpose(*order).reshape([groups, filters // groups, count])
    together = max(_WIDE_ENOUGH // channels, 1) if isinstance(channels, int) else 1
    parts = [
        _products(rows, x.graph.concat(views[start : start + together], 2))
        for start in range(0, len(views), together)
    ]
    return x.graph.concat(parts, 2).reshape([filters, channels // groups, *kernel])


def _prefers_batch_last(x: Tensor, y: Tensor, window: Window) -> bool:
    """Moving the batch there costs more than swapping it with the channels, but slices less."""
    rows, sliced, filters = x.shape[0], x.shape[1] * product([s.kernel for s in window]), y.shape[1]
    if isinstance(rows, int) and rows < _LONG_ENOUGH:
        return False
    return not (isinstance(sliced, int) and isinstance(filters, int) and sliced <= filters)


def _seen_from(
    place: Sequence[int], x: Tensor, window: Window, steps: Shape, first_axis: int
) -> Tensor:
    starts = [index * slide.dilation for index, slide in zip(place, window, strict=True)]
    strides = [slide.stride for slide in window]
    stops = [n * s + (start + 1 - s) for start, s, n in zip(starts, strides, steps, strict=True)]
    axes = range(first_axis, first_axis + len(window))
    view = x.op("Slice", starts, stops, axes, strides)
    return view.assuming([*x.shape[: axes.start], *steps, *x.shape[axes.stop :]])


def _products(rows: Tensor, views: Tensor) -> Tensor:
    """(groups, filters, n) by (groups, channels, places, n): (all filters, channels, places)."""
    groups, channels, places, count = views.shape
    views = views.reshape([groups, channels * places, count])
    if groups == 1:
        result = rows.squeeze(0).op("Gemm", views.squeeze(0), transB=1)
    elif channels * places == 1:
        result = _row_sums(rows * views)
    else:
        result = rows @ views.swap_last_axes()
    return result.reshape([groups * rows.shape[1], channels, places])


def _row_sums(x: Tensor) -> Tensor:
    """Over the last axis. A product with ones is up to three times as fast as ReduceSum."""
    if x.shape[-1] == 1:
        return x.squeeze(-1)
    rows = x.reshape([product(x.shape[:-1]), x.shape[-1]])
    ones = x.graph.full([1, x.shape[-1]], 1, x.dtype)
    return ones.op("Gemm", rows, transB=1).reshape(x.shape[:-1])
