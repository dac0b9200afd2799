"""Activation checkpointing: keeps a few values, and computes the rest again for the backward pass.

The forward graph is cut into segments where little is passed on. The backward pass then reads
copies of each segment's nodes, which run from the values at its start just as they are needed.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import attrgetter

import numpy as np

from ortdata._autodiff import Gradients, pull_back, with_gradient
from ortdata._ir import Node, Tensor, all_reads, ancestors, kernel_reads, typical
from ortdata._passes.forward import Forward

_MOST_SEGMENTS = 128
_ADDABLE = ("float32", "float64", "int32", "int64")


def recompute(forward: Forward) -> Forward:
    if not forward.recomputes:
        return forward

    def backward(places: Sequence[int], upstream: Mapping[int, Tensor]) -> Gradients:
        outputs = [forward.outputs[place] for place in upstream]
        start = outputs[0].graph.next_order()
        grads = pull_back(outputs, [*upstream.values()], [forward.weights[at] for at in places])
        _Segments(forward, grads, start).copy_all()
        return grads

    return replace(forward, outputs=with_gradient(forward.outputs, forward.weights, backward))


class _Segments:
    """The forward graph's segments, and the backward pass, whose nodes come after `start`."""

    def __init__(self, forward: Forward, grads: Sequence[Tensor], start: int) -> None:
        nodes = ancestors([*forward.outputs, *grads], all_reads)
        self._backward = [node for node in nodes if node.order > start]
        self._varying = _varying(nodes, set(forward.weights))
        running = sorted(ancestors(grads, kernel_reads), key=attrgetter("order"))
        self._running = [node for node in running if node.order > start]
        saved = {x for node in self._running for x in kernel_reads(node)} & self._varying
        layers = sorted(ancestors(forward.outputs, kernel_reads), key=attrgetter("order"))
        last_read = {x: at for at, node in enumerate(layers) for x in kernel_reads(node)}
        cuts = _best_cuts(*self._costs(layers, saved, last_read))
        # The order at which each segment but the last ends. The last is not computed again.
        self._ends = [layers[cut].order for cut in cuts]
        self._kept = {
            x
            for x, at in last_read.items()
            if x.node and self._segment(layers[at]) != self._segment(x.node)
        }

    def copy_all(self) -> None:
        readers: dict[int, dict[Node, None]] = defaultdict(dict)
        for node in sorted(self._backward, key=attrgetter("order")):
            for x in all_reads(node):
                if (segment := self._copied_in(x)) is not None:
                    readers[segment][node] = None
        since = 0
        for segment, nodes in readers.items():
            first = next(iter(nodes))
            until = bisect_left(self._running, first.order, key=attrgetter("order"))
            self._copy(segment, nodes, _zero_after(self._running[since:until], first))
            since = until

    def _copy(self, segment: int, readers: Collection[Node], zero: Tensor) -> None:
        def inside(node: Node) -> list[Tensor]:
            return [x for x in all_reads(node) if self._copied_in(x) == segment]

        copies: dict[Tensor, Tensor] = {}

        def value(x: Tensor) -> Tensor:
            if x in copies or x not in self._varying or not _is_array(x):
                return copies.get(x, x)
            return x + zero.cast(x.dtype)

        for node in ancestors([x for reader in readers for x in inside(reader)], inside):
            copies |= zip(node.outputs, node.graph.copy(node, value), strict=True)
        for node in readers:
            node.graph.rewire(node, lambda x: copies.get(x, x))

    def _segment(self, node: Node) -> int:
        return bisect_right(self._ends, node.order)

    def _copied_in(self, x: Tensor) -> int | None:
        """The segment that computes x again, if one does."""
        node = x.node
        if node is None or x in self._kept or x not in self._varying or not _can_repeat(node):
            return None
        return segment if (segment := self._segment(node)) < len(self._ends) else None

    def _costs(
        self, layers: Sequence[Node], saved: set[Tensor], last_read: Mapping[Tensor, int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Before each node, the elements saved for the backward pass, and those yet to be read."""
        made, live = np.zeros((2, len(layers) + 1))
        for at, node in enumerate(layers):
            for x in self._varying.intersection(node.outputs):
                size = 0 if x.known_shape is None else typical(x.size)
                made[at + 1] += size * (x in saved)
                live[at + 1 : last_read.get(x, at) + 1] += size
        return made.cumsum(), live


def _varying(nodes: Sequence[Node], weights: set[Tensor]) -> set[Tensor]:
    """The tensors that depend on the batch or on the step's seed, and not on their shapes alone."""
    fixed = {x for node in ancestors(weights, all_reads) for x in all_reads(node)} | weights
    leaves = (x for node in nodes for x in all_reads(node) if x.node is None and x.value is None)
    varying = set(leaves) - fixed
    for node in nodes:
        if not varying.isdisjoint(all_reads(node)):
            varying.update(x for x in node.outputs if x.value is None)
    return varying


def _can_repeat(node: Node) -> bool:
    """A subgraph reads outer values by name, so a copy would read the same ones.

    A Lookup takes the batch from all the rows on a device, and its copy would add a zero to all.
    """
    return not (node.captures or node.operator.is_random or node.op == "Lookup")


def _is_array(x: Tensor) -> bool:
    """Whether standard operators can add to x."""
    return x.known_shape is not None and x.dtype.name in _ADDABLE and not x.is_private


def _zero_after(nodes: Sequence[Node], reader: Node) -> Tensor:
    """A zero that the runtime can compute only after these nodes, and cannot tell to be one.

    It would otherwise merge each copy with its original, or run every segment at once.
    """
    read = {x for node in nodes for x in kernel_reads(node)}
    ends = [x for node in nodes for x in node.outputs if x not in read and _is_array(x)]
    firsts = (x.reshape([x.size]).slice(0, 0, 1).cast(np.float32).sum() for x in ends)
    return reduce(Tensor.__add__, firsts, reader.graph.constant(0, np.float32)) > np.inf


def _best_cuts(made: np.ndarray, live: np.ndarray) -> list[int]:
    """The cuts for which the kept values and the largest segment add up to least.

    A segment counts twice, for the gradients of its values.
    """
    best, chosen, limit = 2 * made[-1], list[int](), made[-1]
    while (limit := limit / 2**0.5) > made[-1] / _MOST_SEGMENTS:
        kept, previous = np.zeros(len(made)), [0] * len(made)
        for at, first in enumerate(np.searchsorted(made, made - limit)[1:], 1):
            previous[at] = (first := min(first, at - 1)) + int(kept[first:at].argmin())
            kept[at] = kept[previous[at]] + live[at]
        cuts = [len(made) - 1]
        while cuts[-1]:
            cuts.append(previous[cuts[-1]])
        if (peak := kept[-1] + 2 * np.diff(made[cuts[::-1]]).max()) < best:
            best, chosen = peak, cuts[-2:0:-1]
    return chosen
