"""Attention, the one operator that mixes positions and still shows which of them it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Self

import numpy as np

from ortdata._autodiff import AttentionSettings, ScoreTables, ragged_attention
from ortdata._ir import Dim, Kind, Node, Tensor, divides, product
from ortdata._passes.compaction.layouts import PositionLayout
from ortdata._passes.compaction.packing import Packing

# A score this far below its query's best has no share. The mildest masks in use subtract 10,000.
_OUT_OF_SIGHT = 9000


@dataclass(frozen=True, eq=False)
class Attention:
    """A DotProductAttention node, whose batch axes are the rows and then the heads."""

    node: Node
    layout: PositionLayout
    # Those of the queries, the keys and the values.
    layouts: tuple[PositionLayout, ...]
    rows: Dim
    # The summands of its bias that are known before the model runs.
    masks: tuple[Tensor, ...]

    @classmethod
    def of(
        cls, node: Node, layout: PositionLayout, is_early: Callable[[Tensor], bool]
    ) -> Self | None:
        steps, keys = (x.shape[-2] for x in node.inputs[:2])
        if 1 in (steps, keys) or not divides(steps, layout.positions):
            return None
        rows = layout.positions // steps
        own, *layouts = (_by_row_and_step(x, rows) for x in (node.output, *node.inputs[:3]))
        if own != layout or None in layouts:
            return None
        masks = _masks(node.input(3), is_early) or ()
        return cls(node, layout, tuple(filter(None, layouts)), rows, tuple(masks))

    @property
    def tables(self) -> ScoreTables:
        return ScoreTables(*self.node.inputs[3:])

    @property
    def steps(self) -> Dim:
        return self.node.output.shape[-2]

    @property
    def keys(self) -> Dim:
        return self.node.inputs[1].shape[-2]

    def operands(self) -> list[tuple[Tensor, PositionLayout]]:
        return list(zip(self.node.inputs[:3], self.layouts, strict=True))

    @cached_property
    def mask(self) -> Tensor:
        """The sum of the masks, as (rows, heads, queries, keys), of which any may be 1."""
        zero = self.node.graph.constant(0, self.node.output.dtype)
        return self._by_head(reduce(Tensor.__add__, self.masks, zero))

    def visible(self, mask: Tensor) -> Tensor:
        """A query that is masked from every key sees them all."""
        return mask >= mask.reduce("ReduceMax", 3, keepdims=True) - _OUT_OF_SIGHT

    def seen_by(self, queries: Tensor) -> Tensor:
        """The mask over the keys' positions, from that over the queries'."""
        with queries.graph.within(None, order=0):
            asking = queries.reshape([self.rows, 1, self.steps, 1])
            seen = (asking & self.visible(self.mask)).cast(np.float32).sum([1, 2]) > 0
            return seen.expand([self.rows, self.keys]).reshape([self.rows * self.keys])

    def build(self, q: Tensor, k: Tensor, v: Tensor, queries: Packing, keys: Packing) -> Tensor:
        q, k, v = (x.reshape([x.shape[0], product(x.shape[1:-1]), x.shape[-1]]) for x in (q, k, v))
        asking, seen = [(each.index, each.rows) for each in (queries, keys)]
        tables = ScoreTables(*(None if x is None else self._by_head(x) for x in self.tables))
        shape, settings = (self.rows, self.steps, self.keys), self.node.attributes
        y = ragged_attention(q, k, v, tables, asking, seen, shape, AttentionSettings(**settings))
        return y.reshape([queries.count, *self.layout.features])

    def _by_head(self, bias: Tensor) -> Tensor:
        *batch, _, _ = self.node.output.shape
        *given, queries, keys = (1,) * (len(batch) + 2 - bias.rank) + bias.shape
        if product(given) == 1:
            return bias.reshape([1, 1, queries, keys])
        if batch[0] == self.rows and product(given[1:]) in (1, product(batch[1:])):
            return bias.reshape([given[0], product(given[1:]), queries, keys])
        whole = bias.expand([*batch, queries, keys])
        return whole.reshape([self.rows, product(batch) // self.rows, queries, keys])


def _by_row_and_step(x: Tensor, rows: Dim) -> PositionLayout | None:
    *batch, steps, depth = x.shape
    if not divides(rows, product(batch)):
        return None
    shape = rows, product(batch) // rows, steps, depth
    return PositionLayout.along(shape, [0, 2]).reshaped(x.shape)


def _masks(bias: Tensor | None, is_early: Callable[[Tensor], bool]) -> list[Tensor] | None:
    """The bias's early summands, or None if the rest may hide all the keys that these show.

    A learned table, as of relative positions, is small beside a mask.
    """
    if bias is None or is_early(bias):
        return [] if bias is None else [bias]
    if node := bias.made_by("Add"):
        a, b = (_masks(x, is_early) for x in node.inputs)
        return None if a is None or b is None else a + b
    if (node := bias.made_by("Where")) and is_early(condition := node.inputs[0]):
        branches, zero = node.inputs[1:], bias.graph.constant(0, bias.dtype)
        if all(is_early(x) or _is_learned_table(x) for x in branches):
            with bias.graph.within(None, order=0):
                return [condition.where(*(x if is_early(x) else zero for x in branches))]
    return [] if _is_learned_table(bias) else None


def _is_learned_table(x: Tensor) -> bool:
    """Whether x holds only copies of a weight's elements."""
    while (node := x.node) is not None and node.inputs:
        copies = node.operator.kind in Kind.VIEW | Kind.SELECTION or node.operator.converts
        if not (copies or node.inputs == [node.forward]):
            return False
        x = node.inputs[0]
    return True
