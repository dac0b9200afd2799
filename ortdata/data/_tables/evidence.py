"""Gathers what the cells of a column show of its type and notation."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ortdata._excerpts import quote
from ortdata.data._tables import spelling
from ortdata.data._tables.options import TableOptions
from ortdata.data._tables.reading import ORDERS, Reading, by_shape, days_of, without_missing
from ortdata.data._tables.spelling import MISSING, Form, Spelling, spelling_of

# Up to so many distinct words may stand for no value.
MAX_PLACEHOLDERS = 2
_CELLS_TO_PROVE_TEXT = 16
TEXT = Spelling(Form.TEXT)
_LONG_NUMBER = re.compile(rf"[-+]?\d{{{spelling.EXACT_DIGITS + 1},}}([.,]0*)?")
# The days of the month on which monthly figures are dated.
_MONTHLY_DAYS = {1, 15, 28, 29, 30, 31}


class TableCell(NamedTuple):
    """A cell and its place, for messages."""

    # Such as "t.csv, line".
    source: str
    line: int
    column: str
    text: str

    def __str__(self) -> str:
        return f"{self.source} {self.line}, column {quote(self.column)}: {quote(self.text)}"


class _OrderEvidence:
    """What a column's dates such as 01/02/24 show of the order of day, month and year."""

    def __init__(self) -> None:
        # By order, the first date that rules it out.
        self.impossible: dict[str, TableCell] = {}
        self.day_is_month, self._has_points = True, False
        # As 2401 for a date that starts 24/01.
        self._starts: set[int] = set()
        self._lasts: set[int] = set()

    def add(self, cells: pa.StringArray, cell_at: Callable[[int], TableCell]) -> None:
        for alike in by_shape(cells, *spelling.DATE_PATTERNS):
            if alike["first"]:
                first, following, last = map(alike.number, ("first", "next", "last"))
                self._starts.update(np.flatnonzero(np.bincount(first * 100 + following)).tolist())
                self._lasts.update(np.flatnonzero(np.bincount(last)).tolist())
                self.day_is_month &= bool((first == following).all())
                self._has_points |= alike["mark"] == "."
                for order in self.possible:
                    for row in alike.rows[~days_of(alike, order)[1]][:1].tolist():
                        self.impossible[order] = cell_at(row)

    @property
    def possible(self) -> set[str]:
        return set(ORDERS) - self.impossible.keys()

    @property
    def likely(self) -> set[str]:
        """No country puts the month first between points, and days spread further than years."""
        firsts = np.ptp([start // 100 for start in self._starts] or 0)
        spread = firsts - np.ptp([*self._lasts] or 0)
        # Many dates that all miss a week of the month may be a dozen years of paydays.
        may_be_days = firsts >= 27 or len(self._starts) <= 31
        starts_with_day = may_be_days and spread >= (27 if self._lasts <= _MONTHLY_DAYS else 10)
        return self.possible - {*["mdy"] * self._has_points, *["ymd"] * int(starts_with_day)}


class Evidence:
    """How often one column of one file has each spelling, and where it first does."""

    # Whether the column stays `as_given`, if it is text.
    keeps_text = True

    def __init__(
        self, source: str, name: str, stated: Reading | None, options: TableOptions
    ) -> None:
        self.source, self.name, self.stated, self.options = source, name, stated, options
        own = stated.missing if stated else None
        self.missing = options.missing if own is None else tuple(own)
        self.counts: Counter[Spelling] = Counter()
        self.firsts: dict[Spelling, TableCell] = {}
        self.is_text = stated is not None and stated.kind in ("text", "file")
        self.is_empty = True
        # The first cells, and the shapes of the first few distinct texts.
        self.head: pa.Array | None = None
        self.words: set[str] = set()
        self.orders = _OrderEvidence()
        self.overflows = self.rounds = self.passes_a_day = self.has_zero_after_point = False

    @property
    def may_be_parsed(self) -> bool:
        """Whether a parser that knows only the table's missing values may give it its cells."""
        return not self.is_text and self.missing == self.options.missing

    def add(self, cells: pa.Array, lines: np.ndarray, form: int | None = None) -> None:
        """Take in the cells that follow those added so far: texts, or values parsed by a form."""
        if form:
            return self._add_parsed(cells, Form(form), lines)
        if self.is_empty:
            self.is_empty = not pc.max(pc.binary_length(pc.utf8_trim_whitespace(cells))).as_py()
        if self.head is None:
            self.head, cut = cells, 2 * _CELLS_TO_PROVE_TEXT
            self._count(cells[:cut], lines)
            cells, lines = cells[cut:], lines[cut:]
        return self._count(cells, lines)

    def _add_parsed(self, values: pa.Array, form: Form, lines: np.ndarray) -> None:
        self.head, self.is_empty = values if self.head is None else self.head, False
        found, missing = Spelling(form, "", True), values.null_count
        if missing:
            self.counts[Spelling(Form.EMPTY, "", True)] += missing
        if missing < len(values):
            self.counts[found] += len(values) - missing
            if found not in self.firsts:
                row = values.is_valid().index(True).as_py() if missing else 0
                text = str(values[row]).replace(".", "," if form == Form.COMMA else ".")
                self.firsts[found] = TableCell(self.source, int(lines[row]), self.name, text)

    def first(self, forms: Collection[Form]) -> TableCell | None:
        return next((cell for found, cell in self.firsts.items() if found.form in forms), None)

    def _count(self, cells: pa.StringArray, lines: np.ndarray) -> None:
        if self.is_text or not len(cells):
            return
        cells = without_missing(cells, self.missing)
        shaped, forms = spelling.shapes(cells), set()
        distinct, counts = (part.to_pylist() for part in shaped.value_counts().flatten())
        for shape, count in zip(distinct, counts, strict=True):
            found = spelling_of(shape)
            if self.missing is not None and found.form in (Form.NA, Form.PLACEHOLDER):
                found = TEXT
            if found not in self.firsts:
                self.firsts[found] = self._cell(cells, lines, shaped.index(shape).as_py())
            if found == TEXT and len(self.words) <= MAX_PLACEHOLDERS:
                self.words.add(shape.strip())
            if not self.overflows and _LONG_NUMBER.fullmatch(spelling.tidy(shape)):
                self._check_digits(cells.filter(pc.equal(shaped, shape)))
            self.counts[found] += count
            forms.add(found.form)
        if Form.NUMERIC_DATE in forms:
            self.orders.add(cells, lambda row: self._cell(cells, lines, row))
        if Form.POINT_OR_GROUP in forms and not self.has_zero_after_point:
            self.has_zero_after_point = _any_matches(cells, r"\.\d\d0\D*$")
        if Form.CLOCK in forms and not self.passes_a_day:
            self.passes_a_day = _any_matches(cells, r"^\s*(2[5-9]|[3-9]\d|\d{3,}):")
        filled = sum(n for found, n in self.counts.items() if found.form not in MISSING)
        is_mostly_text = self.counts[TEXT] >= max(_CELLS_TO_PROVE_TEXT, filled / 2)
        self.is_text = not self.stated and is_mostly_text and len(self.words) > MAX_PLACEHOLDERS

    def _cell(self, cells: pa.StringArray, lines: np.ndarray, row: int) -> TableCell:
        return TableCell(self.source, int(lines[row]), self.name, cells[row].as_py().strip())

    def _check_digits(self, cells: pa.StringArray) -> None:
        """Whether a long whole number is too large for int64, or is rounded by float64."""
        texts = pc.utf8_trim_whitespace(spelling.map_non_ascii(cells, spelling.tidy))
        digits = pc.utf8_ltrim(texts, "+-")
        if not digits[0].as_py().isdigit():
            digits = pc.utf8_rtrim(pc.utf8_rtrim(digits, "0"), ".,")
        try:
            digits.cast(pa.int64())
        except pa.ArrowInvalid:
            self.overflows = True
        large = digits.filter(pc.greater_equal(digits.cast(pa.float64()), 2.0**53))
        # A float may be written exactly, or with the fewest digits that give it back.
        self.rounds = self.rounds or any(
            Decimal(text) not in (float(text), Decimal(repr(float(text))))
            for text in map(pa.StringScalar.as_py, large)
        )


def _any_matches(cells: pa.StringArray, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())
