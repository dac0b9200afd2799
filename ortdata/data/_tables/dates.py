"""Reads dates and times out of text cells."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ortdata._excerpts import quote
from ortdata.data._tables.cells import map_non_ascii, raw_bytes, shapes
from ortdata.data._tables.spelling import MONTHS, BadCell, match_date, tidy

# POSIX's rule: 69 is 1969, and 68 is 2068.
_FIRST_SHORT_YEAR = 1969


class _Dates:
    """The cells that have one shape, which is a date's."""

    def __init__(
        self, match: re.Match[str], rows: np.ndarray, data: np.ndarray, starts: np.ndarray
    ) -> None:
        self.rows, self.parts = rows, match.groupdict("")
        self._match, self._data, self._starts = match, data, starts

    def number(self, part: str) -> np.ndarray:
        """The value of a part's digits in each cell, or 0 if it is absent."""
        value = np.zeros(len(self.rows), np.int64)
        for place in range(*self._match.span(part))[:9]:
            value = value * 10 + self._data[self._starts + place] - ord("0")
        return value


def _by_shape(cells: pa.StringArray) -> Iterator[_Dates]:
    cells = map_non_ascii(cells, tidy)
    (data, bounds), encoded = raw_bytes(cells), shapes(cells).dictionary_encode()
    codes = encoded.indices.to_numpy()
    for code, shape in enumerate(encoded.dictionary.to_pylist()):
        if match := match_date(shape):
            rows = np.flatnonzero(codes == code)
            yield _Dates(match, rows, data, bounds[rows] + len(shape) - len(shape.lstrip()))


def first_of_each_order(cells: pa.StringArray) -> dict[str, int]:
    """The first row whose date can only be "dmy", only "mdy", or "either"."""
    found: dict[str, int] = {}
    for dates in _by_shape(cells):
        if "first" in dates.parts:
            first, following = dates.number("first"), dates.number("next")
            month_leads = following > 12
            # No country puts the month first between points.
            day_leads = ~month_leads & ((first > 12) | (dates.parts["mark"] == "."))
            orders = {"mdy": month_leads, "dmy": day_leads, "either": ~month_leads & ~day_leads}
            for order, fits in orders.items():
                for row in dates.rows[fits & (first != following)][:1].tolist():
                    found[order] = min(row, found.get(order, row))
    return found


def to_dates(cells: pa.StringArray, order: str) -> np.ndarray:
    """In UTC where a cell names a zone, and NaT where it has no date's shape."""
    moments = np.full(len(cells), "NaT", "datetime64[us]")
    for dates in _by_shape(cells):
        try:
            moments[dates.rows] = _days(dates, order) + _times(dates)
        except BadCell as error:
            cell = quote(cells[error.row].as_py())
            raise BadCell(error.row, f"{cell} is not a date: {error}. Correct it.") from None
    return moments


def _days(dates: _Dates, order: str) -> np.ndarray:
    if "first" in dates.parts:
        day, month = map(dates.number, ("first", "next")[:: 1 if order == "dmy" else -1])
    elif (name := dates.parts["month"][:3].lower()) in MONTHS:
        day, month = dates.number("day"), np.full(len(dates.rows), MONTHS.index(name) + 1)
    else:
        day, month = dates.number("day"), dates.number("month")
    year = dates.number("year")
    if len(dates.parts["year"]) == 2:
        year = _FIRST_SHORT_YEAR + (year - _FIRST_SHORT_YEAR) % 100
    _require(dates, year > 0, "year 0 is out of range")
    _require(dates, (month > 0) & (month <= 12), "month must be in 1..12")
    months = ((year - 1970) * 12 + month - 1).view("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1).view("timedelta64[D]")
    _require(dates, days.astype(months.dtype) == months, "day is out of range for month")
    return days


def _times(dates: _Dates) -> np.ndarray:
    parts, (hour, minute, second) = dates.parts, map(dates.number, ("hour", "minute", "second"))
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"].lower() == "pm")
    _require(dates, hour < 24, "hour must be in 0..23")
    _require(dates, minute < 60, "minute must be in 0..59")
    # 60 is a leap second.
    _require(dates, second <= 60, "second must be in 0..60")
    ahead = dates.number("zone") * 60 + dates.number("zone_minute")
    minutes = hour * 60 + minute + (ahead if parts["zone_sign"] == "-" else -ahead)
    fraction = dates.number("fraction") * 10 ** (9 - len(parts["fraction"][:9]))
    microseconds = (minutes * 60 + second) * 10**6 + np.rint(fraction / 1000).astype(np.int64)
    return microseconds.view("timedelta64[us]")


def _require(dates: _Dates, holds: np.ndarray, reason: str) -> None:
    if not holds.all():
        raise BadCell(int(dates.rows[holds.argmin()]), reason)
