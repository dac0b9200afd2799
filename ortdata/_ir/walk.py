"""Finds the nodes that some tensors are computed from."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from ortdata._ir.tensor import Node, Tensor


def ancestors(tensors: Iterable[Tensor], sources: Callable[[Node], Iterable[Tensor]]) -> list[Node]:
    """Every node reached by following `sources` back, each after those that it reads."""
    found: set[Node] = set()
    pending = list(tensors)
    while pending:
        node = pending.pop().node
        if node is not None and node not in found:
            found.add(node)
            pending.extend(sources(node))
    return sorted(found, key=lambda node: node.order)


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
    """What the node reads when the graph runs."""
    return [unaliased(x) for x in operands(node)]


def computing(tensors: Iterable[Tensor]) -> list[Node]:
    """The nodes that must run to give these tensors."""
    return ancestors(map(unaliased, tensors), reads)


# The node that makes a tensor, if it has this operator and the tensor has only one reader.
ReadOnce = Callable[[Tensor, str], Node | None]


def rewritten(
    nodes: Sequence[Node], outputs: Sequence[Tensor], swap: Callable[[Node, ReadOnce], Node | None]
) -> list[Node]:
    """The nodes of a finished graph, each replaced by what `swap` gives, less the unneeded ones."""
    readers = Counter([*map(unaliased, outputs), *(x for node in nodes for x in reads(node))])
    maker: dict[Tensor, Node] = {}

    def read_once(tensor: Tensor, op: str) -> Node | None:
        node = maker.get(tensor)
        return node if node and node.op == op and readers[tensor] == 1 else None

    for node in nodes:
        if (swapped := swap(node, read_once)) is not None:
            # A swap may read one new node's output.
            maker |= {x: x.node for x in reads(swapped) if x.node and x not in readers}
        maker[node.output] = swapped or node
    needed, kept = set(map(unaliased, outputs)), []
    for node in reversed(maker.values()):
        if needed.intersection(node.outputs):
            needed.update(reads(node))
            kept.append(node)
    return kept[::-1]
