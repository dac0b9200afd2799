"""Pooling. Lowerings resolve `ceil_mode` and `auto_pad`, on which runtimes disagree."""

import math

import numpy as np

from ortdata._autodiff.rules.composite import differentiable
from ortdata._autodiff.rules.convolution import convolve, spread
from ortdata._autodiff.rules.gathering import fresh_zeros
from ortdata._autodiff.rules.resampling import resampled
from ortdata._autodiff.rules.table import Call, Gradients, lowering, rule
from ortdata._autodiff.rules.windows import (
    Slide,
    Window,
    attributes_of,
    numbers_of,
    output_lengths,
    padded,
    window_of,
)
from ortdata._ir import Node, Tensor, product


@lowering("MaxPool")
def _lower_max_pool(call: Call) -> list[Tensor] | None:
    x = call.inputs[0]
    if call.n_outputs > 1 or not x.is_float:
        return None
    window = _window(call)
    # ReLU commutes with the maximum, and costs less on the smaller side.
    relu = x.made_by("Relu")
    (y,) = differentiable(
        "LargestInWindow",
        [relu.inputs[0] if relu else x],
        {"window": numbers_of(window)},
        lambda x: [_max_pool(x, window, with_places=call.mode.training)],
        saved=[(x.dtype, [*x.shape[:2], *output_lengths("MaxPool", window)])],
    )
    return [y.op("Relu") if relu else y]


@rule("MaxPool")
def _max_pool_gradient(node: Node, grad: Tensor, _: None = None) -> Gradients:
    x, graph = node.inputs[0], node.graph
    attributes = node.attributes | {"storage_order": 0}
    types = [(x.dtype, grad.shape), (np.dtype(np.int64), grad.shape)]
    is_plain = len(node.outputs) > 1 and not node["storage_order"]
    places = (
        node.outputs if is_plain else graph.add_node("MaxPool", [x], attributes, types=types)
    )[1]
    overlaps = any(slide.span > slide.stride for slide in _window(node))
    flat = fresh_zeros([x.size], x.dtype, places).op(
        "ScatterElements",
        places.reshape([-1]),
        grad.reshape([-1]),
        reduction="add" if overlaps else "none",
    )
    return (flat.reshape(x.shape),)


@lowering("AveragePool")
def _lower_average_pool(call: Call) -> list[Tensor]:
    x, window = call.inputs[0], _window(call)
    if not _fits_attributes(window) or any(slide.dilation > 1 for slide in window):
        return [_window_sums(x, window) / _counts(call)]
    lengths = output_lengths(call.op, window)
    attributes = attributes_of(window) | {"count_include_pad": 1}

    def expand(x: Tensor) -> Tensor:
        planes = _as_one_channel(x)
        shapes = [[*planes.shape[:2], *lengths]]
        (means,) = x.graph.add_node("AveragePool", [planes], attributes, shapes)
        return means.reshape([*x.shape[:2], *lengths])

    means = resampled(x, [["mean", *numbers_of([slide])] for slide in window], expand)
    return [means * (math.prod(call["kernel_shape"]) / _counts(call))]


@rule("AveragePool")
def _average_pool(node: Node, grad: Tensor) -> Gradients:
    x, window = node.inputs[0], _window(node)
    shares = spread(_as_one_channel(grad / _counts(node)), _ones(x, window), window)
    return (shares.reshape(x.shape),)


@lowering("LpPool")
def _lp_pool(call: Call) -> list[Tensor]:
    return [_window_sums(abs(call.inputs[0]) ** call["p"], _window(call)) ** (1 / call["p"])]


@lowering("GlobalAveragePool")
def _global_average_pool(call: Call) -> list[Tensor]:
    x = call.inputs[0]
    return [x.mean(range(2, x.rank), keepdims=True)]


@lowering("GlobalMaxPool")
def _global_max_pool(call: Call) -> list[Tensor]:
    x = call.inputs[0]
    flat = x.reshape([*x.shape[:2], product(x.shape[2:])])
    largest = flat.op("GatherElements", flat.op("ArgMax", axis=2), axis=2)
    return [largest.reshape([*x.shape[:2], *[1] * (x.rank - 2)])]


@lowering("GlobalLpPool")
def _global_lp_pool(call: Call) -> list[Tensor]:
    x = call.inputs[0]
    return [(abs(x) ** call["p"]).sum(range(2, x.rank), keepdims=True) ** (1 / call["p"])]


@lowering("LRN")
def _local_response_normalization(call: Call) -> list[Tensor]:
    x, size = call.inputs[0], call["size"]
    squares = (x * x).reshape([x.shape[0], 1, x.shape[1], product(x.shape[2:])])
    across = Slide(x.shape[1], size, 1, 1, (size - 1) // 2, size // 2)
    sums = _window_sums(squares, [across, Slide(squares.shape[3], 1, 1, 1)]).reshape(x.shape)
    return [x * (sums * (call["alpha"] / size) + call["bias"]) ** -call["beta"]]


def _window(node: Node | Call) -> list[Slide]:
    window = window_of(node, node["kernel_shape"])
    rounds_up = node["ceil_mode"] and not node["auto_pad"].startswith("SAME")
    return [slide.rounded_up() for slide in window] if rounds_up else window


def _fits_attributes(window: Window) -> bool:
    return all(
        isinstance(pad, int) and pad < slide.kernel
        for slide in window
        for pad in (slide.before, slide.after)
    )


def _max_pool(x: Tensor, window: Window, with_places: bool) -> Tensor:
    shape = [*x.shape[:2], *output_lengths("MaxPool", window)]
    if not _fits_attributes(window):
        x, window = padded(x, window, -np.inf)
    types = [(x.dtype, shape), (np.dtype(np.int64), shape)]
    types = types if with_places else types[:1]
    return x.graph.add_node("MaxPool", [x], attributes_of(window), types=types)[0]


def _window_sums(x: Tensor, window: Window) -> Tensor:
    sums = convolve(_as_one_channel(x), _ones(x, window), window)
    return sums.reshape([*x.shape[:2], *sums.shape[2:]])


def _as_one_channel(x: Tensor) -> Tensor:
    return x.reshape([x.shape[0] * x.shape[1], 1, *x.shape[2:]])


def _ones(x: Tensor, window: Window) -> Tensor:
    return x.graph.constant(np.ones([1, 1, *(slide.kernel for slide in window)]), x.dtype)


def _counts(node: Node | Call) -> Tensor:
    """The divisor of each window of an AveragePool. What `ceil_mode` adds is never counted."""
    x = node.inputs[0]
    counts = x.graph.constant(1, x.dtype)
    pairs = zip(window_of(node, node["kernel_shape"]), _window(node), strict=True)
    for axis, (stated, slide) in enumerate(pairs, 2):
        before, after = (stated.before, stated.after) if node["count_include_pad"] else (0, 0)
        if (before, after) == (slide.before, slide.after):
            counts = counts * slide.kernel
        else:
            taps = slide.taps(x.graph)
            inside = ((taps >= -before) & (taps < slide.length + after)).cast(x.dtype)
            counts = counts * inside.sum(1).reshape([slide.steps, *[1] * (x.rank - axis - 1)])
    return counts
