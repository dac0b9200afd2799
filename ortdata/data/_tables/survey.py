"""Settles each column's type and notation from all of its cells, before any is converted."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ortdata._excerpts import quote, shorten
from ortdata.data._tables.cells import (
    are_blank,
    are_whole,
    bare_floats,
    flags,
    map_non_ascii,
    shapes,
    without_missing,
)
from ortdata.data._tables.convert import Reading
from ortdata.data._tables.dates import first_of_each_order
from ortdata.data._tables.options import Options
from ortdata.data._tables.spelling import (
    CURRENCIES,
    DATES,
    INTEGERS,
    LOOKS_LIKE_TEXT,
    MAY_BE_A_VALUE,
    MISSING,
    NEEDS_COMMA,
    NUMBERS,
    Form,
    Spelling,
    spelling_of,
    tidy,
)

_FORMS_OF: dict[str, Collection[Form]] = {
    "number": NUMBERS,
    "date": DATES,
    "boolean": {Form.BOOLEAN},
    "file": {Form.FILE},
}
_NOUNS = {"number": "a number", "date": "a date", "boolean": "true or false", "file": "a file"}
# Up to this many odd cells, or this share of a column, are slips. More make it a text column.
_SLIPS, _SHARE_OF_SLIPS = 2, 0.05
_CELLS_TO_PROVE_TEXT = 10_000
_FEW_SHAPES = 200
_TEXT = Spelling(Form.TEXT)
# The first cells say whether a quicker way than shapes is worth a try.
_HEAD = 8
_WHOLE = re.compile(r"-?[0-9]+")
_FRACTION = re.compile(r"-?(?:0([.,])[0-9]+|[0-9]+([.,])(?:[0-9]{1,2}|[0-9]{4,}))")
_BARE_NUMBER = re.compile(r"-?([09]++[.,]?[09]*|[.,][09]+)([eE][-+]?[09]+)?")


class Cell(NamedTuple):
    """A cell and its place, for messages."""

    path: Path
    line: int
    column: str
    text: str

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}, column {quote(self.column)}: {quote(self.text)}"


class Sighting(NamedTuple):
    """Some cells of a column, as given and with missing values blank, and their shapes' counts."""

    given: pa.StringArray
    cells: pa.StringArray
    counts: dict[str, int]
    # The shapes of as many of the first cells as it takes to find each spelling of a value.
    shapes: pa.StringArray | None = None
    # The cells' values, if they were found on the way.
    floats: np.ndarray | None = None


class Evidence:
    """How often one column of one file has each spelling, and where it first does."""

    def __init__(self, path: Path, name: str, stated: str | None, options: Options) -> None:
        self.path, self.name, self.stated, self.options = path, name, stated, options
        self.counts: Counter[Spelling] = Counter()
        self.firsts: dict[Spelling, Cell] = {}
        # The first date that can only be "dmy", only "mdy", or "either".
        self.orders: dict[str, Cell] = {}
        self.overflows, self.is_empty = False, True
        # The cells that have no value, for as long as all others are bare numbers, and their marks.
        self._gaps: set[str] | None = set()
        self._marks: set[str] = set()
        self._known: dict[str, Spelling] = {}
        self.is_text = stated in ("text", "file")

    def look(self, cells: pa.StringArray) -> Sighting:
        """The costly half of taking in some cells. It changes nothing, so any thread may run it."""
        if self.is_text:
            return Sighting(cells, cells, {})
        present = without_missing(cells, self.options.missing)
        head = present[:_HEAD].to_pylist()
        if all(map(_WHOLE.fullmatch, head)) and are_whole(present):
            return Sighting(cells, present, {"9": len(cells)})
        # Once a cell has shown the decimal mark, nothing depends on other bare numbers' forms.
        found = next(filter(None, map(_FRACTION.fullmatch, head)), None)
        mark = (found[1] or found[2]) if found and not any(self._gaps or ()) else None
        if mark and (floats := bare_floats(present, mark)) is not None:
            usual, first = f"0{mark}9", None
            if spelling_of(usual) not in self.firsts:
                first = shapes(present[:_HEAD], keep_zeros=True)
            counts = Counter(first.to_pylist() if first else ())
            counts[""] = int(np.count_nonzero(np.isnan(floats)))
            counts[usual] += len(cells) - counts.total()
            return Sighting(cells, present, +counts, first, floats)
        shaped = shapes(present, keep_zeros=True)
        return Sighting(cells, present, _count_shapes(shaped), shaped)

    def add(self, sighting: Sighting, lines: np.ndarray | Sequence[int]) -> None:
        """Take in the cells that follow those added so far."""
        given, cells, counts, shaped, _ = sighting
        if self.is_empty:
            self.is_empty = not given[0].as_py().strip() and bool(are_blank(given).all())
        if self.is_text:
            return

        def cell_at(row: int) -> Cell:
            return Cell(self.path, int(lines[row]), self.name, cells[row].as_py().strip())

        forms = set()
        for shape, count in counts.items():
            spelling = self._known.get(shape) or self._learn(shape)
            if spelling not in self.firsts:
                self.firsts[spelling] = cell_at(shaped.index(shape).as_py() if shaped else 0)
            self.counts[spelling] += count
            forms.add(spelling.form)
        if Form.DAY_OR_MONTH in forms:
            found = {order: cell_at(row) for order, row in first_of_each_order(cells).items()}
            self.orders = found | self.orders
        if Form.LONG in forms and not self.overflows:
            self.overflows = _overflows(cells)
        texts = self.counts[_TEXT]
        self.is_text = not self.stated and texts > max(
            _CELLS_TO_PROVE_TEXT, self.counts.total() / 2
        )

    def first(self, forms: Collection[Form]) -> Cell | None:
        return next((cell for found, cell in self.firsts.items() if found.form in forms), None)

    def gaps(self, decimal: str) -> tuple[str, ...] | None:
        """As `Reading` takes them."""
        is_bare = self._gaps is not None and self._marks <= {decimal}
        return tuple(self._gaps or ()) if is_bare else None

    def _learn(self, shape: str) -> Spelling:
        spelling = spelling_of(shape)
        if self.options.missing is not None and spelling.form in (Form.NA, Form.GAP):
            spelling = _TEXT
        if _BARE_NUMBER.fullmatch(shape):
            self._marks |= {*shape} & {".", ","}
        elif self._gaps is not None:
            # A shape with no 9 is the cell itself.
            is_gap = spelling.form in MISSING and "9" not in shape
            self._gaps = self._gaps | {shape} if is_gap else None
        if len(self._known) < _FEW_SHAPES:
            self._known[shape] = spelling
        return spelling


def _count_shapes(shaped: pa.StringArray) -> dict[str, int]:
    """In the order of appearance. Of many, the first that is surely text stands for all such."""
    found, counted = shaped.value_counts().flatten()
    counts = counted.to_numpy(zero_copy_only=False, writable=True)
    if len(found) > _FEW_SHAPES:
        is_text = flags(pc.match_substring_regex(found, LOOKS_LIKE_TEXT))
        is_text &= ~flags(pc.match_substring_regex(found, MAY_BE_A_VALUE))
        if is_text.any():
            first = is_text.argmax()
            counts[first], is_text[first] = counts[is_text].sum(), False
            found, counts = found.filter(~is_text), counts[~is_text]
    return dict(zip(found.to_pylist(), counts.tolist(), strict=True))


def _overflows(cells: pa.StringArray) -> bool:
    """Whether some whole number is too large for int64."""
    digits = pc.utf8_ltrim(pc.utf8_trim_whitespace(map_non_ascii(cells, tidy)), "+-")
    try:
        digits.filter(pc.ascii_is_decimal(digits)).cast(pa.int64())
    except pa.ArrowInvalid:
        return True
    return False


def settle_kind(column: Sequence[Evidence], notes: list[str]) -> str:
    """The one type of a column, given its evidence from each file."""
    stated, counts = column[0].stated, sum((each.counts for each in column), Counter())
    if stated in ("text", "file"):
        return stated
    filled = Counter({s: n for s, n in counts.items() if s.form not in MISSING})
    kind = stated or max(_FORMS_OF, key=lambda k: sum(filled[s] for s in _fitting(filled, k)))
    fitting = _fitting(filled, kind)
    if stated == "number":
        fitting.add(Spelling(Form.BOOLEAN))
    if odd := filled.keys() - fitting:
        first = next(cell for each in column for s, cell in each.firsts.items() if s in odd)
        _report(first, sum(filled[s] for s in odd), filled.total(), kind, column[0], notes)
        return "text"
    if units := {spelling.unit for spelling in filled} - {""}:
        first = next(cell for each in column for s, cell in each.firsts.items() if s.unit)
        notes.append(f"{first} and the like are read without the unit {units.pop()!r}.")
    if stated:
        return stated
    forms, is_complete = {spelling.form for spelling in filled}, filled.total() == counts.total()
    if forms and forms <= INTEGERS:
        loses_digits = Form.LONG in forms and not is_complete
        if Form.PADDED in forms or loses_digits or any(each.overflows for each in column):
            return "text"
        return "integer" if is_complete else "number"
    return "number" if kind == "boolean" and not is_complete else kind


def _fitting(counts: Counter[Spelling], kind: str) -> set[Spelling]:
    """The spellings of this kind. Numbers have one unit, and only a currency may be left off."""
    spellings = [spelling for spelling in counts if spelling.form in _FORMS_OF[kind]]
    units: Counter[str] = Counter()
    for spelling in spellings:
        units[spelling.unit] += counts[spelling]
    ranked = [unit for unit, _ in units.most_common(2)]
    allowed = ranked if "" in ranked and "".join(ranked) in CURRENCIES else ranked[:1]
    return {spelling for spelling in spellings if spelling.unit in allowed}


def _report(
    first: Cell, odd: int, total: int, kind: str, column: Evidence, notes: list[str]
) -> None:
    """Refuse a slip, and tell of a column that is text although most of it is not."""
    hint, noun = column.options.hint, _NOUNS[kind]
    if spelling_of(first.text).form in _FORMS_OF[kind]:
        noun = "in the same unit as the others"
    as_missing = hint("missing", [shorten(first.text, 60)])
    as_text = hint("types", {shorten(column.name): "text"})
    fixes = f"Correct it, leave the line out with {hint('skip_lines', [first.line])}, "
    if column.stated:
        raise ValueError(f"{first} is not {noun}. {fixes}or give {as_missing} if it has no value.")
    if 2 * odd >= total:
        return
    if odd <= max(_SLIPS, _SHARE_OF_SLIPS * total):
        raise ValueError(
            f"{first} is not {noun}, unlike {total - odd} of the column's {total} values. {fixes}"
            f"give {as_missing} if it has no value, or {as_text}."
        )
    notes.append(
        f"{first} is not {noun}, and nor are {odd - 1} more of {total} values, so the column is "
        f"read as text. If it stands for no value, give {as_missing}."
    )


def settle_readings(
    columns: Sequence[Evidence], kinds: Sequence[str], options: Options
) -> list[Reading]:
    """How to read each column of one file. One that leaves its notation open follows the rest."""
    pairs = list(zip(columns, kinds, strict=True))
    marks = _Marks([column for column, kind in pairs if kind == "number"], options)
    orders = {order for column, kind in pairs if kind == "date" for order in column.orders}
    return [
        Reading(
            kind,
            decimal := marks.of(column) if kind == "number" else ".",
            _date_order(column, orders - {"either"}, options) if kind == "date" else "dmy",
            options.missing,
            column.gaps(decimal),
        )
        for column, kind in pairs
    ]


class _Marks:
    """What one file's columns of numbers show of its decimal mark."""

    def __init__(self, columns: Sequence[Evidence], options: Options) -> None:
        self.options = options
        self.point = _first(columns, {Form.POINT})
        self.comma = _first(columns, NEEDS_COMMA)
        self.groups_by_points = _first(columns, {Form.GROUPED_BY_POINTS}) and not self.point

    def of(self, column: Evidence) -> str:
        point, comma = column.first({Form.POINT}), column.first(NEEDS_COMMA)
        if stated := self.options.decimal:
            if wrong := (comma if stated == "." else point):
                given = self.options.hint("decimal", stated)
                raise ValueError(f"{wrong} is not a number under {given}. Correct it.")
            return stated
        if point and comma:
            raise ValueError(
                f"{comma} has a decimal comma, but {quote(point.text)} in line {point.line} has a "
                "decimal point. Use one of the two in the whole column."
            )
        if point:
            return "."
        if dotted := column.first({Form.POINT_OR_GROUP}):
            if self.comma and not self.groups_by_points:
                raise self._ambiguous(dotted, "point", f"line {self.comma.line} has decimal commas")
            if not self.comma and (unsure := column.first({Form.COMMA_OR_GROUP})):
                raise self._ambiguous(
                    unsure, "comma", f"line {dotted.line} has {quote(dotted.text)}"
                )
            return "," if self.comma else "."
        unsure = column.first({Form.COMMA_OR_GROUP})
        if unsure and not comma and bool(self.point) == bool(self.comma):
            raise self._ambiguous(unsure, "comma", "the other numbers do not settle it")
        return "," if comma or (unsure and self.comma) else "."

    def _ambiguous(self, cell: Cell, mark: str, reason: str) -> ValueError:
        hint = self.options.hint
        return ValueError(
            f"{cell} may have a decimal {mark} or a thousands {mark}, and {reason}. Give the "
            f"file's decimal mark: {hint('decimal', '.')} or {hint('decimal', ',')}."
        )


def _first(columns: Iterable[Evidence], forms: Collection[Form]) -> Cell | None:
    return next(filter(None, (column.first(forms) for column in columns)), None)


def _date_order(column: Evidence, in_file: set[str], options: Options) -> str:
    if options.date_order:
        return options.date_order
    own = column.orders.keys() - {"either"}
    if len(own) == 2:
        other = column.orders["mdy"]
        raise ValueError(
            f"{column.orders['dmy']} has the day first, but {quote(other.text)} in line "
            f"{other.line} has the month first. Use one order in the whole column."
        )
    if len(known := own or in_file) == 1 or not column.orders:
        return min(known, default="dmy")
    raise ValueError(
        f"{column.orders['either']} may have the day or the month first, and the other dates do "
        f"not settle it. Give {options.hint('date_order', 'dmy')} or "
        f"{options.hint('date_order', 'mdy')}."
    )
