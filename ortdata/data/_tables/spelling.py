"""The ways in which a cell may spell a value."""

import re
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

from ortdata.data._sources.images import SUFFIXES, names_array_file


class Form(IntEnum):
    EMPTY = auto()
    NA = auto()  # NA, null
    GAP = auto()  # -, ?, #DIV/0!: missing among numbers or dates, but text among text
    WHOLE = auto()  # 12
    PADDED = auto()  # 007
    LONG = auto()  # more digits than a float holds
    PLAIN = auto()  # 1e5, 1 200, (12): the same under either decimal mark
    POINT = auto()  # 0.25, 1,234.5
    COMMA = auto()  # 0,25
    GROUPED_BY_POINTS = auto()  # 1.234,5 or 1.234.567
    POINT_OR_GROUP = auto()  # 1.234
    COMMA_OR_GROUP = auto()  # 1,234
    BOOLEAN = auto()
    DATE = auto()  # 2024-01-31, 31 Jan 2024
    DAY_OR_MONTH = auto()  # 01/02/2024
    FILE = auto()
    TEXT = auto()


class BadCell(ValueError):
    def __init__(self, row: int, reason: str) -> None:
        super().__init__(reason)
        self.row = row


class Spelling(NamedTuple):
    form: Form
    unit: str = ""


MISSING = frozenset({Form.EMPTY, Form.NA, Form.GAP})
INTEGERS = frozenset({Form.WHOLE, Form.PADDED, Form.LONG})
NEEDS_COMMA = frozenset({Form.COMMA, Form.GROUPED_BY_POINTS})
NUMBERS = (
    INTEGERS | NEEDS_COMMA | {Form.PLAIN, Form.POINT, Form.POINT_OR_GROUP, Form.COMMA_OR_GROUP}
)
DATES = frozenset({Form.DATE, Form.DAY_OR_MONTH})

NA_WORDS = frozenset({"na", "n/a", "n.a.", "nan", "null", "#n/a", "<na>", "nat", "\\n"})
CURRENCIES = "$€£¥₹₩₽"
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")

_LONGEST_VALUE = 64
_EXACT_DIGITS = 15
_GAP = re.compile(r"[-?.]|--|none|missing|-nan|#(div/\d!|value!|ref!|num!|null!|name\?)")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_TO_ASCII = _FULL_WIDTH | str.maketrans("\u2212\u2013\u2014\xa0\u202f\u2009\u2019", "---   '")
_OTHER_DIGIT = re.compile(r"(?![0-9])\d")

_NUMBER = re.compile(
    rf"""(?P<bracket>\()? (?P<sign>[-+])? (?:(?P<before>[{CURRENCIES}])\ ?(?P<late_sign>-)?)?
    (?P<digits>[.,]?\d(?:[\d.,'\ ]*\d)?\.?) (?P<exponent>[eE][-+]?\d+)? (?P<last_sign>-)?
    (?P<after>\ ?(?:[%{CURRENCIES}]|°[CF]?)|\ [^\W\d][^\s\d]{{0,9}}|[kmc]?[gm]|ml|lbs?)?
    (?(bracket)\))""",
    re.VERBOSE,
)
_WITH_POINT = re.compile(r"(\d*|[1-9]\d{0,2}((,\d\d)*(,\d{3})+|([ ']\d{3})+))(\.\d*)?")
_WITH_COMMA = re.compile(r"(\d*|[1-9]\d{0,2}((\.\d{3})+|([ ']\d{3})+))(,\d+)?")

_MONTH = rf"(?P<month>(?:{'|'.join(MONTHS)})(?:r?uary|ch|il|e|y|ust|t|(?:t?em|o)?ber)?)\.?"
_TIME = (
    r"(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)"
    r"(?:[.,](?P<fraction>\d+))?)? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|(?P<zone_sign>[-+])(?P<zone>\d\d):?(?P<zone_minute>\d\d)?)?)?"
)
_DATES = [
    re.compile(day + _TIME, re.IGNORECASE | re.ASCII)
    for day in (
        r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
        r"(?P<first>\d\d?)(?P<mark>[-/.])(?P<next>\d\d?)(?P=mark)(?P<year>\d{4}|(?<=/)\d\d)",
        r"(?P<first>\d\d)(?P<mark>\.)(?P<next>\d\d)\.(?P<year>\d\d)",
        rf"(?P<day>\d\d?)\.?[- ]{_MONTH}[- ](?P<year>\d{{4}}|\d\d)",
        rf"{_MONTH} (?P<day>\d\d?),? (?P<year>\d{{4}})",
    )
]

# For Arrow's regular expressions. A cell is text if it matches the first and not the second.
LOOKS_LIKE_TEXT = r"^[A-Za-z\x{C0}-\x{58F}\x{3041}-\x{9FFF}]|(?i)[a-z]\d+[a-z]+\d"
MAY_BE_A_VALUE = "(?i)^({})\\W*$|^({}).*\\d|({})\\W*$".format(
    "|".join([*map(re.escape, sorted(NA_WORDS)), "none|missing|true|false|inf|infinity"]),
    "|".join(MONTHS),
    "|".join(map(re.escape, SUFFIXES)),
)


def match_number(cell: str) -> re.Match[str] | None:
    return _NUMBER.fullmatch(tidy(cell))


def match_date(cell: str) -> re.Match[str] | None:
    text = tidy(cell)
    return next(filter(None, (pattern.fullmatch(text) for pattern in _DATES)), None)


def spelling_of(cell: str) -> Spelling:
    """It is the same for a cell and for its shape."""
    spelling = _short_spelling(cell) if len(cell.strip()) <= _LONGEST_VALUE else None
    return spelling or Spelling(Form.FILE if is_file(cell) else Form.TEXT)


def is_file(cell: str) -> bool:
    return names_array_file(cell) and "://" not in cell


def is_value(cell: str) -> bool:
    form = spelling_of(cell).form
    return form in NUMBERS or form in DATES


def tidy(cell: str) -> str:
    """Trimmed, with ASCII for the digits, signs and spaces of other scripts."""
    if not cell.isascii():
        cell = _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), cell.translate(_TO_ASCII))
    return cell.strip()


def is_gap(cell: str) -> bool:
    """Whether the cell is a missing value, if it stands among numbers or dates."""
    return spelling_of(cell).form in MISSING


@lru_cache(maxsize=4096)
def _short_spelling(cell: str) -> Spelling | None:
    word = tidy(cell).lower()
    if not word:
        return Spelling(Form.EMPTY)
    if word in NA_WORDS:
        return Spelling(Form.NA)
    if _GAP.fullmatch(word):
        return Spelling(Form.GAP)
    if word in ("true", "false"):
        return Spelling(Form.BOOLEAN)
    if re.fullmatch("[-+]?inf(inity)?", word):
        return Spelling(Form.PLAIN)
    if date := match_date(cell):
        return Spelling(Form.DAY_OR_MONTH if "first" in date.re.groupindex else Form.DATE)
    if (number := match_number(cell)) and (form := _number_form(number)):
        return Spelling(form, ((number["before"] or "") + (number["after"] or "")).strip())
    return None


def _number_form(number: re.Match[str]) -> Form | None:
    digits = number["digits"]
    if digits.isdigit() and number[0] == (number["sign"] or "") + digits:
        if len(digits) > 1 and number[0][0] == "0":
            return Form.PADDED
        return Form.LONG if len(digits) > _EXACT_DIGITS else Form.WHOLE
    with_point, with_comma = _WITH_POINT.fullmatch(digits), _WITH_COMMA.fullmatch(digits)
    if with_point and with_comma:
        if "." in digits:
            return Form.POINT if number["exponent"] else Form.POINT_OR_GROUP
        if "," in digits:
            return Form.COMMA if number["exponent"] else Form.COMMA_OR_GROUP
        return Form.PLAIN
    if with_comma:
        return Form.GROUPED_BY_POINTS if "." in digits else Form.COMMA
    return Form.POINT if with_point else None
