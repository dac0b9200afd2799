"""Everything that a step changes."""

import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from types import MappingProxyType
from typing import IO, Any

import numpy as np

from ortdata._backends import InPlace
from ortdata._step import Layout

# Past this many bytes, a snapshot lies in a temporary file.
_MAX_SNAPSHOT_IN_MEMORY = 2**26


@dataclass(frozen=True)
class Snapshot:
    """The state at one step. Its arrays are by the names that `State.read` gives."""

    steps: int
    arrays: dict[str, Any]

    def close(self) -> None:
        """Let go of what is not in memory."""


@dataclass(frozen=True)
class _Copy(Snapshot):
    """Its arrays are by their names in `State.sides`, or else end to end in the file."""

    file: IO[bytes] | None = None

    def close(self) -> None:
        if self.file is not None:
            self.file.close()


class State:
    """Two buffers for each array: a step reads one and writes the other.

    The runtime may schedule an update before another read of the same weight, so an output never
    shares a buffer with an input. The parity of `steps` says which side is current, so a step
    takes effect in one assignment, and an interrupt or an error cannot leave half of one.
    """

    # Whether a step has declined to write what it computed.
    has_refused = False
    # Which outputs are written over their inputs, and what such an update needs besides.
    update: InPlace | None = None
    bookkeeping: Mapping[str, np.ndarray] = MappingProxyType({})

    def __init__(self, layout: Layout, weights: Mapping[str, np.ndarray]) -> None:
        self.layout = layout
        self.steps = 0
        self.epochs = 0
        # What callbacks have multiplied the optimizer's learning rate by.
        self.rate_scale = 1.0
        self.sides = self._new_sides()
        self.write(weights)

    @property
    def side(self) -> int:
        return self.steps & 1

    def commit(self) -> bool:
        """Make the step that has just run count. False if it was refused."""
        self.steps += 1
        return True

    def rewind(self, steps: int) -> None:
        """Undo the last step, if one was taken since `steps`."""
        self.steps = steps
        self.forget_refusal()

    def forget_refusal(self) -> None:
        """Take steps again."""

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
        current = self.sides[self.side]
        if sum(array.nbytes for array in current.values()) > _MAX_SNAPSHOT_IN_MEMORY:
            # A full disk costs memory, and not the fit.
            with suppress(OSError):
                return _Copy(self.steps, {}, _spilt(current.values()))
        return _Copy(self.steps, {name: array.copy() for name, array in current.items()})

    def restore(self, snapshot: Snapshot) -> None:
        self.rewind(snapshot.steps)
        if not isinstance(snapshot, _Copy):
            self.write(snapshot.arrays)
            return
        if snapshot.file is not None:
            snapshot.file.seek(0)
        for name, array in self.sides[self.side].items():
            if snapshot.file is None:
                array[...] = snapshot.arrays[name]
            else:
                snapshot.file.readinto(array.data)  # type: ignore[attr-defined]

    def is_sound(self) -> bool:
        """Whether every step so far has given finite weights."""
        return not self.has_refused and self.is_finite()

    def is_finite(self) -> bool:
        current = self.sides[self.side]
        return _all_finite(current[name] for name, _, slot in self.layout.entries() if slot is None)

    def _new_sides(self) -> list[dict[str, Any]]:
        sides: list[dict[str, Any]] = [{}, {}]
        for name, group, slot in self.layout.entries():
            start = 0 if slot is None else group.slots[slot]
            sides[0][name] = self._placed(np.full(group.shape, start, group.dtype))
            sides[1][name] = self._placed(np.empty(group.shape, group.dtype))
        return sides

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


def _spilt(arrays: Iterable[np.ndarray]) -> IO[bytes]:
    with ExitStack() as unless_written:
        file = unless_written.enter_context(tempfile.TemporaryFile())
        file.writelines(array.data for array in arrays)
        file.flush()
        unless_written.pop_all()
    return file
