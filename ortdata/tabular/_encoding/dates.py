"""Reads dates and times of day from text, inside the model."""

import re
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np

from ortdata._backends import serialize
from ortdata._ir import Graph, Tensor
from ortdata._runtime import Session
from ortdata.data import is_gap
from ortdata.tabular._encoding import strings

DAY = 86_400
_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTHS = {name[:size]: n for n, name in enumerate(_MONTH_NAMES, 1) for size in (3, 4, 9)}
# Python's `re` and the runtime's RE2 read these alike.
_MONTH = rf"(?:{'|'.join(_MONTHS)})\.?"
_YEAR = r"(?:\d{4}|\d\d)"
_CLOCK = r"(?:[01]?\d|2[0-4]):[0-5]\d(?::[0-6]\d(?:[.,]\d{1,9})?)? ?(?:[ap]m)?"
_ZONE = r" ?(?:z|utc|[-+]\d\d(?::?\d\d)?)?"
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?"
_YEAR_LAST = r"(\d\d?)[-/.](\d\d?)(?:[-/.]\d{4}|[/.]\d\d)"
_NAMED = rf"\d\d?\.?[- ]{_MONTH}[- ]{_YEAR}|{_MONTH} \d\d?,? \d{{4}}"
_DATE = rf"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED})(?:(?:t|,? ){_CLOCK}{_ZONE})?"
_PATTERNS = {"date": _DATE, "time": _CLOCK}


def kind_of(texts: Iterable[str]) -> str | None:
    """Their type if, gaps aside, all are dates or all are times of day."""
    kinds = set()
    for text in texts:
        spelt = " ".join(text.lower().split())
        found = {kind for kind, form in _PATTERNS.items() if re.fullmatch(form, spelt, re.ASCII)}
        if not found and not is_gap(text):
            return None
        kinds |= found
    return kinds.pop() if len(kinds) == 1 else None


def day_and_month(text: str) -> tuple[int, int] | None:
    """The first two numbers of a date such as 06/11/2017, in the order written."""
    match = re.match(_YEAR_LAST + r"\b", text.strip().replace("T", " "), re.ASCII)
    return (int(match[1]), int(match[2])) if match else None


def order_shown(texts: Sequence[str], dates: np.ndarray) -> str | None:
    """Whether a reader took the day or the month first, to make these dates of these texts."""
    for text, date in zip(texts, dates.astype("datetime64[D]").tolist(), strict=True):
        if date and date.day != date.month:
            orders = {(date.day, date.month): "dmy", (date.month, date.day): "mdy"}
            if order := orders.get(day_and_month(text) or (0, 0)):
                return order
    return None


def read_seconds(texts: np.ndarray, kind: str, order: str | None) -> np.ndarray:
    """What `seconds` gives for these texts."""
    return _reader(kind, order).run({"texts": texts})[0]


@cache
def _reader(kind: str, order: str | None) -> Session:
    texts = Graph().input("texts", strings.TEXT, ["rows"])
    model = serialize({"seconds": seconds(texts, kind, order)}).model
    return Session(model.SerializeToString(), threads=1)


def seconds(cells: Tensor, kind: str, order: str | None) -> Tensor:
    """Whole seconds as float64, since 1970 in UTC or since midnight. Other texts give NaN.

    `order` is "dmy" or "mdy". With none, a date such as 06/11/2017 gives NaN too.
    """
    texts, (places,) = strings.distinct([cells])
    texts = strings.lowered(strings.tidied(texts))
    is_known = strings.matches(texts, _PATTERNS[kind])
    # From here on every text has few digits, so no cast can fail.
    texts = strings.either(is_known, texts, "")
    if kind == "time":
        hour, rest = strings.pieces(texts, ":", 2)
        total = _clock(hour, rest)
    else:
        front, rest = strings.pieces(texts, ":", 2)
        # The T of ISO 8601 follows a digit, and that of a month's name does not.
        has_t = strings.matches(front, r"[^a-z]*t\d+")
        front = strings.either(has_t, strings.replaced(front, "t"), front)
        *parts, hour = strings.words(strings.replaced(front, "-/.,"), 4)
        days, is_date = _days(parts, order)
        total, is_known = days * DAY + _clock(hour, rest) - _zone(rest), is_known & is_date
    return is_known.where(total.cast(np.float64), np.nan).op("Gather", places).assuming(cells.shape)


def _days(parts: list[Tensor], order: str | None) -> tuple[Tensor, Tensor]:
    """Days since 1970, and whether the three words are a date."""
    first, second, third = map(strings.integers, parts)
    first_name, second_name = (strings.looked_up(part, _MONTHS, 0) for part in parts[:2])
    is_iso, is_named = strings.matches(parts[0], r"\d{4}"), first_name + second_name > 0
    # A number above 12 cannot be the month, whatever the usual order.
    by_numbers = first < 13 if order == "mdy" else second > 12
    is_month_first = (first_name > 0).op("Or", by_numbers & ~is_named & ~is_iso)
    month = is_month_first.where(first + first_name, second + second_name)
    day = is_iso.where(third, is_month_first.where(second, first))
    # POSIX's rule: 69 is 1969, and 68 is 2068.
    full_year = (third < 100).where((third + 31).op("Mod", 100) + 1969, third)
    year = is_iso.where(first, full_year)
    days = _days_before(year, month) + day - 1
    is_date = (month > 0) & (month < 13) & (day > 0) & (days < _days_before(year, month + 1))
    if order is None:
        is_date &= ~(~is_iso & ~is_named & (day < 13) & ~day.equals(month))
    return days, is_date


def _days_before(year: Tensor, month: Tensor) -> Tensor:
    """From 1970 to a month's first day. Years start in March here, so a leap day comes last."""
    months = year * 12 + month - 3
    year, month = months / 12, months.op("Mod", 12)
    leap_days = year / 4 - year / 100 + year / 400
    return year * 365 + leap_days + (month * 153 + 2) / 5 - 719_468


def _clock(hour_text: Tensor, rest: Tensor) -> Tensor:
    """Seconds since midnight. `rest` is what follows the hour's colon."""
    hour = strings.integers(hour_text)
    is_pm = strings.matches(rest, ".*pm.*").cast(np.int64)
    hour = strings.matches(rest, ".*[ap]m.*").where(hour.op("Mod", 12) + is_pm * 12, hour)
    minute, second = map(strings.integers, strings.pieces(rest, ":", 2))
    return hour * 3600 + minute * 60 + second.masked(strings.matches(rest, r"\d\d:.*"))


def _zone(rest: Tensor) -> Tensor:
    """The seconds by which the clock is ahead of UTC."""
    east, west = (strings.pieces(rest, sign, 2)[1] for sign in "+-")
    zone = strings.joined(east, west)
    digits = strings.integers(strings.joined(*strings.pieces(zone, ":", 2)))
    digits = strings.matches(zone, r"\d\d").where(digits * 100, digits)
    size = digits / 100 * 3600 + digits.op("Mod", 100) * 60
    return strings.matches(west, ".+").where(size * -1, size)
