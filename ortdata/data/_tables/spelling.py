"""The ways in which a cell may spell a value.

A cell's shape is its text with 9 for each digit. A column has few shapes, and cells of one shape
have their parts at the same places, so Python looks at each shape and Arrow at each cell.
"""

import re
from collections.abc import Callable, Iterable
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ortdata.data._sources.images import names_array_file


class Form(IntEnum):
    EMPTY = auto()
    NA = auto()  # NA, null
    PLACEHOLDER = auto()  # -, ?, Nan, #DIV/0!: missing among numbers or dates, but text among text
    WHOLE = auto()  # 12
    PADDED = auto()  # 007
    LONG = auto()  # more digits than a float holds
    PLAIN = auto()  # 1e5, 1 200, (12): the same under either decimal mark
    POINT = auto()  # 0.25
    COMMA = auto()  # 0,25
    GROUPED_BY_COMMAS = auto()  # 1,234.5 or 1,234,567
    GROUPED_BY_POINTS = auto()  # 1.234,5 or 1.234.567
    POINT_OR_GROUP = auto()  # 1.234
    COMMA_OR_GROUP = auto()  # 1,234
    BOOLEAN = auto()
    DATE = auto()  # 2024-01-31, 31 Jan 2024
    NUMERIC_DATE = auto()  # 01/02/2024, whose order is open
    CLOCK = auto()  # 9:30, 49:59:01
    FILE = auto()
    TEXT = auto()


class Spelling(NamedTuple):
    form: Form
    unit: str = ""
    # Whether Arrow's CSV parser reads the cell as it is.
    is_bare: bool = False


MISSING = frozenset({Form.EMPTY, Form.NA, Form.PLACEHOLDER})
INTEGERS = frozenset({Form.WHOLE, Form.PADDED, Form.LONG})
# By decimal mark, the forms that show it, and the one that may have it or a thousands separator.
SHOWS = {".": {Form.POINT, Form.GROUPED_BY_COMMAS}, ",": {Form.COMMA, Form.GROUPED_BY_POINTS}}
MAY_SHOW = {".": Form.POINT_OR_GROUP, ",": Form.COMMA_OR_GROUP}
OTHER_MARK = {".": ",", ",": "."}
NUMBERS = INTEGERS.union([Form.PLAIN], MAY_SHOW.values(), *SHOWS.values())
DATES = frozenset({Form.DATE, Form.NUMERIC_DATE})

# As programs write them. In another letter case they may be names, such as Nan or Null.
NA_WORDS = frozenset(
    ["NA", "N/A", "n/a", "n.a.", "N.A.", "NaN", "nan", "null", "NULL", "#N/A", "<NA>", "NaT", r"\N"]
)
BARE_MISSING = NA_WORDS | {"", "-", "--", "?", ".", "None"}
# In lower case, all that is missing among numbers or dates.
MISSING_WORDS = frozenset(map(str.lower, BARE_MISSING)).union(
    ["missing", "-nan", "#div/0!", "#value!", "#ref!", "#num!", "#null!", "#name?"]
)
BOOLEANS = {"true": 1, "True": 1, "TRUE": 1, "false": 0, "False": 0, "FALSE": 0}
CURRENCIES = "$€£¥₹₩₽"
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
EXACT_DIGITS = 15

_LONGEST_VALUE = 64
_PLACEHOLDER = re.compile(
    "|".join(map(re.escape, MISSING_WORDS)) + r"|#div/\d!",
    re.IGNORECASE,
)
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_TO_ASCII = _FULL_WIDTH | str.maketrans("\u2212\u2013\u2014\xa0\u202f\u2009\u2019", "---   '")

NUMBER = re.compile(
    rf"""(?P<bracket>\()? (?P<sign>[-+])? (?:(?P<before>[{CURRENCIES}])\ ?(?P<late_sign>-)?)?
    (?P<digits>[.,]?\d(?:[\d.,'\ ]*\d)?\.?) (?P<exponent>[eE][-+]?\d+)? (?P<last_sign>-)?
    (?P<after>\ ?(?:[%{CURRENCIES}]|°[CF]?)|\ [^\W\d][^\s\d]{{0,9}}|[kmc]?[gm]|ml|lbs?)?
    (?(bracket)\))""",
    re.VERBOSE,
)
WORD = re.compile("(?P<truth>true|false)|[-+]?inf(inity)?", re.IGNORECASE | re.ASCII)
_WITH_POINT = re.compile(r"(\d*|[1-9]\d{0,2}((,\d\d)*(,\d{3})+|([ ']\d{3})+))(\.\d*)?")
_WITH_COMMA = re.compile(r"(\d*|[1-9]\d{0,2}((\.\d{3})+|([ ']\d{3})+))(,\d+)?")
_BARE_NUMBER = re.compile(r" *-?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)? *")
_BARE_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?", re.ASCII)

_MONTH = rf"(?P<name>{'|'.join(MONTHS)})(?:r?uary|ch|il|e|y|ust|t|(?:t?em|o)?ber)?\.?"
_CLOCK = (
    r"(?P<hour>\d{1,6}):(?P<minute>\d\d)(?::(?P<second>\d\d))?(?:[.,](?P<fraction>\d{1,9})\d*)?"
    r" ?(?P<half>[ap]m)?"
)
_ZONE = r" ?(?:z|utc|(?P<zone_sign>[-+])(?P<zone>\d\d):?(?P<zone_minute>\d\d)?)?"
CLOCK = re.compile(_CLOCK, re.IGNORECASE | re.ASCII)
DATE_PATTERNS = [
    re.compile(rf"{day}(?:(?:t|,? +){_CLOCK}{_ZONE})?", re.IGNORECASE | re.ASCII)
    for day in (
        r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
        r"(?P<first>\d\d?)(?P<mark>[-/.])(?P<next>\d\d?)(?P=mark)(?P<last>\d{4}|(?<=/)\d\d)",
        r"(?P<first>\d\d)(?P<mark>\.)(?P<next>\d\d)\.(?P<last>\d\d)",
        rf"(?P<day>\d\d?)\.?[- ]{_MONTH}[- ](?P<year>\d{{4}}|\d\d)",
        rf"{_MONTH} (?P<day>\d\d?),? (?P<year>\d{{4}})",
    )
]


def first_match(patterns: Iterable[re.Pattern[str]], text: str) -> re.Match[str] | None:
    """Of all the text but the spaces round it."""
    start, stop = len(text) - len(text.lstrip()), len(text.rstrip())
    return next(filter(None, (pattern.fullmatch(text, start, stop) for pattern in patterns)), None)


def spelling_of(cell: str) -> Spelling:
    """It is the same for a cell and for its shape."""
    spelling = _short_spelling(cell) if len(cell.strip()) <= _LONGEST_VALUE else None
    return spelling or Spelling(Form.FILE if is_file(cell) else Form.TEXT)


def is_file(cell: str) -> bool:
    return names_array_file(cell) and "://" not in cell


def is_value(cell: str) -> bool:
    return spelling_of(cell).form in NUMBERS | DATES


def is_number(cell: str) -> bool:
    """Whether the cell is a number, with no unit in letters."""
    form, unit, _ = spelling_of(cell)
    return form in NUMBERS and not any(map(str.isalpha, unit))


def tidy(cell: str) -> str:
    """Trimmed, with ASCII for the digits, signs and spaces of other scripts."""
    if not cell.isascii():
        cell = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), cell.translate(_TO_ASCII))
    return cell.strip()


def shape_of(cell: str) -> str:
    """The cell with 9 for every digit but a leading zero."""
    return re.sub("[1-9]|(?<=[0-9])0", "9", cell)


def shapes(cells: pa.StringArray, keep_zeros: bool = True) -> pa.StringArray:
    """`shape_of` each cell, or without `keep_zeros`, each with 9 for every digit."""
    data, bounds = raw_bytes(cells)
    nines = data - ord("0") < 10
    if keep_zeros:
        follows_digit = np.append(False, nines)
        follows_digit[bounds] = False
        nines &= follows_digit[:-1] | (data != ord("0"))
    shaped = np.maximum(data, nines.view(np.uint8) * np.uint8(ord("9")))
    return pa.StringArray.from_buffers(len(cells), pa.py_buffer(bounds), pa.py_buffer(shaped))


def raw_bytes(cells: pa.StringArray) -> tuple[np.ndarray, np.ndarray]:
    """The cells' UTF-8 end to end, and where each starts, and then where the last ends."""
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def map_non_ascii(cells: pa.StringArray, function: Callable[[str], str]) -> pa.StringArray:
    """Apply a Python function to the cells that are not ASCII, once to each distinct one."""
    if raw_bytes(cells)[0].max(initial=0) < 128:
        return cells
    chosen = pc.invert(pc.string_is_ascii(cells))
    distinct = cells.filter(chosen).dictionary_encode()
    results = pa.array(map(function, distinct.dictionary.to_pylist()), pa.string())
    return pc.replace_with_mask(cells, chosen, results.take(distinct.indices))


@lru_cache(maxsize=4096)
def _short_spelling(cell: str) -> Spelling | None:
    text = tidy(cell)
    if _PLACEHOLDER.fullmatch(text):
        form = Form.NA if text in NA_WORDS else Form.PLACEHOLDER if text else Form.EMPTY
        return Spelling(form, "", cell in BARE_MISSING)
    if word := WORD.fullmatch(text):
        return Spelling(Form.BOOLEAN if word["truth"] else Form.PLAIN, "", cell in BOOLEANS)
    if (number := NUMBER.fullmatch(text)) and (number_form := _number_form(number)):
        unit = ((number["before"] or "") + (number["after"] or "")).strip()
        return Spelling(number_form, unit, bool(_BARE_NUMBER.fullmatch(cell)))
    if date := first_match(DATE_PATTERNS, text):
        form = Form.NUMERIC_DATE if "first" in date.re.groupindex else Form.DATE
        return Spelling(form, "", bool(_BARE_DATE.fullmatch(cell)))
    return Spelling(Form.CLOCK) if CLOCK.fullmatch(text) else None


def _number_form(number: re.Match[str]) -> Form | None:
    digits = number["digits"]
    if digits.isdigit() and number[0] == (number["sign"] or "") + digits:
        if len(digits) > 1 and number[0][0] == "0":
            return Form.PADDED
        return Form.LONG if len(digits) > EXACT_DIGITS else Form.WHOLE
    with_point, with_comma = _WITH_POINT.fullmatch(digits), _WITH_COMMA.fullmatch(digits)
    if with_point and with_comma:
        if "." in digits:
            return Form.POINT if number["exponent"] else Form.POINT_OR_GROUP
        if "," in digits:
            return Form.COMMA if number["exponent"] else Form.COMMA_OR_GROUP
        return Form.PLAIN
    if with_comma:
        return Form.GROUPED_BY_POINTS if "." in digits else Form.COMMA
    if with_point:
        return Form.GROUPED_BY_COMMAS if "," in digits else Form.POINT
    return None
