"""Drops the nodes that only cut an input up or join an output, for a caller that binds pointers."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np

from ortdata._ir import Node, Tensor, is_static, reads, unaliased


class View(NamedTuple):
    """Consecutive elements of the array that is bound to `whole`."""

    whole: str
    start: int
    shape: tuple[Any, ...]

    def of(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(-1)[self.start : self.start + prod(self.shape)].reshape(self.shape)


def viewed_outputs(
    outputs: Mapping[str, Tensor], bound: Collection[str]
) -> tuple[dict[str, Tensor], dict[str, View]]:
    """The outputs, with each bound one that is a Concat of rows replaced by its parts."""
    kept, views = {}, {}
    for name, tensor in outputs.items():
        concat = unaliased(tensor).made_by("Concat") if name in bound else None
        if concat is None or not is_row(tensor) or concat["axis"] != 1:
            kept[name] = tensor
            continue
        for part, start in zip(reads(concat), _starts(reads(concat)), strict=True):
            kept[f"{name}:{start}"], views[f"{name}:{start}"] = part, View(name, start, part.shape)
    return kept, views


def viewed_inputs(
    nodes: Sequence[Node], inputs: Sequence[Tensor], bound: Collection[str]
) -> tuple[list[Node], dict[Tensor, View]]:
    """The nodes that must still run, and the tensors that are mere views of a bound input."""
    views = {x: View(x.name, 0, x.shape) for x in inputs if x.name in bound}
    kept = []
    for node in nodes:
        source = views.get(reads(node)[0]) if node.inputs else None
        if source is None or (starts := _offsets(node)) is None:
            kept.append(node)
            continue
        for part, start in zip(node.outputs, starts, strict=True):
            views[part] = View(source.whole, source.start + start, part.shape)
    return kept, {x: view for x, view in views.items() if x.node is not None}


def _offsets(node: Node) -> list[int] | None:
    """Where each output begins in the first input, if each is one stretch of it."""
    if not all(x.known_shape is not None and is_static(x.shape) for x in node.outputs):
        return None
    source, *settings = reads(node)
    if node.op == "Reshape":
        return [0]
    if node.op == "Split" and is_row(source) and node["axis"] == 1:
        return _starts(node.outputs)
    if node.op == "Slice" and is_row(source) and len(settings) == 4:
        start, _, axis, step = (x.scalar for x in settings)
        if (axis, step) == (1, 1) and start is not None and start >= 0:
            return [start]
    return None


def is_row(tensor: Tensor) -> bool:
    """Whether its shape is (1, n), for a known n."""
    shape = tensor.known_shape
    return shape is not None and is_static(shape) and len(shape) == 2 and shape[0] == 1


def _starts(parts: Sequence[Tensor]) -> list[int]:
    return list(accumulate((cast(int, part.size) for part in parts[:-1]), initial=0))
