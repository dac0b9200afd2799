"""Dropout and the random operators, as functions of the seed, the batch's counter and the node.

The runtime's own generator starts again with each session, which would break an exact resume.
Outside training there is no counter, and the runtime samples as the file says.
"""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import helper

from ortdata._autodiff.rules.table import Call, lowering
from ortdata._ir import Dim, Shape, Tensor, product, unaliased

_WORD = 2**32


@lowering("Dropout")
def _dropout(call: Call) -> list[Tensor]:
    x, ratio, training = call.inputs[0], call.input(1), call.input(2)
    ratio = call.graph.constant(0.5) if ratio is None else ratio.reshape([]).cast(np.float64)
    if training is None or training.scalar is False or ratio.scalar == 0 or not call.mode.is_seeded:
        return [x, call.graph.full(x.shape, True, bool)]
    ratio = ratio.masked(training.reshape([]))
    threshold = (ratio * _WORD - _WORD / 2).minimum(_WORD / 2 - 1).cast(np.int32)
    keep = _odd_words(call, x.shape) > threshold
    scale = 1 / (1 - ratio + ratio.equals(1).cast(np.float64))
    return [x * (keep.cast(x.dtype) * scale.cast(x.dtype).detach()), keep]


class DropoutMask(NamedTuple):
    """An element is kept, and scaled, where the product of two words is over the threshold."""

    # Each broadcasts to the tensor. The first is the same along its last axis.
    words: Sequence[Tensor]
    threshold: int
    scale: float


def before_dropout(y: Tensor) -> tuple[Tensor, DropoutMask | None]:
    """The input and the mask of the Dropout that gave y, if one with a fixed ratio did."""
    nodes, x = [], y
    for op, place in [("Mul", 1), ("Mul", 0), ("Cast", 0), ("Greater", 0)]:
        if (node := x.made_by(op)) is None:
            return y, None
        nodes.append(node)
        x = node.inputs[place]
    source, scale, threshold = nodes[0].inputs[0], nodes[1].inputs[1], nodes[3].inputs[1]
    words = (flat.inputs[0] if (flat := x.made_by("Reshape")) else x).made_by("Mul")
    if not words or x.dtype != np.int32 or not source.known_shape == x.known_shape == y.shape:
        return y, None
    cut, numbers = _cut(y.shape), (threshold.scalar, unaliased(scale).scalar)
    shapes = [(*y.shape[:cut], *[1] * (y.rank - cut)), (*[1] * cut, *y.shape[cut:])]
    flat_shapes = [(product(shapes[0]), 1), (1, product(shapes[1]))]
    if None in numbers or [each.known_shape for each in words.inputs] != flat_shapes:
        return y, None
    return source, DropoutMask(list(map(Tensor.reshape, words.inputs, shapes)), *numbers)


@lowering("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def _noise(call: Call) -> list[Tensor]:
    if not call.mode.is_seeded:
        return _by_runtime(call)
    shape = call.inputs[0].shape if call.inputs else tuple(call["shape"])
    uniform = _uniform(call, shape)
    if "Uniform" in call.op:
        return [_typed(call, uniform) * (call["high"] - call["low"]) + call["low"]]
    # The Box-Muller transform.
    normal = (uniform.log() * -2).sqrt() * (_uniform(call, shape, " angle") * (2 * np.pi)).op("Cos")
    return [_typed(call, normal) * call["scale"] + call["mean"]]


@lowering("Bernoulli")
def _bernoulli(call: Call) -> list[Tensor]:
    if not call.mode.is_seeded:
        return _by_runtime(call)
    p = call.inputs[0]
    return [_typed(call, _uniform(call, p.shape).cast(p.dtype) < p)]


@lowering("Multinomial")
def _multinomial(call: Call) -> list[Tensor]:
    """The class whose logit is largest under Gumbel noise."""
    if not call.mode.is_seeded:
        return _by_runtime(call)
    logits = call.inputs[0]
    uniform = _uniform(call, (logits.shape[0], call["sample_size"], logits.shape[1]))
    noisy = logits.unsqueeze(1) - (-uniform.log()).log().cast(logits.dtype)
    return [_typed(call, noisy.op("ArgMax", axis=2, keepdims=0))]


def _by_runtime(call: Call) -> list[Tensor]:
    return [call.graph.op(call.op, *call.inputs, **call.attributes).detach()]


def _typed(call: Call, x: Tensor) -> Tensor:
    stated = call["dtype"]
    return x.cast(helper.tensor_dtype_to_np_dtype(stated) if stated else call.inputs[0].dtype)


def _uniform(call: Call, shape: Shape, stream: str = "") -> Tensor:
    """In float32, and never 0 or 1."""
    steps = (_words(call, product(shape), stream) / 2**9).cast(np.float32)
    return ((steps + 0.5) * 2.0**-23).reshape(shape)


def _odd_words(call: Call, shape: Shape) -> Tensor:
    """Uniform odd int32: the product of a word for each row and one for each column.

    That costs one pass over the tensor, where hashing each element takes ten.
    """
    cut = _cut(shape)
    rows, columns = product(shape[:cut]), product(shape[cut:])
    words = _words(call, rows + columns).op("BitwiseOr", 1).cast(np.int32)
    by_row, by_column = words.slice(0, 0, rows), words.slice(0, rows, rows + columns)
    return (by_row.reshape([rows, 1]) * by_column.reshape([1, columns])).reshape(shape)


def _cut(shape: Shape) -> int:
    """By the rank alone, so that static and dynamic shapes get the same mask."""
    return (len(shape) + 1) // 2


def _words(call: Call, count: Dim, stream: str = "") -> Tensor:
    """So many uniform 32-bit words, held in int64."""
    assert call.mode.counter is not None
    digest = hashlib.sha256(f"{call.mode.seed} {call.index}{stream}".encode()).digest()
    start, stride = struct.unpack("<2I", digest[:8])
    places = _low_word(call.graph.arange(count) * (stride >> 1 | 1) + start)
    counter = call.mode.counter.cast(np.int64)
    key = _mix(_low_word(counter).op("BitwiseXor", _mix(counter / _WORD)))
    return _mix(places.op("BitwiseXor", key))


def _mix(word: Tensor) -> Tensor:
    """A bijection of 32-bit words held in int64. The constants are from hash-prospector."""
    for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        word = _low_word(word.op("BitwiseXor", word / 2**shift) * multiplier)
    return word.op("BitwiseXor", word / 2**15)


def _low_word(x: Tensor) -> Tensor:
    return x.op("BitwiseAnd", _WORD - 1)
