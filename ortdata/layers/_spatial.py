"""Convolution and pooling, on ``(rows, channels, *lengths)`` with one to three lengths."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from ortdata._ir import Tensor
from ortdata._options import check_number
from ortdata.layers._layer import Layer, Parameters

Lengths = int | Sequence[int]


class _Spatial(Layer):
    def _dimensions(self, x: Tensor) -> int:
        self._require_rank(x, (3, 4, 5), "(rows, channels) and one to three more")
        return x.rank - 2

    def _per_axis(self, name: str, x: Tensor) -> list[int]:
        dimensions, value = self._dimensions(x), getattr(self, name)
        if not isinstance(value, Sequence):
            return [int(value)] * dimensions
        if len(value) != dimensions:
            raise ValueError(
                f"{self._title} has {name}={value}, but its input, of shape {x.shape}, has "
                f"{dimensions} axes after the channels."
            )
        return [int(length) for length in value]

    def _check_lengths(self, name: str, low: int) -> None:
        value = getattr(self, name)
        for length in value if isinstance(value, list | tuple) else [value]:
            check_number(name, length, low, whole=True)

    def _require_room(self, x: Tensor, spans: list[int], pads: list[int]) -> None:
        for length, span, *margins in zip(
            x.shape[2:], spans, pads, pads[len(spans) :], strict=False
        ):
            if isinstance(length, int) and length + sum(margins) < span:
                raise ValueError(
                    f"{self._title}'s window spans {tuple(spans)}, more than its input of shape "
                    f"{x.shape} holds. The channels come first, as in (rows, channels, height, "
                    "width)."
                )


@dataclass(frozen=True)
class Conv(_Spatial):
    """A convolution over the one to three axes after the channels, started as PyTorch starts it.

    Parameters
    ----------
    channels : int
        Of the output.
    kernel_size, stride, dilation : int, or one for each axis
    padding : int, one for each axis, or "same"
        The zeros on each side. "same" keeps the lengths, where the stride is 1.
    groups : int
    bias : bool
    """

    channels: int
    kernel_size: Lengths
    _: KW_ONLY
    stride: Lengths = 1
    padding: Lengths | Literal["same"] = 0
    dilation: Lengths = 1
    groups: int = 1
    bias: bool = True

    def __post_init__(self) -> None:
        check_number("channels", self.channels, 1, whole=True)
        check_number("groups", self.groups, 1, whole=True)
        for name in ("kernel_size", "stride", "dilation"):
            self._check_lengths(name, 1)
        if self.padding != "same":
            self._check_lengths("padding", 0)

    def _apply(self, x: Tensor, parameters: Parameters) -> Tensor:
        kernel, dilations = self._per_axis("kernel_size", x), self._per_axis("dilation", x)
        incoming = self._fixed_length(x, 1)
        if incoming % self.groups or self.channels % self.groups:
            raise ValueError(
                f"Conv has groups={self.groups}, which must divide both its {incoming} input "
                f"channels and its {self.channels} output channels."
            )
        spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
        if self.padding == "same":
            pads = [(span - 1) // 2 for span in spans] + [span // 2 for span in spans]
        else:
            pads = self._per_axis("padding", x) * 2
        self._require_room(x, spans, pads)
        shape = (self.channels, incoming // self.groups, *kernel)
        fan_in = math.prod(shape[1:])
        return x.op(
            "Conv",
            parameters.uniform("weight", shape, fan_in),
            parameters.uniform("bias", shape[:1], fan_in) if self.bias else None,
            kernel_shape=kernel,
            strides=self._per_axis("stride", x),
            pads=pads,
            dilations=dilations,
            group=self.groups,
        )


@dataclass(frozen=True)
class _Pool(_Spatial):
    kernel_size: Lengths
    _: KW_ONLY
    stride: Lengths | None = None
    padding: Lengths = 0

    def __post_init__(self) -> None:
        self._check_lengths("kernel_size", 1)
        self._check_lengths("padding", 0)
        if self.stride is not None:
            self._check_lengths("stride", 1)

    def _window(self, x: Tensor) -> dict[str, Any]:
        kernel, pads = self._per_axis("kernel_size", x), self._per_axis("padding", x)
        if any(pad >= size for pad, size in zip(pads, kernel, strict=True)):
            raise ValueError(f"padding is {self.padding}, but must be less than kernel_size.")
        self._require_room(x, kernel, pads * 2)
        strides = kernel if self.stride is None else self._per_axis("stride", x)
        return {"kernel_shape": kernel, "strides": strides, "pads": pads * 2}


@dataclass(frozen=True)
class MaxPool(_Pool):
    """The largest value in each window.

    Parameters
    ----------
    kernel_size : int, or one for each axis
    stride : int, or one for each axis, optional
        By default `kernel_size`.
    padding : int, or one for each axis
        On each side.
    """

    def _apply(self, x: Tensor, parameters: Parameters) -> Tensor:
        return x.op("MaxPool", **self._window(x))


@dataclass(frozen=True)
class AveragePool(_Pool):
    """The mean of each window, with padding as zeros.

    Parameters
    ----------
    kernel_size : int, or one for each axis
    stride : int, or one for each axis, optional
        By default `kernel_size`.
    padding : int, or one for each axis
        On each side.
    """

    def _apply(self, x: Tensor, parameters: Parameters) -> Tensor:
        return x.op("AveragePool", count_include_pad=1, **self._window(x))


@dataclass(frozen=True)
class GlobalAveragePool(_Spatial):
    """The mean of each channel, in shape ``(rows, channels)``."""

    def _apply(self, x: Tensor, parameters: Parameters) -> Tensor:
        return x.mean(range(2, 2 + self._dimensions(x)))


@dataclass(frozen=True)
class GlobalMaxPool(_Spatial):
    """The largest value of each channel, in shape ``(rows, channels)``."""

    def _apply(self, x: Tensor, parameters: Parameters) -> Tensor:
        return x.reduce("ReduceMax", range(2, 2 + self._dimensions(x)))
