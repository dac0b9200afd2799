"""Sets of positions, as the analysis knows them before any batch, and their masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np

from ortdata._ir import Dim, Tensor
from ortdata._passes.compaction.attention import Attention
from ortdata._passes.compaction.packing import Packing


@dataclass(frozen=True)
class Need:
    """The positions in any of some sets."""

    # Of the batch's positions, needed or not.
    size: Dim
    sets: frozenset["Masked | Picked | Seen | InRows"]
    # With every position that these attend to, however indirectly.
    is_closed: bool = False

    def __or__(self, other: Self) -> "Need":
        return Need(self.size, self.sets | other.sets, self.is_closed or other.is_closed)


@dataclass(frozen=True)
class Masked:
    """Where a mask over the flattened positions holds."""

    mask: Tensor


@dataclass(frozen=True)
class Picked:
    """The positions whose numbers a vector holds: in all its elements, or in the needed ones."""

    numbers: Tensor
    among: Need | None


@dataclass(frozen=True)
class Seen:
    """The keys that some queries of another sequence can see."""

    attention: Attention
    queries: Need


@dataclass(frozen=True)
class InRows:
    """Those of some positions that lie in needed rows, such as rows whose weight is not 0."""

    positions: Need
    rows: Need


class Packings:
    """Builds each need's mask and packing once, from the batch's inputs and targets alone."""

    def __init__(self, self_attentions: Sequence[Attention]) -> None:
        self._attentions = self_attentions
        self._masks: dict[Need, Tensor] = {}
        self._packings: dict[tuple[Need, Tensor | None], Packing] = {}

    def packing(self, need: Need, source: Tensor | None = None) -> Packing:
        if (need, source) not in self._packings:
            mask = self.mask(need)
            with mask.graph.within(None, order=0):
                self._packings[need, source] = Packing.of(mask, source)
        return self._packings[need, source]

    def mask(self, need: Need) -> Tensor:
        if need not in self._masks:
            # In a fixed order, so that the same model always gives the same graph.
            masks = sorted((self._of_set(each, need.size) for each in need.sets), key=_order)
            with masks[0].graph.within(None, order=0):
                # Each set is closed alone, so that a need with more sets never has fewer positions.
                closed = map(self._closed, masks) if need.is_closed else masks
                self._masks[need] = reduce(lambda a, b: a.op("Or", b), closed)
        return self._masks[need]

    def attentions(self, size: Dim) -> list[Attention]:
        """One for each mask under which a sequence of this size attends to itself."""
        fitting = (each for each in self._attentions if each.rows * each.steps == size)
        return list({(each.rows, each.masks): each for each in fitting}.values())

    def _of_set(self, positions: Masked | Picked | Seen | InRows, size: Dim) -> Tensor:
        if isinstance(positions, Masked):
            return positions.mask
        if isinstance(positions, Seen):
            return positions.attention.seen_by(self.mask(positions.queries))
        if isinstance(positions, InRows):
            mask, rows = self.mask(positions.positions), self.mask(positions.rows)
            with mask.graph.within(None, order=0):
                by_row = mask.reshape([rows.size, size // rows.size])
                return (by_row & rows.unsqueeze(1)).reshape([size])
        numbers, graph = positions.numbers, positions.numbers.graph
        if positions.among is not None:
            numbers = numbers.op("Gather", self.packing(positions.among).index)
        with graph.within(None, order=0):
            ones, zeros = graph.full(numbers.shape, 1, np.int64), graph.full([size], 0, np.int64)
            return zeros.op("ScatterElements", numbers, ones).assuming([size]) > 0

    def _closed(self, mask: Tensor) -> Tensor:
        """One step reaches all there is under a causal or a padding mask. If not, all is needed."""
        attentions = self.attentions(mask.size)

        def widened(mask: Tensor) -> Tensor:
            return reduce(lambda a, each: a.op("Or", each.seen_by(mask)), attentions, mask)

        once = widened(mask)
        return once.op("Or", (widened(once) & ~once).cast(np.float32).sum() > 0)


def _order(x: Tensor) -> tuple[int, str]:
    return len(x.name), x.name
