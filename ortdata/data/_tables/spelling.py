"""The ways in which a cell may spell a value."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from ortdata.data._sources.images import names_array_file


class Form(Enum):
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
# No cell holds this, so it can join a column into one string.
JOINT = "\0"

_LONGEST_VALUE = 64
_EXACT_DIGITS = 15
_GAP = re.compile(r"[-?.]|--|none|missing|-nan|#(div/\d!|value!|ref!|num!|null!|name\?)")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_TO_ASCII = _FULL_WIDTH | str.maketrans("\u2212\u2013\u2014\xa0\u202f\u2009\u2019", "---   '")
_BEFORE_DIGITS = JOINT + "-+( \t\u2212\u2013\u2014\xa0\u202f\u2009" + CURRENCIES
_TO_SHAPE = str.maketrans("012345678\1", "9999999990")
_DIGITS_TO_NINES = bytes.maketrans(b"012345678", b"9" * 9)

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
    r"(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|(?P<zone>[-+]\d\d):?(?P<zone_minute>\d\d)?)?)?"
)
_DATES = [
    re.compile(day + _TIME, re.IGNORECASE)
    for day in (
        r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
        r"(?P<first>\d\d?)(?P<mark>[-/.])(?P<next>\d\d?)(?P=mark)(?P<year>\d{4}|(?<=/)\d\d)",
        r"(?P<first>\d\d)(?P<mark>\.)(?P<next>\d\d)\.(?P<year>\d\d)",
        rf"(?P<day>\d\d?)\.?[- ]{_MONTH}[- ](?P<year>\d{{4}}|\d\d)",
        rf"{_MONTH} (?P<day>\d\d?),? (?P<year>\d{{4}})",
    )
]


def shapes(cells: Sequence[str]) -> list[str]:
    """Each cell with 9 for every digit but a leading zero, so a column has few to classify."""
    text = JOINT + JOINT.join(cells)
    for mark in filter(text.__contains__, _BEFORE_DIGITS):
        text = text.replace(mark + "0", mark + "\1")
    return text.translate(_TO_SHAPE).split(JOINT)[1:]


def are_bare_numbers(cells: Sequence[str]) -> bool:
    """Whether each cell is empty or like -12 or 0.5. It is much quicker than their shapes."""
    text = (JOINT + JOINT.join(cells)).encode().translate(_DIGITS_TO_NINES)
    marks = text.translate(None, b"9")
    return (
        not marks.translate(None, b"\0-.")
        and b".." not in marks
        and marks.count(b"-") == text.count(b"\0-9")
        and marks.count(b".") == text.count(b"9.")
        and b"9" * (_LONGEST_VALUE // 2 - 1) not in text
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
    return (cell if cell.isascii() else cell.translate(_TO_ASCII)).strip()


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
