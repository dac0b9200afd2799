"""Where the sliding window of a convolution or a pooling lies on its input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ortdata._autodiff.rules.table import Call
from ortdata._ir import Dim, Graph, Node, Shape, ShapeError, Tensor, is_static, larger


@dataclass(frozen=True)
class Slide:
    """One spatial axis: its length, the window, and the padding on either side."""

    length: Dim
    kernel: int
    stride: int
    dilation: int
    before: Dim = 0
    after: Dim = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def steps(self) -> Dim:
        # The constants are added first, so that equal lengths compare equal.
        return (self.length + (self.before + self.after + self.stride - self.span)) // self.stride

    def taps(self, graph: Graph) -> Tensor:
        """The position that each step reads at each place in the kernel: (steps, kernel)."""
        starts = graph.arange(self.steps) * self.stride - self.before
        return starts.unsqueeze(1) + np.arange(self.kernel) * self.dilation

    def with_padding(self, total: Dim, auto_pad: str) -> Self:
        half = total // 2
        before = half if auto_pad == "SAME_UPPER" else total - half
        return replace(self, before=before, after=total - before)

    def rounded_up(self) -> Self:
        """As under `ceil_mode`: a last window may hang over, if it starts before the padding."""
        if not isinstance(self.after, int):
            return self
        return replace(self, after=min(self.after + self.stride - 1, self.span - 1))


Window = Sequence[Slide]


def stated_window(node: Node | Call, lengths: Shape, kernel: Sequence[Any]) -> list[Slide]:
    """The window by the node's attributes, without regard to `auto_pad`."""
    rank = len(lengths)
    if len(kernel) != rank or not is_static(list(kernel)):
        raise ShapeError(
            f"{node.op} has a kernel of shape {tuple(kernel)} for spatial axes {lengths}. "
            "It needs a fixed length for each axis that follows the batch and the channels."
        )
    strides, dilations = (node[name] or [1] * rank for name in ("strides", "dilations"))
    pads = node["pads"] or [0] * 2 * rank
    columns = zip(lengths, kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [Slide(*column) for column in columns]


def window_of(node: Node | Call, kernel: Sequence[Dim]) -> list[Slide]:
    """The window that slides over the node's first input."""
    lengths = node.inputs[0].shape[2:]
    window = stated_window(node, lengths, kernel)
    if node["auto_pad"].startswith("SAME"):
        return [s.with_padding(_same_padding(s), node["auto_pad"]) for s in window]
    return window


def output_lengths(op: str, window: Window) -> list[Dim]:
    steps = [slide.steps for slide in window]
    if any(isinstance(count, int) and count < 1 for count in steps):
        raise ShapeError(
            f"{op} has a window of {tuple(s.span for s in window)}, which does not fit into "
            f"spatial axes of {tuple(s.length for s in window)}. Use larger inputs."
        )
    return steps


def pads_of(window: Window) -> list[Dim]:
    return [*(slide.before for slide in window), *(slide.after for slide in window)]


def numbers_of(window: Window) -> list[Dim]:
    """As a composite's attribute."""
    return [n for s in window for n in (s.kernel, s.stride, s.dilation, s.before, s.after)]


def attributes_of(window: Window) -> dict[str, Any]:
    return {
        "kernel_shape": [slide.kernel for slide in window],
        "strides": [slide.stride for slide in window],
        "dilations": [slide.dilation for slide in window],
        "pads": pads_of(window),
    }


def padded(x: Tensor, window: Window, value: float = 0) -> tuple[Tensor, list[Slide]]:
    """The input with its padding made explicit, and the window over that."""
    bare = [replace(s, length=s.length + (s.before + s.after), before=0, after=0) for s in window]
    if any(pads := pads_of(window)):
        shape = [*x.shape[:2], *(s.length for s in bare)]
        x = x.op("Pad", pads, value, range(2, x.rank)).assuming(shape)
    return x, bare


def _same_padding(slide: Slide) -> Dim:
    if slide.stride == 1:
        return slide.span - 1
    last_start = (slide.length - 1) // slide.stride * slide.stride
    return larger(last_start + slide.span - slide.length, 0)
