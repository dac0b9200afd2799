"""Everything that a step changes, in the host's memory."""

import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate
from typing import IO, Any

import numpy as np

from ortdata._step import StateLayout

# Past this many bytes, a snapshot lies in a temporary file.
_MAX_SNAPSHOT_IN_MEMORY = 2**26
# So many bytes show that most arrays are not all zeros.
_GLANCE = 4096


class State:
    """The weights that change and the optimizer's slots, with two buffers for each array.

    A step reads one side and writes the other, since the runtime may schedule an update before
    another read of the same weight. The parity of `steps` says which side is current, so a step
    takes effect in one assignment, and an interrupt or an error cannot leave half of one.
    """

    _starts_at_zero = False

    def __init__(self, layout: StateLayout, weights: Mapping[str, np.ndarray]) -> None:
        self.layout = layout
        self.steps = 0
        self.epochs = 0
        # What callbacks have multiplied the optimizer's learning rate by.
        self.rate_scale = 1.0
        self.sides = self._new_sides()
        # Zeros that are not written take no memory until a step does, when the file's weights have
        # been let go.
        slots = {k: x for k, x in layout.initial_slots().items() if x or not self._starts_at_zero}
        self.write({**weights, **slots})

    @property
    def side(self) -> int:
        return self.steps & 1

    @property
    def current(self) -> dict[str, Any]:
        """The arrays that the next step reads, by the names of its inputs."""
        return self.sides[self.side]

    def on_host(self, slots: bool = True) -> dict[str, np.ndarray]:
        """`current`, for reading. Without `slots`, those may be missing."""
        return self.current

    def views(self, slots: bool) -> dict[str, np.ndarray]:
        """What `read` gives, with no copy on the host."""
        return self.layout.views(self.on_host(slots), slots=slots)

    def read(self, *, slots: bool = False) -> dict[str, np.ndarray]:
        """A copy of each weight by its name, and if asked, of each slot as ``weight:slot``."""
        return {name: view.copy() for name, view in self.views(slots).items()}

    def keep(self) -> Mapping[str, np.ndarray]:
        """What `read` gives. Large weights lie in a temporary file, and are read one at a time."""
        views = self.views(slots=False)
        if sum(view.nbytes for view in views.values()) > _MAX_SNAPSHOT_IN_MEMORY:
            with suppress(OSError):
                return _ArraysInFile(views)
        return {name: view.copy() for name, view in views.items()}

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Set those of the arrays that `read` gives. Other names are passed over."""
        self._before_writing()
        for name, view in self.views(slots=True).items():
            if name in arrays:
                view[...] = arrays[name]

    def load(self, steps: int, arrays: Mapping[str, np.ndarray]) -> None:
        """Like `write`, and set the count of steps too."""
        kept = self.views(slots=True) if (steps - self.steps) % 2 else {}
        self.steps = steps
        self.write({**kept, **arrays})

    @contextmanager
    def snapshot(self) -> Iterator[Callable[[], None]]:
        """Gives a function that puts the arrays and the count of steps back as they are now."""

        def restore() -> None:
            self._before_writing()
            self.steps = steps
            copy_back()

        with ExitStack() as files:
            steps, copy_back = self.steps, self._copied(list(self.current.values()), files)
            yield restore

    def is_finite(self) -> bool:
        """Of the slots too: a moment that has overflowed would hold its weight still for good."""
        return all(np.isfinite(array).all() for array in self.current.values())

    def _new_sides(self) -> list[dict[str, Any]]:
        entries = list(self.layout.entries())
        return [{name: self._empty(g.shape, g.dtype) for name, g, _ in entries} for _ in range(2)]

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        return np.empty(shape, dtype)

    def _before_writing(self) -> None:
        """Called when anything but a step changes the arrays."""

    def _copied(self, arrays: Sequence[Any], files: ExitStack) -> Callable[[], object]:
        """Copy the arrays, and give a function that copies them back."""
        if sum(array.nbytes for array in arrays) > _MAX_SNAPSHOT_IN_MEMORY:
            # A full disk costs memory, and not the fit.
            with suppress(OSError):
                return _saved_in_a_file(arrays, files)
        copies = [array.copy() for array in arrays]
        return lambda: list(map(np.copyto, arrays, copies))


class _ArraysInFile(Mapping[str, np.ndarray]):
    """Copies of arrays, in a temporary file that lasts as long as this object."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        starts = accumulate((x.nbytes for x in arrays.values()), initial=0)
        self._places = {name: (next(starts), x.shape, x.dtype) for name, x in arrays.items()}
        self._file: Any = _spilled([*map(np.ascontiguousarray, arrays.values())])
        weakref.finalize(self, self._file.close)

    def __getitem__(self, name: str) -> np.ndarray:
        start, shape, dtype = self._places[name]
        self._file.seek(start)
        self._file.readinto((array := np.empty(shape, dtype)).data)
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({**self},)


def _saved_in_a_file(arrays: Sequence[np.ndarray], files: ExitStack) -> Callable[[], None]:
    """Arrays of zeros are not written. At the start, that is two thirds of Adam's state."""
    zeros: list[np.ndarray] = []
    written: list[np.ndarray] = []
    for array in arrays:
        data = array.reshape(-1).view(np.uint8)
        (written if data[:_GLANCE].any() or data.max(initial=0) else zeros).append(array)
    file: Any = files.enter_context(_spilled(written))

    def copy_back() -> None:
        file.seek(0)
        for array in written:
            file.readinto(array.data)
        for array in zeros:
            array.fill(0)

    return copy_back


def _spilled(arrays: Sequence[np.ndarray]) -> IO[bytes]:
    with ExitStack() as unless_written:
        file = unless_written.enter_context(tempfile.TemporaryFile())
        file.writelines(array.data for array in arrays)
        file.flush()
        unless_written.pop_all()
    return file
