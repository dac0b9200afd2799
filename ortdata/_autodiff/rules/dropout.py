"""Dropout, with masks that depend only on the seed, the batch's draw and the node.

The runtime's own generator starts again with each session, which would break an exact resume.
Here each row and each column gets a hashed odd word, and an element's random number is their
product modulo 2**32. That costs one pass over the tensor, where hashing each element takes ten.
"""

import hashlib
import struct

import numpy as np

from ortdata._autodiff.rules.table import Call, lowering
from ortdata._ir import Shape, Tensor, product

_WORD = 2**32


@lowering("Dropout")
def _dropout(call: Call) -> list[Tensor]:
    x, ratio, training = call.inputs[0], call.input(1), call.input(2)
    draw = call.mode.draw if call.mode.training else None
    ratio = call.graph.constant(0.5) if ratio is None else ratio.reshape([]).cast(np.float64)
    if training is None or training.scalar is False or ratio.scalar == 0 or draw is None:
        return [x, call.graph.full(x.shape, True, bool)]
    ratio = ratio.masked(training.reshape([]))
    threshold = (ratio * _WORD - _WORD / 2).minimum(_WORD / 2 - 1).cast(np.int32)
    keep = _random_words(x.shape, draw, f"{call.mode.seed} {call.index}") > threshold
    scale = 1 / (1 - ratio + ratio.equals(1).cast(np.float64))
    return [x * (keep.cast(x.dtype) * scale.cast(x.dtype).detach()), keep]


def _random_words(shape: Shape, draw: Tensor, stream: str) -> Tensor:
    """Uniform odd int32."""
    # The cut depends on the rank alone, so exact and dynamic graphs draw the same mask.
    cut = (len(shape) + 1) // 2
    rows, columns = product(shape[:cut]), product(shape[cut:])
    start, stride = struct.unpack("<2I", hashlib.sha256(stream.encode()).digest()[:8])
    counters = _low_word(draw.graph.arange(rows + columns) * (stride >> 1 | 1) + start)
    words = _mix(counters.op("BitwiseXor", _key(draw))).op("BitwiseOr", 1).cast(np.int32)
    by_row, by_column = words.slice(0, 0, rows), words.slice(0, rows, rows + columns)
    return (by_row.reshape([rows, 1]) * by_column.reshape([1, columns])).reshape(shape)


def _key(draw: Tensor) -> Tensor:
    whole = draw.cast(np.int64)
    return _mix(_low_word(whole).op("BitwiseXor", _mix(whole / _WORD)))


def _mix(word: Tensor) -> Tensor:
    """A bijection of 32-bit words held in int64. The constants are from hash-prospector."""
    for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        word = _low_word(word.op("BitwiseXor", word / 2**shift) * multiplier)
    return word.op("BitwiseXor", word / 2**15)


def _low_word(x: Tensor) -> Tensor:
    return x.op("BitwiseAnd", _WORD - 1)
