"""Finds where to cut a graph, so that what is before follows from a row and frozen weights."""

from collections.abc import Collection, Sequence
from math import prod

from ortdata._ir import (
    Dim,
    Kind,
    MixedRowsError,
    Node,
    RowAnalysis,
    Size,
    Tensor,
    ancestors,
    kernel_reads,
    typical,
)

# Of multiplications for each row. Below it, looking the row up costs about as much as it saves.
WORTH_KEEPING = 2**22
# A front that is a smaller share of the forward pass is not worth its memory.
_LEAST_SHARE = 0.1
# A cut may give up so much of the saving, if it keeps fewer bytes.
_NEARLY_ALL = 0.9


def frozen_tensors(nodes: Sequence[Node], batch: Collection[Tensor]) -> set[Tensor]:
    """Those that depend on the batch and on constants alone. A subgraph may hide a random node."""
    frozen = {x for x in batch if x.dtype != object}
    for node in nodes:
        is_sure = not node.operator.is_random and node.operator.kind is not Kind.CONTROL_FLOW
        if is_sure and all(x in frozen or x.is_constant for x in kernel_reads(node)):
            frozen.update(node.outputs)
    return frozen


def is_worth_keeping(front: Sequence[Node], nodes: Sequence[Node], rows: Dim) -> bool:
    work = sum(map(_multiplications, front))
    least = _LEAST_SHARE * sum(map(_multiplications, nodes))
    return work >= max(least, WORTH_KEEPING * typical(rows))


def best_cut(
    outputs: Sequence[Tensor], costly: Collection[Tensor], batch: Sequence[Tensor]
) -> list[Tensor]:
    """The tensors to keep, out of the `costly` frozen ones: those that save most for their size."""
    nodes, rows = ancestors(outputs, sources), RowAnalysis(batch)
    front = _front(nodes, costly, rows)
    place = {node: at for at, node in enumerate(front)}
    last_read = dict.fromkeys(outputs, len(front))
    for node in nodes:
        for x in sources(node):
            last_read[x] = max(last_read.get(x, 0), place.get(node, len(front)))
    work, live, cuts = 0, list[Tensor](), []
    for at, node in enumerate(front):
        work += _multiplications(node)
        live = [x for x in (*live, *node.outputs) if last_read.get(x, 0) > at]
        if all(_can_keep(x, rows, batch) for x in live):
            cuts.append((work, sum(typical(x.size) for x in live), at + 1, live))
    good = [cut for cut in cuts if cut[0] >= _NEARLY_ALL * cuts[-1][0]]
    if not good:
        return []
    *_, end, kept = max(good, key=lambda cut: (cut[0] / max(cut[1], 1), cut[2]))
    return kept if is_worth_keeping(front[:end], nodes, rows.count) else []


def _front(nodes: Sequence[Node], costly: Collection[Tensor], rows: RowAnalysis) -> list[Node]:
    """The nodes that make costly tensors, each row on its own, but for the views that end them."""
    mixed, found = set[Tensor](), {}
    for node in nodes:
        if node.output in costly:
            try:
                if mixed.isdisjoint(sources(node)):
                    found[node] = rows[node.output]
            except MixedRowsError:
                pass
            if node not in found:
                mixed.update(node.outputs)
    ends = [node.output for node in found if node.operator.kind not in Kind.VIEW]
    leading = set(ancestors(ends, sources))
    return [node for node, axis in found.items() if axis and node in leading]


def sources(node: Node) -> Sequence[Tensor]:
    """A function that compaction builds again as a whole is not cut inside."""
    return kernel_reads(node) if node.local is None else node.local.operands


def _can_keep(x: Tensor, rows: RowAnalysis, batch: Sequence[Tensor]) -> bool:
    """Whether its rows lie one after the other, in a shape that the batch's shapes give."""
    given = {u for each in batch for d in each.shape if isinstance(d, Size) for u in d.unknowns}
    if x.known_shape is None or x.is_private or x.dtype.kind not in "fib":
        return False
    if isinstance(x.size, Size) and not given.issuperset(x.size.unknowns):
        return False
    axis = rows[x]
    return axis is not None and axis.place.stride(x.shape) * rows.count == x.size


def _multiplications(node: Node) -> int:
    if node.op not in ("Conv", "Gemm", "MatMul"):
        return 0
    a, b, y = *node.inputs[:2], node.output
    if any(x.known_shape is None for x in (a, b, y)):
        return 0
    depth = b.shape[1:] if node.op == "Conv" else [a.shape[0 if node["transA"] else -1]]
    return prod(map(typical, [y.size, *depth]))
