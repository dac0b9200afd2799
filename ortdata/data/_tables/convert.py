"""Turns a column's cells into an array, once the survey has settled how they are written."""

import math
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache, partial

import numpy as np

from ortdata.data._tables.spelling import JOINT, MONTHS, NA_WORDS, match_date, match_number, tidy

_EPOCH, _MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)
_NOT_A_TIME = np.iinfo(np.int64).min
# POSIX's rule: 69 is 1969, and 68 is 2068.
_FIRST_SHORT_YEAR = 1969


class BadCell(ValueError):
    def __init__(self, row: int, reason: str) -> None:
        super().__init__(reason)
        self.row = row


@dataclass(frozen=True)
class Reading:
    """How one column of one file is read."""

    # "integer", "number", "boolean", "date", "text" or "file"
    kind: str
    decimal: str = "."
    date_order: str = "dmy"
    missing: tuple[str, ...] | None = None

    def convert(self, cells: Sequence[str]) -> np.ndarray:
        cells = without_missing(cells, self.missing)
        match self.kind:
            case "integer":
                return _integers(cells)
            case "number":
                return _numbers(cells, self.decimal)
            case "boolean":
                return _numbers(cells, self.decimal).astype(bool)
            case "date":
                read = partial(_microseconds, self.date_order)
                return _each_distinct(cells, read, np.int64).view("datetime64[us]")
        return _each_distinct(cells, self._text, object)

    def _text(self, cell: str) -> str:
        text = cell.strip()
        if self.missing is None and text.lower() in NA_WORDS:
            return ""
        # A path has to stay as the file system spells it.
        if self.kind == "file":
            return text
        return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def without_missing(cells: Sequence[str], missing: tuple[str, ...] | None) -> Sequence[str]:
    return ["" if cell.strip() in missing else cell for cell in cells] if missing else cells


def _each_distinct(cells: Sequence[str], read: Callable[[str], object], dtype: type) -> np.ndarray:
    values = dict.fromkeys(cells)
    for cell in values:
        try:
            values[cell] = read(cell)
        except ValueError as error:
            raise BadCell(cells.index(cell), str(error)) from None
    return np.fromiter(map(values.__getitem__, cells), dtype, len(cells))


def _integers(cells: Sequence[str]) -> np.ndarray:
    try:
        return np.fromiter(map(int, cells), np.int64, len(cells))
    except ValueError:
        return _each_distinct(cells, lambda cell: int(tidy(cell)), np.int64)


def _numbers(cells: Sequence[str], decimal: str) -> np.ndarray:
    if decimal == ",":
        cells = JOINT.join(cells).replace(".", "").replace(",", ".").split(JOINT)
    try:
        return np.fromiter(map(float, cells), np.float64, len(cells))
    except ValueError:
        return np.fromiter(map(_number, cells), np.float64, len(cells))


def _number(cell: str) -> float:
    try:
        return float(cell or "nan")
    except ValueError:
        match = match_number(cell)
    if not match:
        word = cell.strip().lower().replace("\u2212", "-")
        return {"true": 1.0, "false": 0.0, "-inf": -math.inf}.get(word, math.nan)
    digits = match["digits"].replace(",", "").replace(" ", "").replace("'", "")
    size = float(digits + (match["exponent"] or ""))
    is_negative = match["bracket"] or "-" in match.group("sign", "late_sign", "last_sign")
    return -size if is_negative else size


# The same days come again in every chunk.
@lru_cache(maxsize=2**14)
def _microseconds(date_order: str, cell: str) -> int:
    if not (match := match_date(cell)):
        return _NOT_A_TIME
    try:
        return (_moment(match.groupdict(""), date_order) - _EPOCH) // _MICROSECOND
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{cell!r} is not a date: {error}. Correct it.") from None


def _moment(parts: dict[str, str], date_order: str) -> datetime:
    """In UTC, if the cell names a zone."""
    if "first" in parts:
        day, month = (parts["first"], parts["next"])[:: 1 if date_order == "dmy" else -1]
    else:
        day, month = parts["day"], parts["month"]
    year, hour = int(parts["year"]), int(parts["hour"] or 0)
    if len(parts["year"]) == 2:
        year = _FIRST_SHORT_YEAR + (year - _FIRST_SHORT_YEAR) % 100
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"].lower() == "pm")
    month_number = int(month) if month.isdigit() else MONTHS.index(month[:3].lower()) + 1
    moment = datetime(year, month_number, int(day), hour, int(parts["minute"] or 0))
    if parts["second"]:
        # 60 is a leap second.
        if (seconds := float(parts["second"].replace(",", "."))) >= 61:
            raise ValueError("second must be in 0..60")
        moment += timedelta(seconds=seconds)
    if zone := parts["zone"]:
        moment -= timedelta(hours=int(zone), minutes=int(zone[0] + (parts["zone_minute"] or "0")))
    return moment
