"""What the training rows show of each column: its scale, its gaps or its categories."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from ortdata.data import Column
from ortdata.tabular._card import regular
from ortdata.tabular._categories import note_lookalikes
from ortdata.tabular._notes import note

MAX_CATEGORIES = 1_000
# Past this many distinct values the rarer half is forgotten, which bounds the memory.
_MAX_COUNTED = 50_000
_ROW_LABEL = re.compile(r"(row[ _]?)?(id|index|no\.?|nr\.?|number)|row|unnamed: 0|column_1", re.I)


class Moments:
    """The mean and spread of each element's finite values, merged block by block."""

    def __init__(self, size: int) -> None:
        self.rows = 0
        self.count, self.mean, self._squares = np.zeros((3, size))

    def add(self, values: np.ndarray) -> None:
        values = values.reshape(-1, len(self.mean)).astype(np.float64)
        known = np.isfinite(values)
        count = known.sum(axis=0)
        total = np.maximum(self.count + count, 1)
        with np.errstate(over="ignore", invalid="ignore"):
            mean = values.sum(axis=0, where=known) / np.maximum(count, 1)
            shift = mean - self.mean
            self._squares += np.square(values - mean).sum(axis=0, where=known)
            self._squares += self.count * count / total * shift * shift
            self.mean += shift * (count / total)
        self.rows, self.count = self.rows + len(values), self.count + count

    @property
    def varies(self) -> np.ndarray:
        # A constant's mean is rounded, which leaves it a spread of a few units in the last place.
        return self._spread > 1e-14 * np.abs(self.mean)

    @property
    def scale(self) -> np.ndarray:
        return np.where(self.varies, self._spread, 1.0)

    @property
    def has_gaps(self) -> np.ndarray:
        return (self.count > 0) & (self.count < self.rows)

    def check(self, name: str) -> None:
        if not np.isfinite(self._squares).all():
            raise ValueError(f"The values of {name!r} are too large to scale. Divide them first.")

    @property
    def _spread(self) -> np.ndarray:
        return np.sqrt(self._squares / np.maximum(self.count, 1))


class Numbers:
    """A number, a vector, or a file's array, whose elements then share one scale."""

    def __init__(self, name: str, first: np.ndarray, is_file: bool) -> None:
        self.name, self.shape, self.type = name, first.shape[1:], "file" if is_file else "number"
        self.moments = Moments(1 if is_file else int(np.prod(self.shape)))
        self._last = -np.inf
        self._labels_rows = first.ndim == 1 and bool(_ROW_LABEL.fullmatch(name))

    def add(self, values: np.ndarray) -> None:
        if values.shape[1:] != self.shape:
            regular([np.empty(self.shape), values[0]], self.name)
        self.moments.add(values)
        if self._labels_rows and len(values):
            rises = np.diff(values, prepend=self._last) > 0
            self._labels_rows = bool((rises & (values == np.floor(values))).all())
            self._last = values[-1]

    def flaw(self) -> str | None:
        self.moments.check(self.name)
        if self._labels_rows:
            return "it only numbers the rows"
        return _sameness(self.moments)


class Dates:
    type = "date"

    def __init__(self) -> None:
        self.moments = Moments(1)
        self.has_times = False

    def add(self, values: np.ndarray) -> None:
        days = (values - np.datetime64(0, "s")) / np.timedelta64(1, "D")
        self.moments.add(days)
        self.has_times |= bool((days % 1 > 0).any())

    def flaw(self) -> str | None:
        return _sameness(self.moments)


class Categories:
    type = "text"

    def __init__(self, name: str) -> None:
        self.name = name
        self._counts: Counter[str] = Counter()
        self._rows = 0

    def add(self, values: np.ndarray) -> None:
        self._counts.update(values.tolist())
        self._rows += len(values)
        if len(self._counts) > _MAX_COUNTED:
            self._counts = Counter(dict(self._counts.most_common(_MAX_COUNTED // 2)))

    @property
    def categories(self) -> list[str]:
        """The commonest. One that is seen once counts as unseen, which teaches the model those."""
        return sorted(text for text, n in self._counts.most_common(MAX_CATEGORIES) if n > 1)

    def flaw(self) -> str | None:
        if len(self._counts) == 1:
            return "it has one value"
        if 10 * sum(self._counts[text] for text in self.categories) < self._rows:
            return "its texts hardly repeat"
        if sum(n > 1 for n in self._counts.values()) > MAX_CATEGORIES:
            note(f"{self.name!r} keeps its {MAX_CATEGORIES:,} commonest categories.")
        note_lookalikes(self.name, self._counts)
        return None


Profile = Numbers | Dates | Categories


def profile(blocks: Iterator[Mapping[str, Column]], files: set[str]) -> dict[str, Profile]:
    """The columns that a model can learn from. The user hears of each other one."""
    profiles: dict[str, Profile] = {}
    for block in blocks:
        for name, column in block.items():
            values = regular(column, name)
            if name not in profiles:
                profiles[name] = _start(name, values, name in files)
            profiles[name].add(values)
    flaws = {name: each.flaw() for name, each in profiles.items()}
    if all(flaws.values()):
        reasons = "; ".join([f"{name!r}: {flaw}" for name, flaw in flaws.items()][:5])
        raise ValueError(f"No column is left to learn from ({reasons}).")
    for name in filter(flaws.get, flaws):
        note(f"{name!r} is left out, since {flaws[name]}.")
    return {name: each for name, each in profiles.items() if not flaws[name]}


def _start(name: str, values: np.ndarray, is_file: bool) -> Profile:
    if values.dtype.kind in "biuf":
        return Numbers(name, values, is_file)
    if values.ndim == 1 and values.dtype.kind == "M":
        return Dates()
    if values.ndim == 1 and all(isinstance(value, str) for value in values[:1]):
        return Categories(name)
    raise ValueError(
        f"{name!r} holds neither numbers, dates nor texts. Leave it out with --ignore."
    )


def _sameness(moments: Moments) -> str | None:
    if moments.varies.any() or moments.has_gaps.any():
        return None
    return "it has one value" if moments.count.any() else "it is empty"
