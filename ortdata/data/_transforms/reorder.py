"""Stages that only pick or permute indices."""

import numpy as np

from ortdata.data._stage import Stage, Transform, id_ranges
from ortdata.data._trees import Column, Tree
from ortdata.loader import permutation

# A shuffle buffer drains after this many times its size, so that an order takes bounded memory.
_BUFFERS_PER_SPAN = 64
_MIN_SPAN = 2**16


class Reindex(Transform):
    """Gives the parent's elements at other indices."""

    def locate(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        raise NotImplementedError

    def read(self, indices: np.ndarray, epoch: int) -> Tree:
        return self.parent.read(self.locate(indices, epoch), epoch)

    def get(self, index: int, epoch: int) -> Tree:
        return self.parent.get(int(self.locate(np.array([index]), epoch)[0]), epoch)

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray | None:
        return self.parent.sizes(self.locate(indices, epoch), epoch)

    def ids(self, indices: np.ndarray, epoch: int) -> Column:
        return self.parent.ids(self.locate(indices, epoch), epoch)


class Slice(Reindex, kind="slice"):
    """Every `step`-th element from `start` to `stop`."""

    def __init__(
        self, parent: Stage, name: str, start: int = 0, stop: int | None = None, step: int = 1
    ) -> None:
        super().__init__(parent)
        self.name, self.start, self.stop, self.step = name, start, stop, step
        self.endless = parent.endless and stop is None

    def count(self) -> int:
        available = self.stop if self.parent.endless else self.parent.length
        return len(range(available or 0)[self.start : self.stop : self.step])

    def locate(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return self.start + self.step * indices

    def describe(self) -> str:
        return f"{self.parent.describe()}.{self.name}"


def require_fixed_order(stage: Stage, method: str) -> None:
    if stage.reorders:
        raise ValueError(
            f"This Dataset is shuffled anew each epoch, so rows would leak between the parts that "
            f"{method} cuts. Put {method} before the shuffle, or use shuffle(seed, "
            "reshuffle=False). For n new elements in each epoch, use repeat().take(n)."
        )


class Shuffle(Reindex, kind="shuffle"):
    """Puts all elements in an order that the seed and the epoch decide."""

    def __init__(self, parent: Stage, seed: int, reshuffle: bool, seed_given: bool = True) -> None:
        super().__init__(parent)
        self.seed, self.reshuffle = seed, reshuffle
        self.seed_given = seed_given
        self.unseeded |= not seed_given
        self.reorders |= reshuffle
        self.varies |= reshuffle
        # A checkpoint restores only a seed that reshuffles. A fixed order may be what separates
        # the parts of a split, so there the seed has to match.
        self.is_random = reshuffle

    def permutation(self, n: int, epoch: int, part: int = 0) -> np.ndarray:
        """Part 0 is the loader's order for this seed and epoch; other parts are independent."""
        return permutation(n, self.seed, (epoch if self.reshuffle else 0) + (part % 2**48) * 2**256)

    def order(self, epoch: int) -> np.ndarray:
        return self.permutation(self.length, epoch)

    def locate(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        def compute() -> np.ndarray:
            return self.order(epoch).astype(np.min_scalar_type(self.length))

        return self.table(epoch if self.reorders else 0, compute)[indices].astype(np.int64)

    def options(self) -> list[str]:
        return [] if self.reshuffle else [f"seed={self.seed}", "reshuffle=False"]

    def describe(self) -> str:
        return f"{self.parent.describe()}.shuffle({', '.join(self.options())})"


class FileShuffle(Shuffle, kind="file_shuffle"):
    """The files in a random order, each with its rows together, and shuffled if `within`."""

    def __init__(
        self, parent: Stage, seed: int, reshuffle: bool, within: bool, seed_given: bool = True
    ) -> None:
        super().__init__(parent, seed, reshuffle, seed_given)
        self.within = within

    def order(self, epoch: int) -> np.ndarray:
        starts = self.layout.file_starts
        files = np.searchsorted(starts, id_ranges(self.parent, epoch)[0], side="right") - 1
        ranks = self.permutation(len(starts), epoch, part=-1)[files]
        rows = self.permutation(self.length, epoch) if self.within else np.arange(self.length)
        return rows[np.argsort(ranks[rows], kind="stable")]

    def options(self) -> list[str]:
        return [*super().options(), "by_file=True", *["buffer=1"] * (not self.within)]


class BufferShuffle(Shuffle, kind="buffer_shuffle"):
    """Moves each element by fewer than `buffer` places, so that reads stay close together."""

    def __init__(
        self, parent: Stage, seed: int, reshuffle: bool, buffer: int, seed_given: bool = True
    ) -> None:
        super().__init__(parent, seed, reshuffle, seed_given)
        self.buffer = buffer
        self.span = max(_MIN_SPAN, buffer * _BUFFERS_PER_SPAN)

    def locate(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        spans, places = np.divmod(indices, self.span)
        for span in np.unique(spans).tolist():
            chosen = spans == span
            places[chosen] = self._order_of(span, epoch)[places[chosen]]
        return spans * self.span + places

    def _order_of(self, span: int, epoch: int) -> np.ndarray:
        def compute() -> np.ndarray:
            n = self.span if self.endless else min(self.span, self.length - span * self.span)
            shifts = self.permutation(n, epoch, span)
            if self.buffer >= n:
                return shifts
            return np.argsort(np.arange(n) + shifts * (self.buffer / n), kind="stable")

        return self.table((epoch, span), compute)

    def options(self) -> list[str]:
        return [*super().options(), f"buffer={self.buffer}"]
