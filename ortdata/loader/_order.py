"""Which rows make up each batch of an epoch. Pure arithmetic, which touches no data."""

import copy
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

# Users' orders depend on these four, so they never change.
_WORD = 2**32
_SHUFFLED_WHOLE = 2**21
_DEALT_AT_ONCE = 2**17
_PILES = 256

_LAST_BATCH = ("short", "drop", "overlap")


def check_integer(value: Any, name: str, minimum: int | None = None) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise ValueError(f"{name} is {value!r:.80}, but must be an integer.")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} is {value}, but must be at least {minimum}.")
    return int(value)


def check_seed(seed: object) -> int:
    """The seed as a plain integer. None picks one, and leaves numpy's global state alone."""
    return secrets.randbits(32) if seed is None else check_integer(seed, "seed", 0)


def permutation(n: int, seed: int, epoch: int) -> np.ndarray:
    """An order of `n` rows, the same in every release: numpy freezes RandomState's stream."""
    key = [seed % _WORD, epoch % _WORD]
    while (seed := seed // _WORD) | (epoch := epoch // _WORD):
        key += [seed % _WORD, epoch % _WORD]
    rng = np.random.RandomState(key)
    return rng.permutation(n) if n <= _SHUFFLED_WHOLE else _dealt_permutation(n, rng)


def _dealt_permutation(n: int, rng: np.random.RandomState) -> np.ndarray:
    """Deal each row to a random pile, then shuffle each pile (Rao and Sandelius's method).

    Every order is as likely as under one shuffle, which would miss the cache at each swap.
    """
    # Sampling the piles twice, first to size them, takes less memory than keeping them.
    sizes = sum(np.bincount(piles, minlength=_PILES) for _, piles in _deal(n, copy.deepcopy(rng)))
    order, ends = np.empty(n, np.intp), np.cumsum(sizes)
    free = (ends - sizes).tolist()
    for first, piles in _deal(n, rng):
        rows = piles.argsort(kind="stable") + first
        bounds = [0, *np.bincount(piles, minlength=_PILES).cumsum().tolist()]
        for pile, (low, high) in enumerate(pairwise(bounds)):
            order[free[pile] : free[pile] + high - low] = rows[low:high]
            free[pile] += high - low
    for pile_rows in np.split(order, ends[:-1]):
        rng.shuffle(pile_rows)
    return order


def _deal(n: int, rng: np.random.RandomState) -> Iterator[tuple[int, np.ndarray]]:
    """A row's number, and the piles of the rows from there on, a stretch at a time."""
    for first in range(0, n, _DEALT_AT_ONCE):
        yield first, rng.randint(_PILES, size=min(_DEALT_AT_ONCE, n - first), dtype=np.uint8)


def check_indices(order: Any, n: int, epoch: int) -> np.ndarray:
    """A copy of what a user's `order(epoch)` gave, which may be a buffer that it reuses."""
    indices = np.array(order)
    if indices.ndim != 1 or indices.size == 0 or indices.dtype.kind not in "iu":
        raise ValueError(
            f"order({epoch}) gave {indices.dtype} values of shape {indices.shape}, but must give "
            "a vector of one or more integer row indices."
        )
    if indices.min() < 0 or indices.max() >= n:
        raise ValueError(
            f"order({epoch}) gave indices from {indices.min()} to {indices.max()}, but the rows "
            f"are numbered from 0 to {n - 1}."
        )
    return indices.astype(np.intp, copy=False)


class BatchRange(NamedTuple):
    """Consecutive batches of `rows` rows each, by where they start in the epoch's order."""

    starts: range | np.ndarray
    rows: int


@dataclass(frozen=True)
class Batching:
    """How a sequence of rows is cut into batches, and which share of each is taken."""

    batch_size: int
    last_batch: str
    shard: tuple[int, int] | None

    @classmethod
    def checked(cls, batch_size: Any, last_batch: Any, shard: Any) -> "Batching":
        if last_batch not in _LAST_BATCH:
            raise ValueError(f"last_batch is {last_batch!r:.80}, but must be one of {_LAST_BATCH}.")
        return cls(check_integer(batch_size, "batch_size"), last_batch, _check_shard(shard))

    def size(self, n: int) -> int:
        return self.batch_size if 0 < self.batch_size < n else n

    def count(self, n: int) -> int:
        full, rest = divmod(n, self.size(n))
        return full + (rest > 0 and self.last_batch != "drop")

    def ranges(
        self, n: int, first: int = 0, shuffle: tuple[int, int] | None = None
    ) -> list[BatchRange]:
        """This shard's share of the batches from `first` on.

        `shuffle` is a seed and an epoch, by which the full batches are reordered.
        """
        size = self.size(n)
        full, rest = divmod(n, size)
        starts: range | np.ndarray = range(0, full * size, size)
        if shuffle is not None:
            starts = permutation(full, *shuffle)
            starts *= size
        ranges = [BatchRange(starts[first:], size)]
        if first <= full < self.count(n):
            rows = size if self.last_batch == "overlap" else rest
            ranges.append(BatchRange(range(n - rows, n, rows), rows))
        return [self._share(batches) for batches in ranges if len(batches.starts)]

    def _share(self, batches: BatchRange) -> BatchRange:
        if self.shard is None:
            return batches
        index, count = self.shard
        rows, spare = divmod(batches.rows, count)
        skip, starts = index * rows + min(index, spare), batches.starts
        if isinstance(starts, range):
            starts = range(starts.start + skip, starts.stop + skip, starts.step)
        else:
            starts = starts + skip
        return BatchRange(starts, rows + (index < spare))


def _check_shard(shard: Any) -> tuple[int, int] | None:
    if shard is None:
        return None
    match shard:
        case (Integral(), Integral()) if 0 <= int(shard[0]) < int(shard[1]):
            return int(shard[0]), int(shard[1])
    raise ValueError(f"shard is {shard!r:.80}, but must be (index, count) with 0 <= index < count.")
