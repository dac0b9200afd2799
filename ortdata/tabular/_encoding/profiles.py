"""What the training rows show of each column: its type, scale, missing values or categories."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ortdata._formats import TABLE_RUN
from ortdata.data import Column, Reading, read_column
from ortdata.tabular._card import regular
from ortdata.tabular._encoding import dates
from ortdata.tabular._encoding.categories import (
    are_long_ids,
    as_texts,
    canonical,
    tell_of_lookalikes,
)
from ortdata.tabular._wording import Tell

MAX_CATEGORIES = 1_000
# The model's file spells out its categories, so a text in few rows, which may be one person's, is
# none. It takes more rows in a column where most rows have a text of their own, such as a name, and
# fewer for one of many codes, whose rare ones hold much of what there is to learn.
LEAST_ROWS, _LEAST_AMONG_NAMES, _LEAST_AMONG_CODES, _MANY_CODES = 5, 20, 3, 20
# A short word and a number, which has too few digits for a telephone's. Many rows share the word.
_CODE = re.compile(r"((?:[^\W\d]|-){0,12})\d{1,5}")
# Past this many distinct values the rarer half is forgotten, which bounds the memory.
_MAX_COUNTED = 50_000
_ROW_LABEL = re.compile(r"(row[ _]?)?(id|index|no\.?|nr\.?|number)|row|unnamed: 0|column_1", re.I)
_ID_NAME = re.compile(r"(?i:(.*[ _.-])?id|row[ _.]?names?)|.*[a-z]I[dD]")
_LEAST_IDS = 30
# More than a name has.
_WORDS_IN_FREE_TEXT = 4
_FOR_FREE_TEXT = ". For free text, use `ortdata tune classify` or OrtTextClassifier"
# A normal distribution has this many deviations between its first decile and its last.
_DECILE_SPAN = 2.563


@dataclass(frozen=True)
class ColumnOptions:
    """What the user, or the file's reader, has said of the columns."""

    types: Mapping[str, str] = field(default_factory=dict)
    readings: Mapping[str, Reading] = field(default_factory=dict)
    # The spellings of a missing value, in place of the usual ones.
    missing: list[str] | None = None
    # A resumed run's network expects the features that the run's format derived.
    run_format: int = TABLE_RUN.version

    @property
    def missing_numbers(self) -> list[float]:
        numbers = []
        for text in self.missing or ():
            with suppress(ValueError):
                numbers.append(float(text))
        return numbers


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
    def has_missing(self) -> np.ndarray:
        return (self.count > 0) & (self.count < self.rows)

    def check(self, name: str) -> None:
        if not np.isfinite(self._squares).all():
            raise ValueError(f"The values of {name!r} are too large to scale. Divide them first.")

    @property
    def _spread(self) -> np.ndarray:
        return np.sqrt(self._squares / np.maximum(self.count, 1))


class Numbers:
    """A number, a vector, or a file's array, whose elements then share one scale."""

    def __init__(self, name: str, sample: np.ndarray, options: ColumnOptions) -> None:
        self.name, self.shape, self._options = name, sample.shape[1:], options
        self.type = "file" if options.types.get(name) == "file" else "number"
        self.moments = Moments(1 if self.type == "file" else int(np.prod(self.shape)))
        self._sample = self._with_nan(sample)
        self._last = -np.inf
        self._rises = sample.ndim == 1 and bool(_ROW_LABEL.fullmatch(name))

    def add(self, values: np.ndarray) -> None:
        if values.shape[1:] != self.shape:
            regular([np.empty(self.shape), values[0]], self.name)
        self.moments.add(self._with_nan(values))
        if self._rises and len(values):
            rises = np.diff(values, prepend=self._last) > 0
            self._rises = bool((rises & (values == np.floor(values))).all())
            self._last = values[-1]

    def scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre and the scale: from the median and the deciles, which outliers do not move."""
        mean, scale = self.moments.mean, self.moments.scale
        if self.type == "file" or self._options.run_format == 1:
            return mean, scale
        values = self._sample.reshape(len(self._sample), -1).astype(np.float64)
        known = np.isfinite(values)
        places = np.outer([0.1, 0.5, 0.9], np.maximum(known.sum(axis=0) - 1, 0)).round()
        in_order = np.sort(np.where(known, values, np.nan), axis=0)
        low, median, high = np.take_along_axis(in_order, places.astype(int), axis=0)
        is_spread = high > low
        spread = (high - low) / _DECILE_SPAN
        return np.where(is_spread, median, mean), np.where(is_spread, spread, scale)

    def flaw(self, tell: Tell) -> str | None:
        self.moments.check(self.name)
        if self._rises:
            return "it only numbers the rows"
        values = self._sample
        if values.ndim == 1 and len(values) >= _LEAST_IDS and self._options.run_format > 1:
            are_ids = (values == np.floor(values)).all() and len(np.unique(values)) == len(values)
            is_stated = self.name in self._options.types
            if are_ids and _ID_NAME.fullmatch(self.name) and not is_stated:
                return "it is a row id"
            if are_ids and float(values.max()) - float(values.min()) < 2 * self.moments.rows:
                tell(f"{self.name!r} looks like a row id. If it is one, leave it out.")
        return _sameness(self.moments)

    def _with_nan(self, values: np.ndarray) -> np.ndarray:
        numbers = self._options.missing_numbers if self.type == "number" else []
        return np.where(np.isin(values, numbers), np.nan, values) if numbers else values


class Dates:
    """Dates, or times of day, as a number of days."""

    def __init__(self, name: str, kind: str, options: ColumnOptions) -> None:
        self.name, self.type, self._missing = name, kind, options.missing
        self.moments, self.has_times = Moments(1), False
        self.order = options.readings.get(name, Reading(kind)).date_order

    def add(self, values: np.ndarray) -> None:
        if self.type == "time":
            dates.check_times(values, self.name, self._missing)
            reading = Reading("time", missing=tuple(self._missing) if self._missing else None)
            days = read_column(values, self.name, reading)[0] / np.timedelta64(1, "D")
        else:
            days = (values - np.datetime64(0, "s")) / np.timedelta64(1, "D")
        self.moments.add(days)
        self.has_times |= bool((days % 1 > 0).any())

    def scaling(self) -> tuple[np.ndarray, np.ndarray]:
        return self.moments.mean, self.moments.scale

    def flaw(self, tell: Tell) -> str | None:
        return _sameness(self.moments)


class Categories:
    """Texts, by how often each comes."""

    type = "text"

    def __init__(self, name: str, options: ColumnOptions) -> None:
        self.name, self._run_format = name, options.run_format
        self._counts: Counter[str] = Counter()
        self._rows = 0

    def add(self, values: np.ndarray) -> None:
        self._counts.update(values.tolist() if values.dtype == object else as_texts(values))
        self._rows += len(values)
        if len(self._counts) > _MAX_COUNTED:
            self._counts = Counter(dict(self._counts.most_common(_MAX_COUNTED // 2)))

    @cached_property
    def categories(self) -> list[str]:
        """The commonest. A rare text counts as unseen, which teaches the model those."""
        given = self._rows - self._counts[""]
        repeated = [n for text, n in self._counts.items() if text and n > 1]
        are_names = 2 * sum(repeated) < given
        words = {text: code[1] for text in self._counts if (code := _CODE.fullmatch(text))}
        rows_by_word: Counter[str] = Counter()
        for text, word in words.items():
            rows_by_word[word] += self._counts[text]

        def least(text: str) -> float:
            if not text or self._run_format < 3:
                return 2
            if are_names:
                return _LEAST_AMONG_NAMES
            is_code = text in words and rows_by_word[words[text]] >= _LEAST_AMONG_NAMES
            if is_code and len(repeated) > _MANY_CODES:
                return _LEAST_AMONG_CODES
            return max(min(LEAST_ROWS, given / LEAST_ROWS), 2)

        return sorted(t for t, n in self._counts.most_common(MAX_CATEGORIES) if n >= least(t))

    def flaw(self, tell: Tell) -> str | None:
        if self._run_format > 1:
            self._merge_spellings()
        if len(self._counts) == 1:
            return "it is empty" if "" in self._counts else "it has one value"
        if 10 * sum(self._counts[text] for text in self.categories) < self._rows:
            words = sum(len(text.split()) for text in self._counts) / len(self._counts)
            return "its texts hardly repeat" + _FOR_FREE_TEXT * (words >= _WORDS_IN_FREE_TEXT)
        if len(self.categories) == MAX_CATEGORIES:
            tell(f"{self.name!r} keeps its {MAX_CATEGORIES:,} commonest categories.")
        tell_of_lookalikes(self.name, self._counts, tell)
        return None

    def _merge_spellings(self) -> None:
        """Spaces never tell categories apart, and pandas may write the code 1 as ``1.0``."""
        merged: Counter[str] = Counter()
        for text, count in self._counts.items():
            text = canonical(text)
            code = text.removesuffix(".0")
            merged[code if code.lstrip("-").isdigit() and code in self._counts else text] += count
        self._counts = merged


Profile = Numbers | Dates | Categories


def profile(
    blocks: Iterable[Mapping[str, Column]],
    sample: Mapping[str, np.ndarray],
    options: ColumnOptions,
    tell: Tell,
) -> dict[str, Profile]:
    """The columns that a model can learn from. The user hears of each other one.

    `blocks` has all the training rows. `sample` has some of them, for what needs rows at once.
    """
    profiles = {name: _start(name, values, options) for name, values in sample.items()}
    for block in blocks:
        for name, column in block.items():
            profiles[name].add(regular(column, name))
    flaws = {name: each.flaw(tell) for name, each in profiles.items()}
    if all(flaws.values()):
        reasons = "; ".join([f"{name!r}: {flaw}" for name, flaw in flaws.items()][:5])
        raise ValueError(f"No column is left to learn from ({reasons}).")
    for name in filter(flaws.get, flaws):
        tell(f"{name!r} is left out, since {flaws[name]}.")
    return {name: each for name, each in profiles.items() if not flaws[name]}


def _start(name: str, sample: np.ndarray, options: ColumnOptions) -> Profile:
    stated = options.types.get(name)
    if not stated and options.run_format > 2 and are_long_ids(sample):
        return Categories(name, options)
    if sample.dtype.kind in "biuf":
        return Numbers(name, sample, options)
    if sample.ndim == 1 and sample.dtype.kind == "M":
        return Dates(name, "date", options)
    if sample.ndim > 1 or not isinstance(sample[0], str):
        raise ValueError(f"{name!r} holds neither numbers, dates nor texts. Leave it out.")
    is_open = not stated and options.run_format > 1
    if stated == "time" or (is_open and dates.are_mostly("time", sample.tolist(), options.missing)):
        return Dates(name, "time", options)
    return Categories(name, options)


def _sameness(moments: Moments) -> str | None:
    if moments.varies.any() or moments.has_missing.any():
        return None
    return "it has one value" if moments.count.any() else "it is empty"
