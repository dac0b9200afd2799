"""Frozen weights that stay in memory as the file has them: quantized, or in 16 bits.

Each product decodes such a weight for itself, once its other operand is ready. Left to itself,
the runtime would decode every weight at the start, and keep them all for the backward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ortdata._ir.tensor import Node, Tensor

# A weight of fewer elements may as well be decoded once, as the session loads.
_LARGE = 2**14


@dataclass(frozen=True)
class Encoding:
    """`decode(*parts)` is the weight. The first part holds its elements."""

    decode: Callable[..., Tensor]
    parts: Sequence[Any]
    # Whether some rows of the first part decode to those rows of the weight.
    is_elementwise: bool = False
    # The tensor for which this copy waits.
    after: Tensor | None = None

    def decoded(self) -> Tensor:
        parts = (
            [_waiting(x, self.after) for x in self.parts] if self.after is not None else self.parts
        )
        weight = self.decode(*parts)
        size = weight.size
        if not (isinstance(size, int) and size >= _LARGE and self._is_frozen):
            return weight
        leaf = weight.detach()
        leaf.graph.encodings[leaf] = self
        return leaf

    @property
    def _is_frozen(self) -> bool:
        return all(x is None or x.is_constant for x in self.parts)


def decode_for_product(node: Node) -> Tensor | None:
    """The product, with a copy of an encoded weight that waits for the other operand."""
    graph = node.inputs[0].graph
    for index in (0, 1):
        encoding, other = graph.encodings.get(node.inputs[index]), node.inputs[1 - index]
        is_waiting = encoding is None or encoding.after is other
        if not (is_waiting or other.is_constant or other in graph.encodings):
            inputs = list(node.inputs)
            inputs[index] = replace(graph.encodings[inputs[index]], after=other).decoded()
            return graph.op(node.op, *inputs, **node.attributes)
    return None


def decode_after_gather(node: Node) -> Tensor | None:
    table, indices = node.inputs
    encoding = table.graph.encodings.get(table)
    if encoding is None or not encoding.is_elementwise:
        return None
    elements, *rest = encoding.parts
    return encoding.decode(elements.op("Gather", indices, **node.attributes), *rest)


def _waiting(x: Tensor | None, other: Tensor) -> Tensor | None:
    """x, reshaped to its own shape joined with none of the other's elements."""
    if x is None or x.rank < 2:
        return x
    graph = x.graph
    bounds = [graph.ints([0])] * 2
    (nothing,) = graph.add_node("Slice", [other.reshape([other.size]), *bounds], {}, [(0,)])
    parts = [graph.ints(x.shape), nothing.cast("int64")]
    (shape,) = graph.add_node("Concat", parts, {"axis": 0}, [(x.rank,)])
    # A leaf, or the next Reshape would skip this one.
    return graph.add_node("Reshape", [x, shape], {}, [x.shape])[0].detach()
