"""Groups element-wise nodes into chains, whose values in between never reach memory."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Strided, channels_last
from ortdata._backends.native.epilogues import convolves
from ortdata._backends.native.expressions import Expression
from ortdata._backends.native.selection import Selection
from ortdata._backends.native.table import FORMULAS, working_type
from ortdata._ir import Node, Tensor, typical

# Up to this size, it is quicker to read a transposed input where it lies than to copy it first.
_SMALL = 1024
# A chain's numbers are doubles.
_EXACT_UP_TO = 2**53


class Chains:
    """A node joins a chain if nothing else reads it. The chain runs in its last node's place.

    A Reshape leaves each element in its place, so a chain passes through it.
    """

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._readers, self._convolves = selection.readers(), convolves(selection)
        self._last: dict[Node, Node] = {}
        for node in reversed(selection.nodes):
            if selection.entry(node) is None:
                continue
            if node.op in FORMULAS:
                self._last[node] = self._chain_to_join(node) or node
            elif node.op == "Reshape" and (last := self._chain_to_join(node)):
                self._last[node] = last
        self._members: dict[Node, list[Node]] = defaultdict(list)
        inside: dict[Tensor, Node] = {}
        for node in selection.nodes:
            last = self._last.get(node)
            if node.op == "Reshape" and inside.get(selection.resolve(node.inputs[0])) is not last:
                self._last.pop(node, None)
            elif last is not None:
                self._members[last].append(node)
                inside |= dict.fromkeys(node.outputs, last)

    def is_inside(self, node: Node) -> bool:
        return self._last.get(node, node) is not node

    def order(self, last: Node, view_of: Callable[[Tensor], Strided]) -> list[int]:
        """The outputs' axes from the outermost in memory, or none for the usual order.

        The channels stay last if no more of its inputs must be copied for that.
        """
        members, shape = self._members[last], last.output.shape
        if not self._convolves or any(node.output.shape != shape for node in members):
            return []
        given = (x for node in members for x in self._selection.data(node) if x is not None)
        views = {
            view_of(x)
            for x in given
            if x.shape == shape and self._selection.resolve(x).node not in members
        }
        moved = sum(x.has_channels_last for x in views)
        return channels_last(len(shape)) if moved >= max(sum(x.is_dense for x in views), 1) else []

    def terms(
        self,
        last: Node,
        assembler: Assembler,
        view_of: Callable[[Tensor], Strided],
        order: Sequence[int] = (),
    ) -> list[Expression]:
        """The outputs of the chain that ends in this node, with their axes in that order."""
        computed: dict[Tensor, Expression] = {}

        def term(x: Tensor | None, node: Node) -> Expression | None:
            if x is None:
                return None
            source = self._selection.resolve(x)
            if source in computed:
                return computed[source]
            if source.scalar is not None and (
                source.is_float or abs(source.scalar) <= _EXACT_UP_TO
            ):
                return Expression(float(source.scalar))
            view, shape = view_of(x), node.output.shape
            if order:
                view = assembler.broadcast(view, [*[1] * (len(shape) - view.rank), *view.shape])
                view, shape = view.transposed(order), tuple(shape[axis] for axis in order)
            view = view if typical(view.size) <= _SMALL else assembler.plain_rows(view)
            return Expression(assembler.broadcast(view, shape))

        for node in self._members[last]:
            operands: list[Any] = [term(x, node) for x in self._selection.data(node)]
            found = (
                operands[0] if node.op == "Reshape" else FORMULAS[node.op].function(node, *operands)
            )
            computed |= zip(
                node.outputs, found if isinstance(found, list) else [found], strict=True
            )
        return [computed[x] for x in last.outputs]

    def _chain_to_join(self, node: Node) -> Node | None:
        chains = set()
        for x in node.outputs:
            for reader in self._readers[x]:
                # A reader that broadcasts it would have it computed many times.
                if reader not in self._last or not self._reads_as_it_is(reader, x):
                    return None
                chains.add(self._last[reader])
        if len(chains) != 1:
            return None
        (last,) = chains
        dtype = working_type(node) if node.op in FORMULAS else None
        return last if dtype is None or dtype == chain_type(last) else None

    def _reads_as_it_is(self, reader: Node, x: Tensor) -> bool:
        given = (y for y in self._selection.data(reader) if y is not None)
        spelt = [y for y in given if self._selection.resolve(y) is x]
        return (
            reader.output.size == x.size and bool(spelt) and all(y.shape == x.shape for y in spelt)
        )


def chain_type(last: Node) -> np.dtype:
    dtype = working_type(last)
    return np.dtype(np.float32) if dtype is None else dtype
