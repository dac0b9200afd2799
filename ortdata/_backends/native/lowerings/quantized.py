"""Quantized weights, and the rounding of what they multiply."""

from dataclasses import dataclass

import numpy as np

from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Strided
from ortdata._backends.native.table import kernel
from ortdata._ir import Node

_SINGLE = frozenset([np.dtype(np.float32)])


@dataclass(frozen=True)
class Quantized(Strided):
    """A matrix of floats, or its transpose, whose buffer holds only their integers."""

    # What the library's `QuantizedArgument` reads.
    arguments: tuple[object, ...]

    @property
    def is_transposed(self) -> bool:
        return self.strides[-1] != 1


@kernel("Dequantize", "DequantizeInReader", types=_SINGLE)
def _dequantize(
    assembler: Assembler, node: Node, words: Strided, scales: Strided, zeros: Strided
) -> list[Strided]:
    shape, zeros = node.output.shape, assembler.broadcast(zeros, scales.shape)
    settings = (node[name] for name in ("bits", "mask", "flip", "rows", "shift"))
    arguments = (words, scales, zeros, *shape, *settings)
    if node.op == "DequantizeInReader":
        return [Quantized(words.buffer, 0, shape, (0, 1), arguments)]
    out = assembler.empty(np.float32, shape)
    assembler.call("dequantize", *arguments, out)
    return [out]


@kernel("RoundToInt8", types=_SINGLE)
def _round_to_int8(assembler: Assembler, node: Node, x: Strided) -> list[Strided]:
    blocks = assembler.reshape(assembler.dense(x), [x.size // node["block"], node["block"]])
    out = assembler.empty(x.dtype, blocks.shape)
    assembler.call("round_to_int8", blocks, out)
    return [assembler.reshape(out, x.shape)]
