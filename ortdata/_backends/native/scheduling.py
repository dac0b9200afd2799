"""Computes a weight's gradient last, where it is larger than the tensors that it comes from.

It then takes the memory of the activations, which by that time have all been used.
"""

from collections.abc import Iterable
from math import inf

from ortdata._backends.native.selection import Selection
from ortdata._backends.native.table import FORMULAS
from ortdata._ir import Kind, Node, Tensor

# Of elements. A smaller gradient is better computed while its operands are in the cache.
WORTH_POSTPONING = 2**19


def in_running_order(selection: Selection) -> list[Node]:
    """The selected nodes, with those gradients, and all that reads them, after the others."""
    # The nodes whose results the backward pass has yet to run a kernel on.
    awaited: set[Node | None] = set()
    for node in reversed(selection.nodes):
        if node in awaited or _is_backward_kernel(node):
            awaited.update(x.node for x in selection.reads(node))
    late: set[Node | None] = set()
    for node in selection.nodes:
        is_large = node not in awaited and _is_backward_kernel(node) and _grows(node, selection)
        if is_large or (late and any(x.node in late for x in selection.reads(node))):
            late.add(node)
    return sorted(selection.nodes, key=late.__contains__)


def _is_backward_kernel(node: Node) -> bool:
    is_backward = node.source is not None and node.source.is_backward
    return is_backward and node.op not in FORMULAS and node.operator.kind not in Kind.VIEW


def _grows(node: Node, selection: Selection) -> bool:
    if selection.entry(node) is None:
        return False
    operands = _elements(x for x in selection.data(node) if x is not None)
    return max(operands, WORTH_POSTPONING) < _elements(node.outputs) < inf


def _elements(tensors: Iterable[Tensor]) -> float:
    sizes = (x.graph.guards.for_usual_rows(x.size) for x in tensors)
    return sum(inf if size is None else size for size in sizes)
