"""Reads dates and times of day from text, inside the model."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from ortdata._excerpts import quote
from ortdata._ir import Tensor
from ortdata.data import MISSING_WORDS
from ortdata.tabular._encoding import strings
from ortdata.tabular._encoding.categories import PRINTED_MISSING, tidy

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
_NUMERIC = rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]{_YEAR}"
_NAMED = rf"\d\d?\.?[- ]{_MONTH}[- ]{_YEAR}|{_MONTH} \d\d?,? \d{{4}}"
_DATE = rf"(?:{_NUMERIC}|{_NAMED})(?:(?:t|,? ){_CLOCK}{_ZONE})?"
_PATTERNS = {"date": _DATE, "time": _CLOCK}
# In a column of times, under this share of other texts are slips. More make it a column of text.
_SLIPS = 0.05


def missing_words(missing: Sequence[str] | None) -> list[str]:
    """The spellings of no date or time, in lower case."""
    words = ("", *PRINTED_MISSING, *(MISSING_WORDS if missing is None else missing))
    return sorted({tidy(word).lower() for word in words})


def unreadable(kind: str, texts: Iterable[str], missing: Sequence[str] | None) -> list[str]:
    """The distinct texts that have the form of no "date", or no "time", and are not missing."""
    form, absent = re.compile(_PATTERNS[kind], re.ASCII), missing_words(missing)
    spelt = {text: tidy(text).lower() for text in dict.fromkeys(texts)}
    return [text for text, own in spelt.items() if not form.fullmatch(own) and own not in absent]


def are_mostly(kind: str, texts: Sequence[str], missing: Sequence[str] | None) -> bool:
    absent, counts = missing_words(missing), Counter(texts)
    given = sum(n for text, n in counts.items() if tidy(text).lower() not in absent)
    return sum(counts[text] for text in unreadable(kind, counts, missing)) < given * _SLIPS


def check_times(texts: np.ndarray, name: str, missing: Sequence[str] | None) -> None:
    if wrong := unreadable("time", texts.tolist(), missing):
        raise ValueError(
            f"{name!r} holds times of day, such as 09:30, but {quote(wrong[0])} is none. Correct "
            "the cell, or train with the column's type as duration or text."
        )


def seconds(
    cells: Tensor, kind: str, order: str | None, missing: Sequence[str] | None
) -> tuple[Tensor, Tensor]:
    """Whole seconds as float64, since 1970 in UTC or since midnight, and the unreadable cells.

    Those and the missing values give NaN. With no `order`, a date such as 06/11/2017 is unreadable.
    """
    texts, (places,) = strings.distinct([cells])
    texts = strings.lowered(strings.tidied(texts))
    is_known = strings.matches(texts, _PATTERNS[kind])
    is_given = strings.looked_up(texts, dict.fromkeys(missing_words(missing), 0), 1) > 0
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
    results = (is_known & is_given).where(total.cast(np.float64), np.nan), is_given & ~is_known
    values, is_unreadable = (x.op("Gather", places).assuming(cells.shape) for x in results)
    return values, is_unreadable


def _days(parts: list[Tensor], order: str | None) -> tuple[Tensor, Tensor]:
    """Days since 1970, and whether the three words are a date in that order or in any one."""
    first, second, third = map(strings.integers, parts)
    first_name, second_name = (strings.looked_up(part, _MONTHS, 0) for part in parts[:2])
    is_named, is_year_first = first_name + second_name > 0, strings.matches(parts[0], r"\d{4}")
    is_open = ~is_named & ~is_year_first
    is_month_first = first_name > 0
    if order == "ymd":
        is_year_first = ~is_named
    elif order != "dmy":
        is_month_first = is_month_first.op("Or", is_open & (second > 12) if not order else is_open)
    month = is_month_first.where(first + first_name, second + second_name)
    day = is_year_first.where(third, is_month_first.where(second, first))
    year = is_year_first.where(first, third)
    # POSIX's rule: 69 is 1969, and 68 is 2068.
    is_short = (year < 100) & ~strings.matches(parts[0], r"\d{4}")
    year = is_short.where((year + 31).op("Mod", 100) + 1969, year)
    days = _days_before(year, month) + day - 1
    is_date = (month > 0) & (month < 13) & (day > 0) & (days < _days_before(year, month + 1))
    if order is None:
        is_date &= ~(is_open & (is_short & (third < 32)).op("Or", (day < 13) & ~day.equals(month)))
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
