"""Fourier transforms. The last axis holds a real part, and perhaps an imaginary one."""

import numpy as np

from ortdata._autodiff.rules.gathering import padded
from ortdata._autodiff.rules.table import Call, Gradients, lowering, rule
from ortdata._ir import Dim, Node, ShapeError, Tensor, listed


@rule("DFT")
def _dft(node: Node, grad: Tensor) -> Gradients:
    """The transform is linear, and its adjoint is the transform the other way."""
    x, inverse = node.inputs[0], node["inverse"]
    axis = _stated(node.input(2), -2, "axis of a DFT") % x.rank
    gives_reals = inverse and node["onesided"]
    usual = 2 * (x.shape[axis] - 1) if gives_reals else x.shape[axis]
    n = _stated(node.input(1), usual, "dft_length of a DFT")
    whole = _resized(_resized(grad, axis, n), x.rank - 1, 2)
    back = whole.op("DFT", None, x.graph.constant(axis, np.int64), inverse=1 - inverse)
    back = back.assuming(whole.shape) / n if inverse else back.assuming(whole.shape) * n
    if gives_reals:
        # Each frequency also stands for its mirror image, but for the lowest and the highest.
        places = x.graph.arange(n // 2 + 1)
        counts = ((places > 0) & (places * 2 < n)).cast(x.dtype) + 1
        back = _resized(back, axis, n // 2 + 1) * counts.reshape([-1] + [1] * (x.rank - axis - 1))
    return (_resized(_resized(back, axis, x.shape[axis]), x.rank - 1, x.shape[-1]),)


@lowering("STFT")
def _stft(call: Call) -> list[Tensor] | None:
    if not call.mode.training:
        return None
    signal, window, graph = call.inputs[0], call.input(2), call.graph
    signal = signal.unsqueeze(2) if signal.rank == 2 else signal
    step = _stated(call.inputs[1], 1, "frame_step of an STFT")
    usual = signal.shape[1] if window is None else window.size
    size = _stated(call.input(3), usual, "frame_length of an STFT")
    starts = graph.arange((signal.shape[1] + (step - size)) // step) * step
    frames = signal.op("Gather", starts.unsqueeze(1) + graph.arange(size), axis=1)
    frames = frames if window is None else frames * window.unsqueeze(1)
    spectra = frames.op("DFT", None, graph.constant(2, np.int64), onesided=call["onesided"])
    return [spectra.assuming([*frames.shape[:2], size // 2 + 1 if call["onesided"] else size, 2])]


def _stated(number: Tensor | None, default: Dim, what: str) -> Dim:
    if number is None:
        return default
    if (values := listed(number)) is None:
        raise ShapeError(f"The {what} must follow from shapes and constants.")
    return values[0]


def _resized(x: Tensor, axis: int, length: Dim) -> Tensor:
    """Cut, or extended with zeros."""
    shape = [*x.shape[:axis], length, *x.shape[axis + 1 :]]
    return padded(x, axis, 0, length - x.shape[axis]).assuming(shape)
