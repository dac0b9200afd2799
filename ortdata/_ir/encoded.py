"""Frozen weights that stay in memory as the file has them: quantized.

Each matmul decodes such a weight for itself, once its other operand is ready. Left to itself,
the runtime would decode every weight at the start, and keep them all for the backward pass. The
native matmul decodes a few columns at a time, and for that gets the weight's `Codes`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ortdata._ir.tensor import Node, Tensor

# A weight of fewer elements may as well be decoded once, as the session loads.
_LARGE = 2**14
# By the name of a type that takes a byte: the bits that count, and the one that is the sign.
_INTEGERS = {"uint8": (255, 0), "int8": (255, 128), "uint4": (15, 0), "int4": (15, 8)}


@dataclass(frozen=True)
class Codes:
    """A matrix whose elements are ``(integer - zero) * scale``, as the native kernels read it."""

    # The integers as words of 32 bits, then the scale and the zero of each block.
    tensors: Sequence[Tensor]
    settings: dict[str, int]

    @classmethod
    def of(
        cls,
        integers: Tensor,
        scales: np.ndarray,
        zeros: np.ndarray,
        block: tuple[int, int],
        bits: int = 8,
    ) -> Self | None:
        """None for what no kernel reads. With 4 bits, each of the bytes holds two integers."""
        graph, array = integers.graph, integers.value
        assert array is not None
        shift = (block[1] - 1).bit_length()
        if block[1] >= array.shape[1] * 8 // bits:
            shift = max(shift, 4)
        elif block[1] != 1 << shift or 0 < shift < 4:
            return None
        if array.dtype.name not in _INTEGERS or bits not in (4, 8) or array.size % 4:
            return None
        mask, flip = _INTEGERS[array.dtype.name if bits == 8 else "uint4"]
        words = np.ascontiguousarray(array).reshape(-1).view(np.uint8).view(np.int32)
        # Flipping the sign adds it to the integer.
        tensors = [*map(graph.constant, (words, scales, zeros.astype(np.float32) + flip))]
        settings = {"bits": bits, "mask": mask, "flip": flip, "rows": block[0], "shift": shift}
        return cls(tensors, settings)


@dataclass(frozen=True)
class Encoding:
    """`decode(*parts)` is the weight. The first part holds its elements."""

    decode: Callable[..., Tensor]
    parts: Sequence[Any]
    # Whether some rows of the first part decode to those rows of the weight.
    is_elementwise: bool = False
    # Where the graph's back end decodes in its kernels.
    codes: Codes | None = None
    # The tensor for which this copy waits.
    after: Tensor | None = None

    def decoded(self) -> Tensor:
        waits = self.after is not None and self.codes is None
        weight = self.decode(*(_waiting(x, self.after) if waits else x for x in self.parts))
        size = weight.size
        if not (isinstance(size, int) and size >= _LARGE and self._is_frozen):
            return weight
        if codes := self.codes:
            (weight,) = weight.graph.composite(
                "Dequantize", codes.tensors, codes.settings, [weight]
            )
        leaf = weight.detach()
        leaf.graph.encodings[leaf] = self
        return leaf

    @property
    def _is_frozen(self) -> bool:
        return all(x is None or x.is_constant for x in self.parts)


def decode_for_matmul(node: Node) -> Tensor | None:
    """The matmul, with a copy of an encoded weight that waits for the other operand."""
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


def _waiting(x: Tensor | None, other: Any) -> Tensor | None:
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
