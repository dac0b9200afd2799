"""Walks back from the loss, and finds the positions of each tensor on which the loss can depend."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from ortdata._ir import Node, Tensor, carried_axes, kernel_reads
from ortdata._passes.compaction.attention import Attention
from ortdata._passes.compaction.layouts import PositionLayout
from ortdata._passes.compaction.needs import InRows, Need, Seen
from ortdata._passes.compaction.positionwise import Positionwise, positionwise
from ortdata._passes.compaction.selections import Selector, selection


@dataclass(frozen=True)
class Demand:
    layout: PositionLayout
    need: Need


@dataclass(frozen=True)
class Plan:
    """How a node is computed at the needed positions of its outputs alone."""

    how: Positionwise | Attention | Selector
    # None for a selection whose whole output is needed.
    need: Need | None
    # For attention, None if that is every key.
    keys: Need | None = None
    # For a selection that gives its whole output, but right only in these rows.
    rows: Need | None = None


class Demands:
    """A tensor's demand is None where all of it is needed."""

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Iterable[Tensor],
        early: Collection[Tensor],
        passed_over: Collection[Node] = (),
    ) -> None:
        self.of: dict[Tensor, Demand | None] = dict.fromkeys(outputs)
        self.plans: dict[Node, Plan] = {}
        self._early, self._passed_over = early, passed_over
        for node in reversed(nodes):
            if (plan := self._plan(node)) is not None:
                self.plans[node] = plan
            elif any(x in self.of for x in node.outputs):
                self._need_all(kernel_reads(node))

    def _plan(self, node: Node) -> Plan | None:
        demands = {x: self.of[x] for x in node.outputs if x in self.of}
        if not demands:
            return None
        output, demand = next(iter(demands.items()))
        if not (demand and all(each and _are_alike(each, demand) for each in demands.values())):
            return self._selection(node, None)
        need = reduce(Need.__or__, (each.need for each in demands.values() if each))
        if node.op == "DotProductAttention":
            return self._attention(node, demand.layout, need)
        if plan := self._selection(node, demand, must_refine=True):
            return plan
        if how := positionwise(node, output, demand.layout):
            self._need(node, [(x, layout, need) for x, layout in how.operands])
            return Plan(how, need)
        return self._selection(node, demand)

    def _selection(
        self, node: Node, demand: Demand | None, *, must_refine: bool = False
    ) -> Plan | None:
        """It refines a demand for some rows if it takes only some steps of each."""
        if node in self._passed_over or len(node.outputs) > 1:
            return None
        if must_refine and demand and demand.layout.position_axes != [0]:
            return None
        among = None if demand is None or must_refine else (demand.layout, demand.need)
        if (found := selection(node, self._early.__contains__, among)) is None:
            return None
        if must_refine and (found.layout.position_axes != [0, 1] or found.operand.rank < 3):
            return None
        rows = None
        if must_refine and demand and _keeps_rows(node, found.operand, demand.layout):
            rows = demand.need
            found = found._replace(
                need=Need(found.need.size, frozenset([InRows(found.need, rows)]))
            )
        self._need(node, [(found.operand, found.layout, found.need)])
        return Plan(found, demand.need if demand and found.numbers is not None else None, rows=rows)

    def _attention(self, node: Node, layout: PositionLayout, need: Need) -> Plan | None:
        if (how := Attention.of(node, layout, self._early.__contains__)) is None:
            return None
        keys: Need | None = None
        if how.masks and how.keys == how.steps:
            keys = replace(need, is_closed=True)
        elif how.masks:
            keys = Need(how.rows * how.keys, frozenset([Seen(how, need)]))
        needs = zip(how.operands(), (need, keys, keys), strict=True)
        self._need(node, [(x, layout, each) for (x, layout), each in needs])
        return Plan(how, need, keys)

    def _need(
        self, node: Node, operands: Sequence[tuple[Tensor, PositionLayout, Need | None]]
    ) -> None:
        """These positions of these operands, and all of whatever else the node reads."""
        for x, layout, need in operands:
            known = self.of.get(x, Demand(layout, need) if need else None)
            if known and need and known.layout == layout and layout.positions == need.size:
                self.of[x] = Demand(layout, known.need | need)
            else:
                self.of[x] = None
        if node.local is not None:
            self._need_all(x for x in node.local.operands if all(x is not y for y, *_ in operands))
        else:
            rest = kernel_reads(node)
            for x, _, _ in operands:
                rest.remove(x)
            # A frozen weight is decoded anew for the packed matmul, and waits for that alone.
            self._need_all(x for x in rest if x not in node.graph.encodings)

    def _need_all(self, tensors: Iterable[Tensor]) -> None:
        self.of |= dict.fromkeys(tensors)


def _keeps_rows(node: Node, x: Tensor, layout: PositionLayout) -> bool:
    """Whether the output's positions are its rows, and each comes from the same row of x."""
    y = node.output
    is_carried = carried_axes(y).get(node.inputs.index(x), {}).get(0) == 0
    return is_carried and x.shape[0] == y.shape[0] and layout == PositionLayout.along(y.shape, [0])


def _are_alike(a: Demand, b: Demand) -> bool:
    """Whether two outputs of a node have their positions in the same places."""
    axes = a.layout.position_axes
    return axes == b.layout.position_axes and all(
        a.layout.axes[at] == b.layout.axes[at] for at in axes
    )
