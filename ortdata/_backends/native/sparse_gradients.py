"""An embedding's gradient as its used rows and their numbers, and how the update reads those."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ortdata._backends.native.buffers import Buffer, Strided
from ortdata._backends.native.chains import Chains
from ortdata._backends.native.expressions import Expression, Step
from ortdata._backends.native.selection import Selection
from ortdata._ir import Dim, Node, Tensor, larger, operands, product, rewrite

# A table of fewer elements stays in the cache, where its zeros cost less than finding its rows.
LARGE_TABLE = 2**19


def make_sparse(selection: Selection) -> None:
    """Give each large table's gradient as a SparseRows node, and move what reads it to its rows."""
    if not any(_is_of_table(node) for node in selection.nodes):
        return

    def behind(x: Tensor) -> Node | None:
        while (node := selection.resolve(x).node) and node.op == "Reshape":
            x = node.inputs[0]
        return node if node and node.op == "SparseRows" else None

    def sparse(node: Node) -> list[Tensor] | None:
        y = node.output
        if _is_of_table(node) and selection.entry(node):
            picked, indices = node.inputs
            return [_summed(picked, indices, y.shape[0], product(y.shape[1:])).reshape(y.shape)]
        if node.op not in ("Add", "ReduceSumSquare", "UsedRows"):
            return None
        if (first := behind(node.inputs[0])) is None:
            return None
        (sums, rows), shape = first.inputs, first.output.shape
        if node.op == "ReduceSumSquare":
            return [sums.reduce(node.op).reshape(y.shape)] if y.size == 1 else None
        if node.op == "UsedRows":
            used = (~abs(sums).sum(1, keepdims=True).equals(0)).cast(y.dtype).expand(sums.shape)
            is_by_row = node["rows"] == shape[0]
            return [_spread(used, rows, shape[0]).reshape(y.shape)] if is_by_row else None
        second = behind(node.inputs[1])
        if second is None or second.output.shape != shape or y.size != first.output.size:
            return None
        pairs = zip(first.inputs, second.inputs, strict=True)
        picked, indices = (y.graph.concat(pair, 0) for pair in pairs)
        return [_summed(picked, indices, *shape).reshape(y.shape)]

    # UsedRows has no kernel, so the last node of its expansion stands for it.
    used = (x for node in selection.nodes for x in operands(node) if x.made_by("UsedRows"))
    meant = {selection.resolve(x).node: x.node for x in used}
    rewrite(selection.nodes, lambda node: sparse(meant.get(node) or node))
    selection.refresh()


def _is_of_table(node: Node) -> bool:
    if node.op != "GatherGradient" or node["axis"] != 0:
        return False
    return isinstance(size := node.output.size, int) and size >= LARGE_TABLE


def _summed(picked: Tensor, indices: Tensor, length: Dim, width: Dim) -> Tensor:
    count = indices.size + length - larger(indices.size, length)
    types = [(picked.dtype, (count, width)), (np.dtype(np.int64), (count,))]
    inputs = [picked, indices.cast(np.int64)]
    sums, rows = picked.graph.composite("RowSums", inputs, {"length": length}, types)
    return _spread(sums, rows, length)


def _spread(sums: Tensor, rows: Tensor, length: Dim) -> Tensor:
    """A table with these rows, and zeros in the others."""
    types = [(sums.dtype, (length, sums.shape[1]))]
    return sums.graph.composite("SparseRows", [sums, rows], {"axis": 0}, types)[0]


def leave_unwritten(selection: Selection, chains: Chains) -> list[Node]:
    """Mark and give the SparseRows nodes that only the update reads. They need no table."""
    nodes = [node for node in selection.nodes if node.op == "SparseRows"]
    readers = selection.readers() if nodes else {}

    def only_updates(x: Tensor) -> bool:
        return all(
            node is not None
            and node.output.size == x.size
            and (
                node.op == "Store"
                or (
                    (chains.is_inside(node) or (node.op == "Reshape" and selection.entry(node)))
                    and all(map(only_updates, node.outputs))
                )
            )
            for node in readers[x]
        )

    for node in nodes:
        node.attributes["is_unwritten"] = only_updates(node.output)
    return [node for node in nodes if node["is_unwritten"]]


class Shortcut(NamedTuple):
    """Where the gradient and these slots are zero, an update only scales the weights, if that.

    SGD has no such slots and no factor, and AdamW has both.
    """

    # By their places among the targets.
    zeros: Sequence[int]
    factor: Strided | None = None


def shortcut(
    terms: Sequence[Expression], targets: Sequence[Strided], sparse: Collection[Buffer]
) -> Shortcut | None:
    """Found by working through the update's formulas, so that it serves any optimizer."""

    def is_target(x: object, target: Strided) -> bool:
        return isinstance(x, Strided) and x.buffer is target.buffer

    def is_scalar(x: Strided) -> bool:
        return x.dtype == targets[0].dtype and all(stride == 0 for stride in x.strides)

    for idle in (range(0), range(1, len(targets))):
        zeros = {*sparse, *(targets[at].buffer for at in idle)}
        weight, *slots = (_with_zeros(term, zeros) for term in terms)
        pairs = zip(slots, targets[1:], strict=True)
        if not all(x == 0 if idle else is_target(x, target) for x, target in pairs):
            continue
        if is_target(weight, targets[0]):
            return Shortcut(idle)
        match weight:
            case ("Mul", x, Strided() as factor) if is_scalar(factor):
                return Shortcut(idle, factor) if is_target(x, targets[0]) else None
    return None


def _with_zeros(term: Expression, zeros: Collection[object]) -> Any:
    """A number, a view, or an operation and its operands.

    It takes `0 * x` and `0 / x` for zero. Where they are NaN, the update is refused beforehand.
    """
    known: dict[Step, list[Any]] = {}

    def value(x: Expression) -> Any:
        if not isinstance(step := x.origin, Step):
            return 0.0 if isinstance(step, Strided) and step.buffer in zeros else step
        if step not in known:
            known[step] = [*_results(step.op, *map(value, step.operands))]
        return known[step][step.results.index(x)]

    return value(term)


def _results(op: str, *operands: Any) -> Iterator[Any]:
    if op != "Adam":
        yield _folded(op, *operands)
        return
    weight, grad, first, second, first_beta, second_beta, _, step_size = operands
    first = _folded("Add", _folded("Mul", first, first_beta), grad)
    yield weight if 0 in (first, step_size) else (op,)
    yield first
    yield _folded("Add", _folded("Mul", second, second_beta), _folded("Mul", grad, grad))


def _folded(op: str, *operands: Any) -> Any:
    match op, *operands:
        case ("Identity", x) | ("Add" | "Sub", x, 0) | ("Add", 0, x) | ("Mul", x, 1):
            return x
        case ("Mul", _, 0) | ("Mul" | "Div", 0, _) | ("Square", 0):
            return 0.0
        case ("Max", float(a), float(b)):
            return max(a, b)
    return op, *operands
