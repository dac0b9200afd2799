"""How a pass replaces a tensor for all its readers. `Graph.rewire` does so for one reader.

A tensor that is replaced becomes an alias of its replacement. So its readers need not be rebuilt,
and neither do the gradient rules that have kept hold of it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from ortdata._ir.tensor import Node, Tensor
from ortdata._ir.walk import Edges

# Gives the tensors that stand for a node's outputs, or None to leave it. They must not read those.
Rewrite = Callable[[Node], Sequence[Tensor] | None]


def rewrite(nodes: Iterable[Node], rule: Rewrite) -> bool:
    """Apply the rule to each node, and tell whether it changed any.

    What it adds takes that node's source, and its place in the order.
    """
    is_changed = False
    for node in nodes:
        graph = node.graph
        with graph.within(node.source, node.order):
            results = rule(node)
            for old, new in zip(node.outputs, results or node.outputs, strict=True):
                # A rule that builds the same node again is given the old one.
                if new is not old:
                    is_changed = True
                    graph.replace(old, new)
    return is_changed


class Readers:
    """Counts the reads of each tensor, for a rule that merges a node into its only reader."""

    def __init__(
        self,
        nodes: Iterable[Node],
        outputs: Iterable[Tensor],
        edges: Edges,
        resolve: Callable[[Tensor], Tensor],
    ) -> None:
        self._resolve = resolve
        self._counts = Counter([*map(resolve, outputs), *(x for n in nodes for x in edges(n))])

    def only(self, x: Tensor, *ops: str) -> Node | None:
        """The node that makes x, if it has one of these operators and x has no other reader."""
        found = self._resolve(x)
        is_alone = self._counts[found] == 1 and found.known_shape == x.known_shape
        return found.made_by(*ops) if is_alone else None

    def inherit(self, new: Tensor, old: Tensor) -> None:
        self._counts[new] = self._counts[old]
