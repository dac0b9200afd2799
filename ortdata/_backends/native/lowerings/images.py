"""What the kernels for images share: their channels lie last in memory, as a matter of strides."""

from collections.abc import Sequence
from math import inf
from typing import Any

from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Strided, channels_last
from ortdata._ir import Dim, Node, product


def new_images(assembler: Assembler, dtype: Any, shape: Sequence[Dim]) -> Strided:
    return assembler.empty(dtype, shape, channels_last(len(shape)))


def as_images(assembler: Assembler, x: Strided) -> Strided:
    """x where it lies, if its pixels are evenly spaced rows of channels, and otherwise a copy."""
    moved = x.transposed(channels_last(x.rank))
    rows = moved.reshaped([product(moved.shape[:-1]), x.shape[1]])
    if rows is not None and (x.shape[1] == 1 or rows.strides[1] == 1):
        return x
    return assembler.dense(moved).transposed([0, x.rank - 1, *range(1, x.rank - 1)])


def epilogue(assembler: Assembler, node: Node, joined: Sequence[Strided | None] = ()) -> list[Any]:
    """The arguments for what `fuse_epilogues` has joined to the node."""
    scale, shift, residual = [*joined, None, None, None][:3]
    vectors = (x and assembler.dense(x) for x in (scale, shift))
    residual = residual and as_images(assembler, residual)
    return [*vectors, residual, *node.attributes.get("clip", (-inf, inf))]
