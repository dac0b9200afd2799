"""Everything that a step changes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortdata._step import Layout


@dataclass(frozen=True)
class Snapshot:
    steps: int
    arrays: dict[str, Any]


class State:
    """Two buffers for each array: a step reads one and writes the other.

    The runtime may schedule an update before another read of the same weight, so an output never
    shares a buffer with an input. The parity of `steps` says which side is current, so a step
    takes effect in one assignment, and an interrupt or an error cannot leave half of one.
    """

    def __init__(self, layout: Layout, weights: Mapping[str, np.ndarray]) -> None:
        self.layout = layout
        self.steps = 0
        self.epochs = 0
        # What callbacks have multiplied the optimizer's learning rate by.
        self.rate_scale = 1.0
        self.sides: list[dict[str, Any]] = [{}, {}]
        for name, group, slot in layout.entries():
            start = 0 if slot is None else group.slots[slot]
            self.sides[0][name] = self._placed(np.full(group.shape, start, group.dtype))
            self.sides[1][name] = self._placed(np.empty(group.shape, group.dtype))
        self.write(weights)

    @property
    def side(self) -> int:
        return self.steps & 1

    def on_host(self, slots: bool = True) -> dict[str, np.ndarray]:
        """The current side, for reading. Without `slots`, those may be missing."""
        return self.sides[self.side]

    def read(self, *, slots: bool = False) -> dict[str, np.ndarray]:
        """A copy of each weight by its name, and if asked, of each slot as ``weight:slot``."""
        return {name: view.copy() for name, view in self._views(slots).items()}

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Set those of the arrays that `read` gives. Other names are passed over."""
        for name, view in self._views(slots=True).items():
            if name in arrays:
                view[...] = arrays[name]

    def snapshot(self) -> Snapshot:
        return Snapshot(self.steps, self.read(slots=True))

    def restore(self, snapshot: Snapshot) -> None:
        self.steps = snapshot.steps
        self.write(snapshot.arrays)

    def is_finite(self) -> bool:
        current = self.sides[self.side]
        return _all_finite(current[name] for name, _, slot in self.layout.entries() if slot is None)

    def _placed(self, array: np.ndarray) -> Any:
        return array

    def _views(self, slots: bool) -> dict[str, np.ndarray]:
        current = self.on_host(slots)
        return {
            group.key(member, slot): view
            for name, group, slot in self.layout.entries()
            if slots or slot is None
            for member, view in group.views(current[name]).items()
        }


def _all_finite(arrays: Iterable[np.ndarray]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)
