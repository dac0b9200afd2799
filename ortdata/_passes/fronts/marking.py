"""Marks the cut behind a frozen front. The graph still computes the same, if it is run whole."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ortdata._ir import Dim, Size, Tensor, ancestors, divides, kernel_reads
from ortdata._passes.compaction import (
    Demands,
    PositionLayout,
    early_tensors,
    packings_for,
    paying_demands,
)
from ortdata._passes.forward import KEPT, Forward
from ortdata._passes.fronts.cuts import best_cut, frozen_tensors, is_worth_keeping
from ortdata._passes.fronts.keys import RowKey, row_key


@dataclass
class Front:
    """The tensors at which a back end can cut the graph in two. Each list has one for each."""

    # Of shape (rows, steps): the positions that the rest of the graph needs.
    needed: list[Tensor] = field(default_factory=list)
    # Of shape (rows, steps, features): what the front gives there.
    values: list[Tensor] = field(default_factory=list)
    # The same, as the rest of the graph reads them.
    marks: list[Tensor] = field(default_factory=list)
    key: RowKey = field(init=False)


def mark_front(forward: Forward) -> Forward:
    """Only a graph with dynamic rows shows which tensors keep them apart."""
    batch, outputs = forward.batch, forward.outputs
    if not (forward.skips_work and batch and isinstance(rows := batch[0].shape[0], Size)):
        return forward
    nodes = ancestors(outputs, kernel_reads)
    frozen = frozen_tensors(nodes, batch)
    if not is_worth_keeping([node for node in nodes if node.output in frozen], nodes, rows):
        return forward
    early = early_tensors(nodes, forward.weights)
    if not (cut := best_cut(outputs, frozen - early, batch)):
        return forward
    # A mask that dropout makes would differ in each epoch.
    demands = paying_demands(nodes, outputs, {x for x in early if x in frozen or x.is_constant})
    front = Front(needed=[_needed(x, demands, rows) for x in cut])
    for x, needed in zip(cut, front.needed, strict=True):
        _mark(x, needed, front)
    front.key = row_key(front.values, [*batch, *front.needed])
    return forward


def marked_front(outputs: Iterable[Tensor]) -> Front | None:
    nodes = ancestors(outputs, kernel_reads)
    return next((node["front"] for node in nodes if node.op == KEPT), None)


def _needed(x: Tensor, demands: Demands, rows: Dim) -> Tensor:
    """A tensor that is needed whole has one step."""
    if (demand := demands.of.get(x)) and demand.need.size != rows:
        size = demand.need.size
        in_order = PositionLayout.along((size, x.size // size), [0]).reshaped(x.shape)
        if divides(rows, size) and demand.layout == in_order:
            return packings_for(demands).mask(demand.need).reshape([rows, size // rows]).detach()
    return x.graph.full([rows, 1], True, bool).detach()


def _mark(x: Tensor, needed: Tensor, front: Front) -> None:
    """The front ends in a mask, from which compaction starts."""
    graph, node = x.graph, x.node
    assert node is not None
    with graph.within(node.source, node.order):
        twin = graph.copy(node, lambda each: each)[node.outputs.index(x)]
        value = twin.reshape([*needed.shape, x.size // needed.size])
        if needed.shape[1] != 1:
            value = needed.unsqueeze(2).where(value, np.zeros((), x.dtype))
        (mark,) = graph.composite(KEPT, [value], {"front": front}, [value])
        graph.replace(x, mark.reshape(x.shape))
    front.values.append(value)
    front.marks.append(mark)
