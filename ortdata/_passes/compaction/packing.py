"""Moves a tensor's positions between its own axes and a list of those that are needed.

A packed tensor has the shape (count, *layout.features).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ortdata._ir import Dim, Graph, Shape, Tensor, product, typical
from ortdata._passes.compaction.layouts import PositionLayout


@dataclass(frozen=True, eq=False)
class Packing:
    """A list of positions, in ascending order."""

    index: Tensor
    # For each position of the batch, the row that holds its value, or the count if none does.
    rows: Tensor

    @classmethod
    def of(cls, mask: Tensor, source: Tensor | None = None) -> Self:
        """The positions in a mask. `source` has, for each, the first one with the same value."""
        graph, (size,) = mask.graph, mask.shape
        listed = mask if source is None else mask & source.equals(graph.arange(size))
        found = listed.op("NonZero")
        rows = listed.cast(np.int64).op("CumSum", graph.constant(0, np.int64)) - 1
        rows = rows if source is None else rows.op("Gather", source)
        count = found.shape[1]
        return cls(found.reshape([count]), mask.where(rows, graph.constant(count, np.int64)))

    @classmethod
    def of_all(cls, graph: Graph, size: Dim) -> Self:
        """Every position, each in its own row."""
        every = graph.arange(size)
        return cls(every, every)

    @cached_property
    def count(self) -> Dim:
        return self.index.shape[0]

    def packed(self, x: Tensor, layout: PositionLayout) -> Tensor:
        """Of an operand that is broadcast over rows or steps, each value is taken many times."""
        factors, order = layout.factors, _positions_first(layout)
        table = x.reshape([each.size for each in factors]).transpose(*order)
        index = self.index
        if layout.positions != self.rows.size:
            with x.graph.within(None, order=0):
                index = index * 0
                for size, stride in (factors[at] for at in order):
                    if stride is not None:
                        steps = self.index / stride
                        index = index * size + (steps - steps / size * size)
        return table.reshape([layout.positions, *layout.features]).op("Gather", index)

    def unpacked(self, x: Tensor, layout: PositionLayout, shape: Shape) -> Tensor:
        """With zeros at the positions that are not listed."""
        factors, order = layout.factors, _positions_first(layout)
        flat = x.reshape([self.count, product(layout.features)])
        table = x.graph.concat([flat, x.graph.full([1, flat.shape[1]], 0, x.dtype)], 0)
        spread = table.op("Gather", self.rows).reshape([factors[at].size for at in order])
        return spread.transpose(*np.argsort(order).tolist()).reshape(shape)

    def taken_from(self, other: "Packing", x: Tensor) -> Tensor:
        """x is packed as the other, which holds a value for each of these positions."""
        if other is self:
            return x
        with x.graph.within(None, order=0):
            rows = other.rows.op("Gather", self.index)
        return x.op("Gather", rows)


def listed_along(packed: Tensor, axis: int) -> Tensor:
    """With the rank of the dense tensor, and the list of positions along this axis of it."""
    count, *features = packed.shape
    if product(features[: axis + 1]) == 1:
        return packed.reshape([*features[:axis], count, *features[axis + 1 :]])
    order = list(range(packed.rank))
    order[0], order[axis + 1] = order[axis + 1], order[0]
    swapped = packed.transpose(*order)
    return swapped.reshape(swapped.shape[1:])


def listed_first(x: Tensor, axis: int) -> Tensor:
    """Undoes `listed_along`."""
    if product(x.shape[:axis]) == 1:
        return x.reshape([x.shape[axis], *x.shape[:axis], 1, *x.shape[axis + 1 :]])
    order = list(range(x.rank + 1))
    order[0], order[axis + 1] = order[axis + 1], order[0]
    return x.reshape([1, *x.shape]).transpose(*order)


def _positions_first(layout: PositionLayout) -> list[int]:
    """The order of the factors in which positions count up, and features follow as they lie."""
    strides = [-typical(each.stride or 0) for each in layout.factors]
    return sorted(range(len(strides)), key=strides.__getitem__)
