"""Says what a front's result for a row depends on, so that the row can be looked up by that.

In general that is the row of each input. But a row of tokens comes padded to many lengths. Where
the front works position by position, or attends under a mask, it is what those nodes are given,
such as tokens, positions and masks, up to the last step that is needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from ortdata._ir import (
    Dim,
    Kind,
    MixedRowsError,
    Node,
    RowAnalysis,
    Size,
    Tensor,
    ancestors,
    divides,
    is_static,
    kernel_reads,
)
from ortdata._passes.compaction import (
    Attention,
    Selector,
    early_tensors,
    packings_for,
    paying_demands,
)
from ortdata._passes.fronts.cuts import sources

# A matmul cuts a longer sum into blocks by its length, so that padding would change its rounding.
_LONGEST_SUM = 512


class KeyPart(NamedTuple):
    # Its first axis is the rows, or has length 1.
    value: Tensor
    # Those of one row's axes that count only up to that row's length.
    step_axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class RowKey:
    parts: Sequence[KeyPart]
    # For each row, if any part has step axes.
    lengths: Tensor | None = None


def row_key(values: Sequence[Tensor], inputs: Sequence[Tensor]) -> RowKey:
    """The key of the front that computes the values from the inputs, all with their rows first."""

    def reads(node: Node) -> Sequence[Tensor]:
        return [] if node.output in inputs else sources(node)

    nodes = ancestors(values, reads)
    read = {x for node in nodes for x in reads(node)}
    try:
        return _Unpadding(nodes, values, inputs).key()
    except (_PaddingMattersError, MixedRowsError):
        return RowKey([KeyPart(x) for x in inputs if x in read])


def _data(node: Node) -> Sequence[Tensor]:
    """What the node reads, but for a shape."""
    takes_shape = node.operator.kind is Kind.RESHAPE or node.op == "Expand"
    return sources(node)[: 1 if takes_shape else None]


class _PaddingMattersError(Exception):
    """The front's result may depend on the length to which a row is padded."""


class _Unpadding:
    def __init__(
        self, nodes: Sequence[Node], values: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> None:
        self._values, self._rows = values, RowAnalysis(inputs)
        early = early_tensors(ancestors(values, kernel_reads), ())
        self._varying = set(inputs)
        for node in nodes:
            if not self._varying.isdisjoint(sources(node)):
                self._varying.update(node.outputs)
        self._demands = paying_demands(nodes, values, early)
        # With the cheap nodes that act on each position, so that a token stands for its embedding.
        self._nodes = [
            node
            for node in nodes
            if node.output not in early
            or (node in self._demands.plans and self._ignores_padding(node))
        ]

    def key(self) -> RowKey:
        rows, plans = self._rows.count, self._demands.plans.values()
        needs = [need for plan in plans for need in (plan.need, plan.keys) if need]
        needs += [plan.how.need for plan in plans if isinstance(plan.how, Selector)]
        sizes = {need.size for need in needs}
        if len(sizes) != 1 or not divides(rows, size := sizes.pop()):
            raise _PaddingMattersError
        steps, widths = size // rows, [x.shape[2] for x in self._values]
        if not (isinstance(steps, Size) and is_static(widths)):
            raise _PaddingMattersError
        if not all(map(self._ignores_padding, self._nodes)):
            raise _PaddingMattersError
        outside = self._varying.difference(x for node in self._nodes for x in node.outputs)
        given = [x for node in self._nodes for x in _data(node) if x in outside]
        packings = packings_for(self._demands)
        masks = [packings.mask(need).reshape([rows, steps]) for need in dict.fromkeys(needs)]
        graph, is_needed = masks[0].graph, reduce(lambda a, b: a.op("Or", b), masks)
        lengths = (is_needed.cast(np.int64) * (graph.arange(steps) + 1)).reduce("ReduceMax", 1)
        if any(node.op == "MatMul" and self._selects(node) for node in self._nodes):
            padded = graph.constant(steps, np.int64)
            lengths = (padded > _LONGEST_SUM).where(padded, lengths)
        parts = [self._part(x, steps) for x in dict.fromkeys(given)]
        return RowKey([*parts, *(KeyPart(mask, (0,)) for mask in masks)], lengths)

    def _ignores_padding(self, node: Node) -> bool:
        plan, reads = self._demands.plans.get(node), _data(node)
        if plan is None:
            is_masked_sum = node.op == "ReduceSum" and self._selects(node.inputs[0].made_by("Mul"))
            return all(map(self._is_fixed, [*node.outputs, *(() if is_masked_sum else reads)]))
        if isinstance(plan.how, Attention):
            return plan.keys is not None
        if isinstance(plan.how, Selector):
            # Whatever reads a masked tensor is checked in its turn.
            return plan.need is None
        operands = dict(plan.how.operands)
        features = [dim for layout in operands.values() for dim in layout.features]
        rest = [x for x in reads if x not in operands]
        return is_static(features) and all(map(self._is_fixed, rest))

    def _selects(self, node: Node | None) -> bool:
        plan = self._demands.plans.get(node) if node else None
        return plan is not None and isinstance(plan.how, Selector)

    def _is_fixed(self, x: Tensor) -> bool:
        """Whether the rows are its only dynamic dimension."""
        if x.known_shape is None:
            return False
        return isinstance(x.size, int) or isinstance(x.size // self._rows.count, int)

    def _part(self, x: Tensor, steps: Dim) -> KeyPart:
        if x.known_shape is None or self._rows.counts(x):
            raise _PaddingMattersError
        if (found := self._rows[x]) is None:
            x = x.unsqueeze(0)
        else:
            (axis, inner), count = found.place, self._rows.count
            parted = [x.shape[axis] // (count * inner), count, inner]
            x = x.reshape([*x.shape[:axis], *parted, *x.shape[axis + 1 :]])
            x = x.transpose(axis + 1, *(each for each in range(x.rank) if each != axis + 1))
        return KeyPart(x, tuple(axis for axis, dim in enumerate(x.shape[1:]) if dim == steps))
