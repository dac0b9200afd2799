"""Convolutions. Conv and ConvTranspose are each other's adjoint, so they share three functions."""

from dataclasses import replace

from ortdata._autodiff.rules.channel_sums import channel_sums, kernel_gradient
from ortdata._autodiff.rules.slicing import spatial_padding
from ortdata._autodiff.rules.table import Call, Gradients, lowering, rule
from ortdata._autodiff.rules.windows import (
    Slide,
    Window,
    attributes_of,
    numbers_of,
    output_lengths,
    padded,
    pads_of,
    stated_window,
    window_of,
)
from ortdata._ir import Dim, Node, ShapeError, Tensor, is_static, larger, may_equal

# With up to so many filters for each channel, it is quicker to repeat the channel for each.
_FEW_FILTERS = 8


@lowering("Conv")
def _lower_conv(call: Call) -> list[Tensor]:
    x, w = call.inputs[:2]
    _check_channels(call, w.shape[1] * call["group"])
    x, window = _without_pad(x, window_of(call, w.shape[2:]))
    groups, filters = call["group"], w.shape[0]
    if (
        w.shape[1] == 1
        and isinstance(filters, int)
        and 1 < groups < filters <= _FEW_FILTERS * groups
    ):
        copies = x.unsqueeze(2).expand([*x.shape[:2], filters // groups, *x.shape[2:]])
        x, groups = copies.reshape([x.shape[0], filters, *x.shape[2:]]), filters
    return [convolve(x, w, window, groups, call.input(2))]


def _without_pad(x: Tensor, window: Window) -> tuple[Tensor, Window]:
    """Zeros that a Pad has put around x become the window's own padding, and are never written."""
    pad = x.made_by("Pad")
    if not pad or pad["mode"] != "constant" or pad.inputs[0].known_shape is None:
        return x, window
    value, pairs = pad.input(2), spatial_padding(pad)
    if not pairs or (value is not None and value.scalar != 0):
        return x, window
    columns = zip(window, pad.inputs[0].shape[2:], pairs, strict=True)
    return pad.inputs[0], [
        replace(slide, length=length, before=slide.before + before, after=slide.after + after)
        for slide, length, (before, after) in columns
    ]


@rule("Conv")
def _conv(node: Node, grad: Tensor) -> Gradients:
    x, w = node.inputs[:2]
    window, groups = window_of(node, w.shape[2:]), node["group"]
    settings = {"groups": groups, "window": numbers_of(window)}
    expansion = [spread(grad, w, window, groups)]
    (grad_x,) = node.graph.composite("ConvInputGradient", [w, grad], settings, expansion)
    return grad_x, kernel_gradient(x, grad, window, groups), channel_sums(grad)


@lowering("ConvTranspose")
def _lower_conv_transpose(call: Call) -> list[Tensor]:
    x, w = call.inputs[:2]
    _check_channels(call, w.shape[0])
    window = _transposed_window(call)
    apply = _spread_exactly if is_static(pads_of(window)) else spread
    return [apply(x, w, window, call["group"], call.input(2))]


@rule("ConvTranspose")
def _conv_transpose(node: Node, grad: Tensor) -> Gradients:
    x, w = node.inputs[:2]
    window, groups = _transposed_window(node), node["group"]
    grad_x = convolve(grad, w, window, groups)
    return grad_x, kernel_gradient(grad, x, window, groups), channel_sums(grad)


def convolve(
    x: Tensor, w: Tensor, window: Window, groups: int = 1, bias: Tensor | None = None
) -> Tensor:
    shape = [x.shape[0], w.shape[0], *output_lengths("Conv", window)]
    if not all(isinstance(pad, int) and pad >= 0 for pad in pads_of(window)):
        x, window = padded(x, window)
    attributes = attributes_of(window) | {"group": groups}
    return x.graph.add_node("Conv", [x, w, bias], attributes, [shape])[0]


def spread(
    y: Tensor, w: Tensor, window: Window, groups: int = 1, bias: Tensor | None = None
) -> Tensor:
    """The adjoint of `convolve` in its input."""
    covering = [_covering(slide) for slide in window]
    x = _spread_exactly(y, w, covering, groups, bias)
    for axis, (made, wanted) in enumerate(zip(covering, window, strict=True), 2):
        if made.length != wanted.length:
            start = wanted.before - made.before
            x = x.slice(axis, start, start + wanted.length)
    return x.assuming([*x.shape[:2], *(slide.length for slide in window)])


def _covering(slide: Slide) -> Slide:
    """A slide with fixed padding, whose last step ends with it, and which covers the given one."""
    reach = (slide.steps - 1) * slide.stride + slide.span
    if is_static([slide.length, slide.before, slide.after]):
        return replace(slide, after=reach - slide.before - slide.length)
    before, after = (slide.before, slide.after) if is_static(pads_of([slide])) else (0, 0)
    if slide.stride == 1 and after == slide.after:
        return slide
    # Up to `stride - 1` positions may follow the last step.
    after -= slide.stride - 1
    return replace(slide, length=reach - before - after, before=before, after=after)


def _spread_exactly(
    y: Tensor, w: Tensor, window: Window, groups: int, bias: Tensor | None
) -> Tensor:
    attributes = attributes_of([replace(s, after=larger(s.after, 0)) for s in window])
    attributes |= {"group": groups, "output_padding": [larger(-s.after, 0) for s in window]}
    shape = [y.shape[0], w.shape[1] * groups, *(slide.length for slide in window)]
    return y.graph.add_node("ConvTranspose", [y, w, bias], attributes, [shape])[0]


def _transposed_window(node: Node | Call) -> list[Slide]:
    """The window of the convolution that takes a ConvTranspose's output back to its input."""
    x, w = node.inputs[:2]
    window = stated_window(node, x.shape[2:], w.shape[2:])
    extras = node["output_padding"] or [0] * len(window)
    lengths = (node["output_shape"] or [None] * len(window))[-len(window) :]
    columns = zip(window, extras, lengths, strict=True)
    return [_transposed(*column, node["auto_pad"]) for column in columns]


def _transposed(slide: Slide, extra: int, length: Dim | None, auto_pad: str) -> Slide:
    strided, rest = slide.length * slide.stride, slide.span - slide.stride
    if length is not None:
        before = slide.with_padding(larger(strided + (rest + extra - length), 0), auto_pad).before
        return replace(slide, length=length, before=before, after=strided + rest - before - length)
    if auto_pad.startswith("SAME"):
        slide = slide.with_padding(max(rest + extra, 0), auto_pad)
    after = slide.after - extra
    return replace(slide, length=strided + (rest - slide.before - after), after=after)


def _check_channels(call: Call, wanted: Dim) -> None:
    x, w = call.inputs[:2]
    if x.rank != w.rank or not may_equal(x.shape[1:2], (wanted,)):
        raise ShapeError(
            f"{call.op} has an input of shape {x.shape}, but its weights of shape {w.shape} need "
            f"{w.rank} axes, with {wanted} channels on the second. Put the channels first."
        )
