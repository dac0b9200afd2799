"""Collects the kernels' calls, and the buffers that they work on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortdata._backends.native.buffers import Buffer, Strided, dense_strides
from ortdata._backends.native.lengths import Lengths, derived
from ortdata._ir import Dim, NodeSource, ShapeError, Size, product


@dataclass(frozen=True)
class Instruction:
    """One call of a kernel in a region."""

    kernel: str
    # Views, lengths, floats and words. None is an optional view that is left out.
    arguments: Sequence[Any]
    # Those of the arguments.
    views: Sequence[Strided]
    # Lengths whose computing fails if the shapes do not fit.
    checks: Sequence[Size]
    source: NodeSource | None
    # Of a matmul or a convolution: lengths whose product counts its multiplications, for a profile.
    sizes: Sequence[Dim] = ()

    @property
    def dims(self) -> list[Any]:
        dims = [*self.checks, *self.arguments]
        for x in self.views:
            dims += x.offset, *x.shape, *x.strides, *x.buffer.shape
        return dims


class Assembler:
    """What a lowering calls. A new region starts where an instruction must wait for the runtime."""

    def __init__(self, lengths: Lengths) -> None:
        self.regions: list[list[Instruction]] = [[]]
        # For each output of the runtime's nodes, the first region that comes after it.
        self.ready: dict[Any, int] = {}
        # That of the node that is being lowered.
        self.source: NodeSource | None = None
        self._lengths, self._first_region = lengths, 0
        self._checks: list[Size] = []
        self._copies: dict[Strided, Strided] = {}

    @contextmanager
    def in_one_region(self, inputs: Sequence[Strided], dims: Sequence[Dim]) -> Iterator[None]:
        """Hold the calls back until all of these are known, as several may write one buffer."""
        self._first_region = self._ready_for(inputs, dims)
        yield
        self._first_region = 0

    def _ready_for(self, views: Sequence[Strided], dims: Sequence[Any]) -> int:
        waits = [self.ready.get(root, 0) for root in self._lengths.roots(dims)]
        return max([self._first_region, *waits, *(x.buffer.ready for x in views)])

    def call(self, kernel: str, *arguments: Any, sizes: Sequence[Dim] = ()) -> None:
        views = [each for each in arguments if isinstance(each, Strided)]
        instruction = Instruction(kernel, arguments, views, self._checks, self.source, sizes)
        self._checks, ready = [], self._ready_for(views, instruction.dims)
        while len(self.regions) <= ready:
            self.regions.append([])
        self.regions[-1].append(instruction)
        for buffer in (x.buffer for x in instruction.views):
            if buffer.tensor is None and buffer.writer is None:
                buffer.writer = len(self.regions) - 1

    def empty(self, dtype: Any, shape: Sequence[Dim], order: Sequence[int] = ()) -> Strided:
        """A new buffer. `order` lists its axes from the outermost in memory."""
        order = order or range(len(shape))
        view = Strided.whole(Buffer(np.dtype(dtype), tuple(shape[axis] for axis in order)))
        return view.transposed(sorted(range(len(order)), key=order.__getitem__))

    def copy(self, source: Strided, target: Strided | None = None) -> Strided:
        target = target or self.empty(source.dtype, source.shape)
        self.call("copy", source, target)
        return target

    def dense(self, x: Strided) -> Strided:
        if not x.is_dense and x not in self._copies:
            self._copies[x] = self.copy(x)
        return self._copies.get(x, x)

    def plain_rows(self, x: Strided) -> Strided:
        return x if x.has_plain_rows else self.dense(x)

    def reshape(self, x: Strided, shape: Sequence[Dim]) -> Strided:
        self.require_equal(x.size, product([*shape]))
        return x.reshaped(shape) or self.dense(x).viewed(shape, dense_strides(shape))

    def flatten(self, x: Strided, *cuts: int) -> Strided:
        """Contiguous, with the axes between each two cuts as one."""
        edges = zip((0, *cuts), (*cuts, x.rank), strict=True)
        return self.reshape(self.dense(x), [product(x.shape[a:b]) for a, b in edges])

    def assume(self, x: Strided, shape: Sequence[Dim]) -> Strided:
        """The view, with lengths that are written otherwise. The region checks that they agree."""
        if x.shape == tuple(shape):
            return x
        for found, wanted in zip(x.shape, shape, strict=True):
            self.require_equal(found, wanted)
        strides = dense_strides(shape) if x.is_dense else x.strides
        return x.viewed(shape, strides)

    def broadcast(self, x: Strided, shape: Sequence[Dim]) -> Strided:
        strides: list[Dim] = [0] * (len(shape) - x.rank)
        for found, stride, wanted in zip(x.shape, x.strides, shape[len(strides) :], strict=True):
            if isinstance(found, Size) and found != wanted:
                self.require_broadcast(found, wanted)
                stride = derived("Stride", found, stride)
            elif found != 1:
                self.require_equal(found, wanted)
            strides.append(0 if found == 1 else stride)
        return x.viewed(shape, strides)

    def require_equal(self, a: Dim, b: Dim) -> None:
        if isinstance(a, int) and isinstance(b, int) and a != b:
            raise ShapeError(f"A length of {a} does not fit one of {b}.")
        if a != b:
            self._checks.append(derived("Equal", a, b))

    def require_broadcast(self, found: Dim, wanted: Dim) -> None:
        if found not in (1, wanted):
            self.require_equal(derived("Broadcast", found, wanted), wanted)
