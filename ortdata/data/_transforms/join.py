"""Stages that join several parents, or several passes over one."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ortdata.data import _trees
from ortdata.data._stage import IdLayout, Stage, computed_once, offsets
from ortdata.data._trees import Column, Tree

_PASSES_PER_ENDLESS_EPOCH = 2**48
# Joining a Dataset to itself doubles its parts each time.
_MAX_FLAT = 1024


class Join(Stage):
    """Sends each index to one part, and puts the answers back in order."""

    # Sources whose ids come before those of the parents' own.
    earlier: tuple[Stage, ...] = ()

    def __init__(self, parents: Sequence[Stage]) -> None:
        if len({parent.batch_depth for parent in parents}) > 1:
            raise ValueError(
                "Some of these Datasets are batched and some are not. Batch all or none."
            )
        self.follow(parents)

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each index's part, and its place there."""
        raise NotImplementedError

    def part(self, number: int, epoch: int) -> tuple[Stage, int]:
        """A part's stage, and the epoch in which it is read."""
        return self.parents[number], epoch

    @computed_once
    def sources(self) -> tuple[Stage, ...]:
        return tuple(dict.fromkeys([*self.earlier, *super().sources]))

    def count(self) -> int:
        return sum(parent.length for parent in self.parents)

    def read(self, indices: np.ndarray, epoch: int) -> Tree:
        return self._gather(indices, epoch, lambda stage, *where: stage.read(*where))

    def get(self, index: int, epoch: int) -> Tree:
        parts, places = self.locate(np.array([index]))
        stage, part_epoch = self.part(int(parts[0]), epoch)
        return stage.get(int(places[0]), part_epoch)

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray | None:
        return self._gather(indices, epoch, lambda stage, *where: stage.sizes(*where))

    def ids(self, indices: np.ndarray, epoch: int) -> Column:
        return self._gather(
            indices, epoch, lambda stage, *where: self._renumber(stage.ids(*where), stage)
        )

    @computed_once
    def layout(self) -> IdLayout:
        layouts = [source.layout for source in self.sources]
        starts = offsets([layout.n_ids for layout in layouts])
        placed = list(zip(layouts, starts, strict=False))
        files = np.concatenate([start + layout.file_starts for layout, start in placed])
        if all(layout.run_starts is None for layout in layouts):
            return IdLayout(int(starts[-1]), files)
        runs = [
            start + layout.run_starts for layout, start in placed if layout.run_starts is not None
        ]
        return IdLayout(int(starts[-1]), files, np.unique(np.concatenate([starts[:-1], *runs])))

    @computed_once
    def _id_starts(self) -> dict[Stage, int]:
        starts = offsets([source.layout.n_ids for source in self.sources[:-1]])
        return dict(zip(self.sources, starts.tolist(), strict=True))

    def _renumber(self, ids: Any, stage: Stage) -> Column:
        """A parent's ids count through its own sources, and ours through all parents' sources."""
        if isinstance(ids, list):
            return [self._renumber(row, stage) for row in ids]
        sources = stage.sources
        if sources == self.sources[: len(sources)]:
            return ids
        ours = np.array([self._id_starts[source] for source in sources])
        theirs = offsets([source.layout.n_ids for source in sources[:-1]])
        shifts = (ours - theirs)[np.searchsorted(theirs, ids, side="right") - 1]
        return np.where(ids < 0, ids, ids + shifts)

    def _gather(self, indices: np.ndarray, epoch: int, fetch: Callable[..., Tree]) -> Tree:
        parts, places = self.locate(indices)

        def from_part(number: int, chosen: np.ndarray) -> Tree:
            stage, part_epoch = self.part(number, epoch)
            return fetch(stage, places[chosen], part_epoch)

        return _trees.gather(parts, from_part)


class Repeat(Join, kind="repeat"):
    """Each pass is another epoch of the parent, so a shuffle before it is new each time."""

    def __init__(self, parent: Stage, times: int | None) -> None:
        super().__init__([parent])
        self.times = times
        self.endless = times is None

    def count(self) -> int:
        return self.parents[0].length * (self.times or 0)

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.parents[0].length == 0:
            raise ValueError("This Dataset has no elements, so it cannot be repeated for ever.")
        return np.divmod(indices, self.parents[0].length)

    def part(self, number: int, epoch: int) -> tuple[Stage, int]:
        passes = self.times or _PASSES_PER_ENDLESS_EPOCH
        return self.parents[0], epoch * passes + number % passes

    def describe(self) -> str:
        return f"{self.parents[0].describe()}.repeat({'' if self.endless else self.times})"


class Concatenate(Join, kind="concatenate"):
    """One parent after another.

    The first `n_earlier` stages are not read: they are sources whose ids come first. `grouping` is
    how `describe` brackets the parents, if they come from concatenating concatenations.
    """

    def __init__(self, *stages: Stage, n_earlier: int = 0, grouping: str | None = None) -> None:
        if any(parent.endless for parent in stages[:-1]):
            raise ValueError("Nothing can follow a Dataset that repeats for ever. Repeat last.")
        super().__init__(stages[n_earlier:])
        self.earlier, self.n_earlier, self.grouping = stages[:n_earlier], n_earlier, grouping

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return self.earlier + self.parents

    @computed_once
    def _starts(self) -> np.ndarray:
        return offsets([parent.length for parent in self.parents[:-1]])

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = self._starts
        parts = np.maximum(np.searchsorted(starts, indices, side="right") - 1, 0)
        return parts, indices - starts[parts]

    def chunks(self, epoch: int) -> Iterator[Tree]:
        for parent in self.parents:
            yield from parent.chunks(epoch)

    def describe(self) -> str:
        return self.template().format(*(parent.describe() for parent in self.parents))

    def template(self) -> str:
        parts = " + ".join(["{}"] * len(self.parents))
        return self.grouping or (parts if len(self.parents) == 1 else f"({parts})")


def concatenate(first: Stage, second: Stage) -> Concatenate:
    """One flat stage, however many calls have led to it, so that a look-up takes one step."""
    parents: list[Stage] = []
    templates = []
    for stage in (first, second):
        if type(stage) is Concatenate and not stage.earlier and len(stage.parents) < _MAX_FLAT:
            parents += stage.parents
            templates.append(stage.template())
        else:
            parents.append(stage)
            templates.append("{}")
    return Concatenate(*parents, grouping=f"({' + '.join(templates)})")


class Interleave(Join, kind="interleave"):
    """`block` elements in turn from each of `cycle` open parents, in tf.data's order."""

    def __init__(self, *stages: Stage, cycle: int, block: int) -> None:
        super().__init__(stages)
        self.cycle, self.block = min(cycle, len(stages)), block
        if self.endless and not (self.cycle == len(stages) and all(s.endless for s in stages)):
            raise ValueError(
                "To interleave a Dataset that repeats for ever, all must do so, and cycle_length "
                "must cover them all."
            )

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.endless:
            turns, within = np.divmod(indices, self.block)
            return turns % self.cycle, turns // self.cycle * self.block + within
        starts = offsets([parent.length for parent in self.parents])
        joined = self._order[indices]
        parts = np.searchsorted(starts, joined, side="right") - 1
        return parts, joined - starts[parts]

    @computed_once
    def _order(self) -> np.ndarray:
        free_turns = list(range(self.cycle))
        turns = []
        for parent in self.parents:
            first = heapq.heappop(free_turns)
            turns.append(first + np.arange(parent.length) // self.block * self.cycle)
            # A parent that ends with a full block uses up one more turn to show that it is empty.
            heapq.heappush(free_turns, first + (parent.length // self.block + 1) * self.cycle)
        return np.argsort(np.concatenate(turns), kind="stable")

    def describe(self) -> str:
        parts = ", ".join(parent.describe() for parent in self.parents)
        return f"interleave([{parts}], {self.cycle}, {self.block})"
