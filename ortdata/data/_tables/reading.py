"""The record of how a column is read, and the function that reads cells by it."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ortdata.data._tables import spelling
from ortdata.data._tables.spelling import BOOLEANS, MONTHS, NA_WORDS, map_non_ascii, raw_bytes

ORDERS = ("dmy", "mdy", "ymd")
# POSIX's rule: 69 is 1969, and 68 is 2068.
_FIRST_SHORT_YEAR = 1969
_DTYPES = {"integer": "int64", "number": "float64", "boolean": "bool", "date": "datetime64[us]"}
_CELLS_TO_FIND_REPEATS = 1000


class Reading(NamedTuple):
    """How a column's text is read. None stands for what its cells did not show.

    Given in place of a type, it settles what other cells leave open, and refuses another unit.
    """

    # "number", "date", "time", "duration", "text" or "file". While a table is being read, a
    # column of numbers may also be "integer" or "boolean".
    kind: str
    decimal: str | None = None
    thousands: str | None = None
    # "" for numbers that have none.
    unit: str | None = None
    date_order: str | None = None
    # The spellings of a missing value in this column, in place of the usual ones.
    missing: tuple[str, ...] | None = None


class BadCell(ValueError):
    """Its arguments are the row of a cell that only looks like a value, and what is wrong."""


@dataclass(frozen=True)
class Alike:
    """The cells of one shape, as a matrix of bytes; their rows; and a match of that shape."""

    codes: np.ndarray
    rows: np.ndarray
    match: re.Match[str]

    def __getitem__(self, part: str) -> str:
        return self.match.groupdict("").get(part, "")

    def places(self, part: str) -> range:
        """The bytes of each cell that a part of the match stands for."""
        if not self[part]:
            return range(0)
        return range(*(len(self.match.string[:end].encode()) for end in self.match.span(part)))

    def number(self, part: str) -> np.ndarray:
        """A part's value in each cell, or 0 if the shape lacks it."""
        value = np.zeros(len(self.rows), np.int64)
        for place in self.places(part):
            value = value * 10 + (self.codes[:, place] - ord("0"))
        return value

    def require(self, holds: np.ndarray, reason: str) -> None:
        if not holds.all():
            raise BadCell(int(self.rows[holds.argmin()]), reason)


def by_shape(cells: pa.StringArray, *patterns: re.Pattern[str]) -> Iterator[Alike]:
    """The cells of each shape that matches one of the patterns."""
    cells = map_non_ascii(cells, spelling.tidy)
    encoded = spelling.shapes(cells, keep_zeros=False).dictionary_encode()
    numbers = encoded.indices.to_numpy()
    for number, shape in enumerate(encoded.dictionary.to_pylist()):
        if match := spelling.first_match(patterns, shape):
            rows = np.flatnonzero(numbers == number)
            yield Alike(raw_bytes(cells.take(rows))[0].reshape(len(rows), -1), rows, match)


def without_missing(cells: pa.StringArray, missing: Collection[str] | None) -> pa.StringArray:
    """With an empty cell for each of these spellings."""
    if not missing:
        return cells
    is_missing = pc.is_in(pc.utf8_trim_whitespace(cells), pa.array(missing, pa.string()))
    return pc.if_else(is_missing, "", cells)


def convert(cells: pa.Array, reading: Reading) -> np.ndarray:
    """The values of cells that the survey has passed, or that Arrow has already parsed."""
    kind, missing = reading.kind, reading.missing
    if cells.type != pa.string():
        cells = cells.cast(pa.float64()) if cells.null_count and kind == "number" else cells
        return cells.to_numpy(zero_copy_only=False).astype(_DTYPES[kind], copy=False)
    if kind in ("text", "file"):
        return _texts(cells, NA_WORDS if missing is None else missing, is_path=kind == "file")
    cells = without_missing(cells, missing)
    if kind == "date":
        return _dates(cells, reading.date_order or "dmy")
    if kind in ("time", "duration"):
        return _durations(cells, kind)
    dtype = pa.int64() if kind == "integer" else pa.float64()
    return numbers(cells, reading.decimal or ".", dtype).astype(_DTYPES[kind], copy=False)


def numbers(cells: pa.StringArray, decimal: str, dtype: pa.DataType) -> np.ndarray:
    """NaN where a cell is no number. Any other mark between digits groups thousands."""
    if decimal == ".":
        with suppress(pa.ArrowInvalid):
            # A cast is slow to fail, so the first cells are tried alone.
            cells[:32].cast(dtype)
            return cells.cast(dtype).to_numpy()
    values = np.full(len(cells), 0 if dtype == pa.int64() else np.nan)
    for alike in by_shape(cells, spelling.NUMBER, spelling.WORD):
        shape = alike.match.string
        if not alike["digits"]:
            values[alike.rows] = BOOLEANS[shape.strip().lower()] if alike["truth"] else float(shape)
        elif alike["digits"].count(decimal) < 2:
            kept = [n for n in alike.places("digits") if chr(shape.encode()[n]) in "9" + decimal]
            codes = alike.codes.take([*kept, *alike.places("exponent")], axis=1)
            codes[codes == ord(",")] = ord(".")
            bounds = np.arange(0, codes.size + 1, codes.shape[1], dtype=np.int32)
            bare = pa.StringArray.from_buffers(len(codes), *map(pa.py_buffer, (bounds, codes)))
            signs = alike.match.group("bracket", "sign", "late_sign", "last_sign")
            values[alike.rows] = bare.cast(dtype).to_numpy() * (-1 if {"(", "-"} & {*signs} else 1)
    return values


def _dates(cells: pa.StringArray, order: str) -> np.ndarray:
    """In UTC where a cell names a zone, and NaT where it has no date's shape."""
    moments = np.full(len(cells), "NaT", "datetime64[us]")
    for alike in by_shape(cells, *spelling.DATE_PATTERNS):
        days, is_day = days_of(alike, order)
        alike.require(is_day, "is not a date")
        ahead = (alike.number("zone") * 60 + alike.number("zone_minute")).view("timedelta64[m]")
        local = days + _time_of_day(alike)
        moments[alike.rows] = local + ahead if alike["zone_sign"] == "-" else local - ahead
    return moments


def days_of(alike: Alike, order: str) -> tuple[np.ndarray, np.ndarray]:
    """The cells' days if their numbers stand in this order, and which of them the calendar has."""
    parts = {"d": "day", "m": "month", "y": "year"}
    if alike["first"]:
        parts = dict(zip(order, ("first", "next", "last"), strict=True))
    day, month, year = (alike.number(parts[letter]) for letter in "dmy")
    if alike["name"]:
        month = month + MONTHS.index(alike["name"].lower()) + 1
    if (digits := len(alike[parts["y"]])) == 2:
        year = _FIRST_SHORT_YEAR + (year - _FIRST_SHORT_YEAR) % 100
    months = (year - 1970) * 12 + month - 1
    # numpy is slow to turn months into days, so each is turned once.
    starts = np.arange(least := months.min(), months.max() + 2).view("M8[M]").astype("M8[D]")
    days = starts[months - least] + (day - 1).view("timedelta64[D]")
    is_day = (month > 0) & (month <= 12) & (day > 0) & (days < starts[months - least + 1])
    return days, is_day & (digits > 1)


def _durations(cells: pa.StringArray, kind: str) -> np.ndarray:
    """A "time" counts from midnight. In a "duration", two numbers are minutes and seconds."""
    spans = np.full(len(cells), "NaT", "timedelta64[us]")
    for alike in by_shape(cells, spelling.CLOCK):
        if kind == "time":
            spans[alike.rows] = _time_of_day(alike)
        else:
            alike.require(np.array([not alike["half"]]), "is not a duration")
            parts = ("hour", "minute", "second") if alike["second"] else ("", "hour", "minute")
            spans[alike.rows] = _span(alike, *map(alike.number, parts))
    return spans


def _time_of_day(alike: Alike) -> np.ndarray:
    hour, minute, second = map(alike.number, ("hour", "minute", "second"))
    if half := alike["half"].lower():
        hour = hour % 12 + 12 * (half == "pm")
    # A day may end at 24:00, and 60 is a leap second.
    is_time = (hour * 60 + minute <= 24 * 60) & (minute < 60) & (second <= 60)
    alike.require(is_time, "has no valid time of day")
    return _span(alike, hour, minute, second)


def _span(alike: Alike, hour: np.ndarray, minute: np.ndarray, second: np.ndarray) -> np.ndarray:
    nanoseconds = alike.number("fraction") * 10 ** (9 - len(alike["fraction"]))
    fraction = np.rint(nanoseconds / 1000).astype(np.int64)
    return (((hour * 60 + minute) * 60 + second) * 10**6 + fraction).view("timedelta64[us]")


def _texts(cells: pa.StringArray, missing: Collection[str], is_path: bool) -> np.ndarray:
    # Equal cells share one object, unless the first show that the search would find few.
    first = cells[:_CELLS_TO_FIND_REPEATS]
    distinct = cells.dictionary_encode() if 10 * len(first.unique()) < 9 * len(first) else None
    texts = pc.utf8_trim_whitespace(cells if distinct is None else distinct.dictionary)
    # A path has to stay as the file system spells it.
    texts = texts if is_path else composed(texts)
    if not is_path and (raw_bytes(texts)[0] == 0xA0).any():
        texts = pc.replace_substring(texts, "\N{NO-BREAK SPACE}", " ")
    objects = texts.to_numpy(zero_copy_only=False, writable=True)
    objects[np.asarray(pc.is_in(texts, pa.array(missing, pa.string())))] = ""
    return objects if distinct is None else objects[distinct.indices.to_numpy()]


def composed(texts: pa.StringArray) -> pa.StringArray:
    """In Unicode NFC, which nearly all are already. Nothing below U+0300 (0xCC 0x80) combines."""
    data = raw_bytes(texts)[0]
    if data.max(initial=0) < 0xCC or unicodedata.is_normalized("NFC", str(data.data, "utf-8")):
        return texts
    return map_non_ascii(texts, partial(unicodedata.normalize, "NFC"))
