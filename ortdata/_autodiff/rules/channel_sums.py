"""Sums over the batch and the spatial axes, which are the gradients of filters and biases."""

from collections.abc import Sequence

import numpy as np

from ortdata._autodiff.rules.windows import Window, numbers_of, padded
from ortdata._ir import Shape, Tensor, product

# A matmul is slow with few columns, so inputs with fewer channels are stacked up to this.
_WIDE_ENOUGH = 48


def channel_sums(x: Tensor) -> Tensor:
    return x.graph.composite("ChannelSums", [x], {}, [_sums(x)])[0]


def channel_dots(a: Tensor, b: Tensor) -> Tensor:
    """`channel_sums(a * b)`, for two tensors of one shape."""
    return a.graph.composite("ChannelSums", [a, b], {}, [_sums(a * b)])[0]


def _sums(x: Tensor) -> Tensor:
    return x.reshape([*x.shape[:2], product(x.shape[2:])]).sum(2).sum(0)


def kernel_gradient(x: Tensor, y: Tensor, window: Window, groups: int) -> Tensor:
    """The adjoint of a convolution from `x` to `y` in its weights."""
    settings = {"groups": groups, "window": numbers_of(window)}
    expansion = [_by_places(x, y, window, groups)]
    return x.graph.composite("ConvWeightGradient", [x, y], settings, expansion)[0]


def _by_places(x: Tensor, y: Tensor, window: Window, groups: int) -> Tensor:
    """A matmul for each place in the kernel, with the slice of `x` which that place sees.

    Unfolding `x` as a whole would take the kernel's size times its memory.
    """
    channels, filters, steps = x.shape[1], y.shape[1], y.shape[2:]
    kernel, count = [slide.kernel for slide in window], y.shape[0] * product(steps)
    order = (1, 0, *range(2, x.rank))
    x, window = padded(x.transpose(*order), window)
    views = [
        _seen_from(place, x, window, steps).reshape([groups, channels // groups, 1, count])
        for place in np.ndindex(*kernel)
    ]
    rows = y.transpose(*order).reshape([groups, filters // groups, count])
    together = max(_WIDE_ENOUGH // (channels or 1), 1) if isinstance(channels, int) else 1
    parts = [
        _matmuls(rows, x.graph.concat(views[start : start + together], 2))
        for start in range(0, len(views), together)
    ]
    return x.graph.concat(parts, 2).reshape([filters, channels // groups, *kernel])


def _seen_from(place: Sequence[int], x: Tensor, window: Window, steps: Shape) -> Tensor:
    starts = [index * slide.dilation for index, slide in zip(place, window, strict=True)]
    strides = [slide.stride for slide in window]
    stops = [n * s + (start + 1 - s) for start, s, n in zip(starts, strides, steps, strict=True)]
    return x.op("Slice", starts, stops, range(2, x.rank), strides).assuming([*x.shape[:2], *steps])


def _matmuls(rows: Tensor, views: Tensor) -> Tensor:
    """(groups, filters, n) by (groups, channels, places, n): (all filters, channels, places)."""
    groups, channels, places, count = views.shape
    views = views.reshape([groups, channels * places, count])
    if groups == 1:
        result = rows.squeeze(0).op("Gemm", views.squeeze(0), transB=1)
    else:
        result = rows @ views.swap_last_axes()
    return result.reshape([groups * rows.shape[1], channels, places])
