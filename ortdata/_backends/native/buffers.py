"""Buffers, and strided views of them. Transposing, slicing and broadcasting move no data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul
from typing import Self

import numpy as np

from ortdata._ir import Dim, Shape, Tensor, product, typical


@dataclass(eq=False)
class Buffer:
    """Contiguous memory: a region's input, its output, or part of its scratch."""

    dtype: np.dtype
    shape: Shape
    # What the runtime knows it as, if it lies outside the regions or leaves one.
    tensor: Tensor | None = None
    # The region that writes it, or None for the runtime. And the first that can read it.
    writer: int | None = None
    ready: int = 0


@dataclass(frozen=True)
class Strided:
    """A view of a buffer. The offset and the strides count elements."""

    buffer: Buffer
    offset: Dim
    shape: Shape
    strides: Shape

    @classmethod
    def whole(cls, buffer: Buffer) -> Self:
        return cls(buffer, 0, buffer.shape, dense_strides(buffer.shape))

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def is_dense(self) -> bool:
        if self.strides == (dense := dense_strides(self.shape)):
            return True
        axes = zip(self.shape, self.strides, dense, strict=True)
        return self.size == 0 or all(n == 1 or found == wanted for n, found, wanted in axes)

    @property
    def is_whole(self) -> bool:
        return self.is_dense and self.offset == 0 and self.size == product(self.buffer.shape)

    @property
    def has_plain_rows(self) -> bool:
        """Whether the last axis is contiguous, or repeats one element."""
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] in (0, 1)

    @property
    def has_channels_last(self) -> bool:
        """Whether the second axis is contiguous, in place of the last."""
        return self.rank > 2 and self.strides[1] == 1 and not self.has_plain_rows

    def viewed(self, shape: Sequence[Dim], strides: Sequence[Dim]) -> Self:
        """Another view that starts at the same element."""
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def transposed(self, order: Sequence[int]) -> Self:
        return self.viewed([self.shape[at] for at in order], [self.strides[at] for at in order])

    def swapped(self, a: int = -2, b: int = -1) -> Self:
        order = list(range(self.rank))
        order[a], order[b] = order[b], order[a]
        return self.transposed(order)

    def sliced(self, axis: int, start: Dim, length: Dim, step: int = 1) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        offset = self.offset + start * self.strides[axis]
        return replace(self, offset=offset, shape=tuple(shape), strides=tuple(strides))

    def reshaped(self, shape: Sequence[Dim]) -> Self | None:
        """The same elements in the same order, if strides can give that."""
        if self.is_dense:
            return self.viewed(shape, dense_strides(shape))
        stretches, strides, inner = self._stretches(), list[Dim](), product([])
        for length in reversed(shape):
            if length != 1 and not stretches:
                return None
            strides.append(0 if length == 1 else stretches[-1][1] * inner)
            inner = inner * length
            if stretches and inner == stretches[-1][0]:
                stretches.pop()
                inner = 1
        return None if stretches else self.viewed(shape, strides[::-1])

    def memory_order(self) -> list[int]:
        """The axes from the outermost in memory. Those that take no room keep their places."""
        real = [axis for axis, n in enumerate(self.shape) if n != 1 and self.strides[axis] != 0]
        by_stride = iter(sorted(real, key=lambda axis: -abs(typical(self.strides[axis]))))
        return [next(by_stride) if axis in real else axis for axis in range(self.rank)]

    def _stretches(self) -> list[tuple[Dim, Dim]]:
        """The length and stride of each run of axes that could be one axis."""
        found: list[tuple[Dim, Dim]] = []
        for length, stride in zip(self.shape, self.strides, strict=True):
            if found and found[-1][1] == length * stride:
                found[-1] = found[-1][0] * length, stride
            elif length != 1:
                found.append((length, stride))
        return found


def dense_strides(shape: Sequence[Dim]) -> Shape:
    return tuple(accumulate(shape[:0:-1], mul, initial=1))[::-1] if shape else ()


def channels_last(rank: int) -> list[int]:
    """The axes of (images, channels, ...), from the outermost in memory."""
    return [0, *range(2, rank), 1]
