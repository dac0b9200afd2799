"""Finds the nodes that some tensors are computed from, and puts them in order."""

from collections.abc import Callable, Hashable, Iterable
from graphlib import CycleError
from operator import attrgetter
from typing import TypeVar

from ortdata._ir.tensor import Node, Tensor

T = TypeVar("T", bound=Hashable)
# For a node, the tensors that a walk goes on to.
Edges = Callable[[Node], Iterable[Tensor]]


def in_order(items: Iterable[T], needs: Callable[[T], Iterable[T]]) -> list[T]:
    """The items and all that they need, each after its needs, and otherwise as they are given.

    A cycle raises `graphlib.CycleError`, whose second argument is an item on it.
    """
    ordered: dict[T, None] = {}
    for first in items:
        # Not by recursion: a graph may be many thousands of nodes deep.
        path = {} if first in ordered else {first: iter(needs(first))}
        while path:
            item = next(reversed(path))
            for needed in path[item]:
                if needed not in ordered:
                    if needed in path:
                        raise CycleError("An item needs itself.", needed)
                    path[needed] = iter(needs(needed))
                    break
            else:
                ordered[path.popitem()[0]] = None
    return list(ordered)


def ancestors(tensors: Iterable[Tensor], edges: Edges) -> list[Node]:
    """Every node reached by following `edges` back, each after those that it reads."""
    needs: dict[Node, list[Node]] = {}
    pending = [x.node for x in tensors if x.node]
    while pending:
        if (node := pending.pop()) not in needs:
            needs[node] = [x.node for x in edges(node) if x.node]
            pending += needs[node]
    return in_order(sorted(needs, key=attrgetter("order")), needs.__getitem__)


def operands(node: Node) -> list[Tensor]:
    return [x for x in (*node.inputs, *node.captures) if x is not None]


def unaliased(tensor: Tensor) -> Tensor:
    """What standard operators compute for the tensor, past any alias or composite."""
    while (node := tensor.node) is not None and node.expansion:
        if (expanded := node.expansion[node.outputs.index(tensor)]) is None:
            break
        tensor = expanded
    return tensor


def reads(node: Node) -> list[Tensor]:
    """What the node reads where it runs as standard operators."""
    return [unaliased(x) for x in operands(node)]


def kernel_reads(node: Node) -> list[Tensor]:
    """What the node reads where each composite runs as one kernel."""
    return operands(node) if node.forward is None else [node.forward]


def all_reads(node: Node) -> list[Tensor]:
    """What the node may read on any back end."""
    return [*operands(node), *(x for x in node.expansion if x is not None)]


def computing(tensors: Iterable[Tensor]) -> list[Node]:
    """The standard operators that must run to give these tensors."""
    return ancestors(map(unaliased, tensors), reads)
