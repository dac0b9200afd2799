"""Sums of products over some axes, which is what reductions, matmuls and convolutions all are.

A thread takes a short sum, and a team a long one. Tiles on the tensor cores take a matmul.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from ortdata._backends.cuda.stages import (
    THREADS,
    Bound,
    Index,
    LaunchPart,
    blocks_for,
    c_type,
    computed_in,
    power_of_two,
)
from ortdata._backends.native.buffers import Buffer, Strided, dense_strides
from ortdata._ir import typical

# Of multiplications. So small a matmul is mostly its launch.
SMALL_MATMUL = 2**20
_WARP = 32
# About what a thread adds up by itself: at least, and at most while more blocks could help.
_FEWEST_TERMS, _MOST_TERMS = 4, 32
# A sum of so few terms is a formula, which the stages that read it may take in.
_SHORT = 16
# So many keep a large GPU busy, and it runs so many tiles at once.
_ENOUGH_BLOCKS, _TILES_AT_ONCE = 512, 256
_TILES = (
    (128, 64),
    (64, 128),
    (64, 64),
    (64, 32),
    (32, 64),
    (32, 32),
    (32, 16),
    (16, 32),
    (16, 16),
)
# The elements of both operands that a tile stages at a time.
_STAGED = 32 * THREADS
# The floats of shared memory that they take at most, with their padding.
_TILE_MEMORY = 10_304

# Gives the lines that turn the variable `total` into the result at this index.
Finish = Callable[[LaunchPart, Index], list[str]]


class Operand(NamedTuple):
    """An operand, spread over every axis of the sum. It is zero out of its bounds."""

    view: Strided
    bounds: Sequence[Bound] = ()

    def varies(self, axis: int) -> bool:
        return any(x.strides[axis] for x in (self.view, *(x.coordinate for x in self.bounds)))

    def step(self, axes: Sequence[int]) -> Any:
        """How far apart in memory two elements are that are neighbours along these axes."""
        return abs(typical(self.view.strides[axes[-1]])) if axes else float("inf")


def summed(x: Strided, factor: Strided | None, result: Strided) -> list[LaunchPart]:
    order = x.memory_order()
    factors = [Operand(each.transposed(order)) for each in (x, factor) if each is not None]
    return Sum(factors, result.transposed(order)).stages()


@dataclass(frozen=True)
class Sum:
    """The sum of the factors' products, over the axes where the result has a length of one."""

    factors: Sequence[Operand]
    result: Strided
    finish: Finish = lambda *_: []

    def stages(self, tensor_cores: bool = False) -> list[LaunchPart]:
        """A long sum with few results is summed in parts first."""
        kept = [axis for axis, length in enumerate(self.result.shape) if length != 1]
        along = [axis for axis, n in enumerate(self.factors[0].view.shape) if n != 1]
        along = [axis for axis in along if axis not in kept]
        if tensor_cores and self._count([*kept, *along]) > SMALL_MATMUL:
            left, right = self.factors
            rows = [axis for axis in kept if not right.varies(axis)]
            columns = [axis for axis in kept if axis not in rows and not left.varies(axis)]
            if min(self._count(rows), self._count(columns)) > 1:
                batch = [axis for axis in kept if axis not in (*rows, *columns)]
                return self._by_tiles(batch, rows, columns, along)
        # Neighbouring threads must read neighbouring elements.
        across = all(x.step(kept) <= max(x.step(along), 2) for x in self.factors)
        if self._count(along) <= (_SHORT if across else _FEWEST_TERMS):
            return self._by_threads(kept, along)
        return self._by_teams(kept, along, across)

    def _count(self, axes: Sequence[int]) -> Any:
        return prod(self.factors[0].view.shape[axis] for axis in axes)

    @property
    def _type(self) -> str:
        return f"using T [[maybe_unused]] = {c_type(computed_in(self.result.dtype))};"

    def _term(self, stage: LaunchPart, index: Index) -> str:
        return " * ".join(f"T({stage.load(x.view, index, x.bounds)})" for x in self.factors)

    def _by_threads(self, kept: list[int], along: list[int]) -> list[LaunchPart]:
        stage, length = LaunchPart(), self._count(along)
        term = self._term(stage, {"i": kept, "k": along})
        stage.cost *= length
        lines = [self._type, "T total = 0;", "#pragma unroll"]
        lines += [f"for (int k = 0; k < {length}; ++k) total += {term};"]
        return stage.for_each(lines + self.finish(stage, "i"), {self.result: "total"})

    def _by_teams(self, kept: list[int], along: list[int], across: bool) -> list[LaunchPart]:
        items, length = self._count(kept), self._count(along)
        wanted = min(length / _FEWEST_TERMS, _ENOUGH_BLOCKS * THREADS / items)
        if across:
            team = power_of_two(wanted, THREADS // power_of_two(items, _WARP))
        else:
            team = power_of_two(max(wanted, min(length / _FEWEST_TERMS, _WARP)))
        spare = _ENOUGH_BLOCKS // blocks_for(items, THREADS // team)
        parts = max(min(blocks_for(length, team * _MOST_TERMS), spare), 1)
        each = blocks_for(length, parts)
        stage = LaunchPart(blocks_for(items * parts, THREADS // team))
        term = self._term(stage, {"item": kept, "k": along})
        skip = f"if ((k += part * {each}) >= {length}) return T(0); " * (parts > 1)
        stage.lines = [
            self._type,
            f"const Team<{items * parts}, {each}, {team}, {int(not across)}> team(block);",
            f"[[maybe_unused]] const int item = team.item % {items}, part = team.item / {items};",
            f"T total = team.sum<T>([&](int k) {{ {skip}return {term}; }});",
            "if (!team.is_leader()) return;",
        ]
        stores, following = self._stores(stage, {"item": kept}, parts)
        stage.lines += stores
        return [stage, *following]

    def _by_tiles(self, *axes: list[int]) -> list[LaunchPart]:
        batch, rows, columns, along = axes
        batches, m, n, depth = map(self._count, axes)
        sides = list(zip(self.factors, (rows, columns), strict=True))
        flags = [int(x.step(along) <= x.step(own)) for x, own in sides]
        # Two slabs of the greater depth would not fit in shared memory with the wider pitch.
        height, width, slab, parts = _tiling(batches, m, n, depth, 256 if any(flags) else 128)
        tiles = blocks_for(m, height), blocks_for(n, width)
        stage, loaders = LaunchPart(batches * parts * prod(tiles), affords=40), []
        for (x, own), times in zip(sides, tiles[::-1], strict=True):
            count = batches * self._count(own) * depth * times
            value = stage.load(x.view, {"batch": batch, "own": own, "k": along}, x.bounds, count)
            loaders.append(f"[&](int batch, int own, int k) -> float {{ return {value}; }}")
        index = {"batch": batch, "row": rows, "column": columns}
        stores, following = self._stores(stage, index, parts)
        numbers = ", ".join(map(str, [m, n, depth, parts, height, width, slab, *flags]))
        stage.shared = _TILE_MEMORY
        stage.lines = [
            self._type,
            f"Matmul<{numbers}>::run<{stage.shared}>(block, shared, {', '.join(loaders)},",
            "[&](int part, int batch, int row, int column, float total) {",
            *stores,
            "});",
        ]
        return [stage, *following]

    def _stores(
        self, stage: LaunchPart, index: dict[str, list[int]], parts: int
    ) -> tuple[list[str], list[LaunchPart]]:
        """The lines that store `total`, and the stages that add up the parts."""
        result = self.result
        if parts == 1:
            return [*self.finish(stage, index), stage.store(result, index, "total")], []
        # The parts are the last axis, so that `finish` knows the others, but lie outermost.
        buffer = Buffer(computed_in(result.dtype), (parts * result.size,))
        strides = (*dense_strides(result.shape), result.size)
        partial = Strided(buffer, 0, (*result.shape, parts), strides)
        store = stage.store(partial, index | {"part": [result.rank]}, "total")
        result = result.viewed([*result.shape, 1], [*result.strides, 0])
        return [store], replace(self, factors=[Operand(partial)], result=result).stages()


def _tiling(batches: int, m: int, n: int, depth: int, deepest: int) -> tuple[int, ...]:
    """A tile's height and width, the depth that it stages at a time, and the parts of the depth."""
    options = []
    for height, width in _TILES:
        tiles = batches * blocks_for(m, height) * blocks_for(n, width)
        # Warps that share a piece of the tile take 8 of the depth each.
        least = 8 * (THREADS // _WARP) // (blocks_for(height, _WARP) * blocks_for(width, _WARP))
        most = power_of_two(_STAGED // (height + width) + 1, 2 * deepest) // 2
        slab = max(power_of_two(depth, most), least)
        for parts in {1, max(min(_TILES_AT_ONCE // tiles, depth // slab), 1)}:
            # In microseconds: its loop, its start and end, and the launch that adds up the parts.
            loop = blocks_for(depth, parts * slab) * (0.3 + 0.6 * (height + width) * slab / _STAGED)
            time = (loop + 1 + height * width / 4096) * max(tiles * parts / _TILES_AT_ONCE, 0.6)
            adding = (1.5 + batches * m * n * parts / 2**18) * (parts > 1)
            options.append((time + adding, height, width, slab, parts))
    return min(options)[1:]
