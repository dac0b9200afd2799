"""Settles how each column is read from all of its cells, before any is converted."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ortdata._excerpts import quote, shorten
from ortdata.data._tables import spelling
from ortdata.data._tables.evidence import MAX_PLACEHOLDERS, TEXT, Evidence, TableCell
from ortdata.data._tables.options import TableOptions
from ortdata.data._tables.reading import BadCell, Reading, convert, without_missing
from ortdata.data._tables.spelling import (
    CURRENCIES,
    INTEGERS,
    MAY_SHOW,
    MISSING,
    OTHER_MARK,
    SHOWS,
    Form,
    Spelling,
    spelling_of,
)

# For each type, its cells' forms, and what a message calls one.
_KINDS: dict[str, tuple[Collection[Form], str]] = {
    "number": (spelling.NUMBERS, "a number"),
    "date": (spelling.DATES, "a date"),
    "boolean": ({Form.BOOLEAN}, "true or false"),
    "file": ({Form.FILE}, "a file"),
    "duration": ({Form.CLOCK}, "a duration"),
    "time": ({Form.CLOCK}, "a time of day"),
}
# Up to this many odd cells, or this share of a column, are slips. More make it a text column.
_SLIPS, _SHARE_OF_SLIPS = 2, 0.05
# A column of codes has no more distinct values than this.
_CODES = 20


def read_columns(
    columns: Sequence[tuple[Any, str, Reading | None]], options: TableOptions
) -> Iterator[tuple[np.ndarray, Reading]]:
    """Read texts in memory as a file's cells are read, except that text stays as it is given.

    Each column is its cells, its name and any stated reading. It gives its values and its reading.
    """
    texts = [
        pa.array(np.asarray(cells, object), pa.string()).fill_null("") for cells, *_ in columns
    ]
    evidence = [Evidence("X, row", name, stated, options) for _, name, stated in columns]
    rows = np.arange(1, len(texts[0]) + 1)
    for column, cells in zip(evidence, texts, strict=True):
        column.add(cells, rows)
    for column, cells, found in zip(evidence, texts, *settle([evidence], [","], []), strict=True):
        if found.kind in ("text", "file"):
            yield as_given(cells, found), column.stated or Reading("text")
        else:
            values = read_cells(cells, rows, found, column.source, column.name)
            yield np.require(values, requirements="W"), recorded([found])


def read_column(
    cells: Any, name: str, reading: Reading | None = None, options: TableOptions | None = None
) -> tuple[np.ndarray, Reading]:
    return next(read_columns([(cells, name, reading)], options or TableOptions()))


def as_given(cells: pa.StringArray, reading: Reading) -> np.ndarray:
    """Text that needed no parsing, so that its spaces, and words such as NA, are meant."""
    return without_missing(cells, reading.missing).to_numpy(zero_copy_only=False, writable=True)


def read_cells(
    cells: pa.Array, lines: np.ndarray, reading: Reading, source: str, name: str
) -> np.ndarray:
    """`convert`, with an error that names the cell."""
    try:
        return convert(cells, reading)
    except BadCell as error:
        row, reason = error.args
        cell = TableCell(source, int(lines[row]), name, cells[row].as_py().strip())
        order = f" in the order {reading.date_order}" * bool(reading.date_order)
        raise ValueError(f"{cell} {reason}{order}. Correct it.") from None


def recorded(readings: Iterable[Reading]) -> Reading:
    """What the readings of a vector's columns, or of one in several files, agree on."""
    kinds, *fields, _ = zip(*readings, strict=True)
    known = [set(values) - {None} for values in fields]
    kind = "number" if kinds[0] in ("integer", "boolean") else kinds[0]
    return Reading(kind, *(values.pop() if len(values) == 1 else None for values in known))


def settle(
    files: Sequence[Sequence[Evidence]], delimiters: Sequence[str], notes: list[str]
) -> list[list[Reading]]:
    """How to read each column of each file. A column has one type, and a file its own notation."""
    kinds = [_kind(c, notes)._replace(missing=c[0].missing) for c in zip(*files, strict=True)]
    readings = []
    for columns, delimiter in zip(files, delimiters, strict=True):
        pairs = list(zip(columns, kinds, strict=True))
        marks = _Marks([column for column, (kind, *_) in pairs if kind == "number"], delimiter)
        orders = _Orders([column for column, (kind, *_) in pairs if kind == "date"])
        notations = {"number": marks.settle, "integer": marks.settle, "date": orders.settle}
        readings.append(
            [notations[r.kind](column, r) if r.kind in notations else r for column, r in pairs]
        )
    return readings


def _kind(column: Sequence[Evidence], notes: list[str]) -> Reading:
    """The one type and unit of a column, given its evidence from each file."""
    stated, options = column[0].stated, column[0].options
    if any(each.is_text for each in column):
        return Reading(stated.kind if stated else "text")
    counts = sum((each.counts for each in column), Counter())
    filled = Counter({s: n for s, n in counts.items() if s.form not in MISSING})
    has_durations = options.infer_durations and any(each.passes_a_day for each in column)
    choices = ["number", "date", "boolean", "file", *["duration"] * has_durations]
    forms = {found.form for found in filled}
    choices = [kind for kind in choices if not forms.isdisjoint(_KINDS[kind][0])] or choices
    if choices[1:]:
        choices.sort(key=lambda kind: -_fitting(filled, kind).total())
    kind = stated.kind if stated else choices[0]
    fitting = _fitting(filled, kind, stated)
    if odd := filled - fitting:
        _report(column, odd, filled.total(), kind, notes)
        return Reading("text")
    unit = max((found.unit for found in filled), default="") or (stated and stated.unit) or ""
    if unit and not (stated and stated.unit):
        first = next(cell for each in column for s, cell in each.firsts.items() if s.unit)
        notes.append(f"{first} and the like are read without the unit {unit!r}.")
    is_complete = filled.total() == counts.total()
    if stated:
        return Reading(kind, unit=unit if kind == "number" else None)
    if not forms:
        # In a CSV file, NA is missing among texts too.
        words = {Form.PLACEHOLDER, *[Form.NA] * column[0].keeps_text}
        kind = "text" if any(found.form in words for found in counts) else kind
    elif forms <= INTEGERS:
        loses_digits = Form.LONG in forms and not is_complete
        is_code = Form.PADDED in forms or loses_digits or any(each.overflows for each in column)
        kind = "text" if is_code else "integer" if is_complete else "number"
    elif kind == "number" and any(each.rounds for each in column):
        kind = "text"
    elif kind == "boolean" and not is_complete:
        kind = "number"
    return Reading(kind, unit=unit if kind in ("number", "integer", "boolean") else None)


def _fitting(
    counts: Counter[Spelling], kind: str, stated: Reading | None = None
) -> Counter[Spelling]:
    """The spellings of this kind. Numbers have one unit, and only a currency may be left off."""
    forms = {*_KINDS[kind][0], *[Form.BOOLEAN] * (stated is not None and kind == "number")}
    units: Counter[str] = Counter()
    for found, count in counts.items():
        units[found.unit] += count * (found.form in forms)
    ranked = [unit for unit, count in units.most_common(2) if count]
    allowed = ranked if "" in ranked and "".join(ranked) in CURRENCIES else ranked[:1]
    if stated and stated.unit is not None:
        currency = next((unit for unit in ranked if unit and unit in CURRENCIES), "")
        allowed = ["", stated.unit or currency]
    return Counter({s: n for s, n in counts.items() if s.form in forms and s.unit in allowed})


def _report(
    column: Sequence[Evidence], odd: Counter[Spelling], total: int, kind: str, notes: list[str]
) -> None:
    """Refuse a slip, and tell of a column that is text although most of it is not."""
    first = next(cell for each in column for found, cell in each.firsts.items() if found in odd)
    stated, hint, (forms, noun) = column[0].stated, column[0].options.hint, _KINDS[kind]
    if spelling_of(first.text).form in forms:
        noun = "in the same unit as the others"
        if stated and stated.unit is not None:
            noun = f"in {stated.unit!r}" if stated.unit else "a number with no unit"
            noun += ", as in training"
    as_missing, count = hint("missing", [shorten(first.text, 60)]), odd.total()
    fixes = f"Correct it, leave the line out with {hint('skip_lines', [first.line])}, "
    fixes = fixes if first.source.endswith("line") else "Correct it, "
    if stated:
        raise ValueError(f"{first} is not {noun}. {fixes}or give {as_missing} if it has no value.")
    is_slip = 2 * count < total and count <= max(_SLIPS, _SHARE_OF_SLIPS * total)
    if is_slip or (count < total and odd.keys() == {TEXT} and _has_placeholders(column)):
        raise ValueError(
            f"{first} is not {noun}, unlike {total - count} of the column's {total} values. {fixes}"
            f"give {as_missing} if it has no value, or "
            f"{hint('types', {shorten(first.column): 'text'})}."
        )
    if 2 * count < total:
        notes.append(
            f"{first} is not {noun}, and nor are {count - 1} more of {total} values, so the column "
            f"is read as text. If it stands for no value, give {as_missing}."
        )


def _has_placeholders(column: Sequence[Evidence]) -> bool:
    """Whether its only texts are a word or two, such as unknown or <0.5, among many values."""
    words = {word for each in column for word in each.words}
    return (
        len(words) <= MAX_PLACEHOLDERS
        and all(re.fullmatch(r"[<>].*|\D*", word) for word in words)
        and any(each.head is not None and len(each.head.unique()) > _CODES for each in column)
    )


class _Marks:
    """What one file's columns of numbers show of its decimal mark."""

    def __init__(self, columns: Sequence[Evidence], delimiter: str) -> None:
        self.delimiter = delimiter
        self.shown = {m: cell for m in SHOWS for c in columns if (cell := c.first(SHOWS[m]))}
        self.groups_by_points = any(column.first({Form.GROUPED_BY_POINTS}) for column in columns)
        self.is_as_recorded = self.shown.keys() <= {c.stated.decimal for c in columns if c.stated}

    def settle(self, column: Evidence, reading: Reading) -> Reading:
        decimal = self._decimal(column)
        if decimal is None:
            return reading
        other = OTHER_MARK[decimal]
        grouped = {MAY_SHOW[other], Form.GROUPED_BY_COMMAS, Form.GROUPED_BY_POINTS}
        is_known = column.options.decimal or column.first(grouped)
        return reading._replace(decimal=decimal, thousands=other if is_known else None)

    def _decimal(self, column: Evidence) -> str | None:
        hint, stated = column.options.hint, column.options.decimal
        own = {mark: cell for mark in SHOWS if (cell := column.first(SHOWS[mark]))}
        if stated:
            if wrong := own.get(OTHER_MARK[stated]):
                given = hint("decimal", stated)
                raise ValueError(f"{wrong} is not a number under {given}. Correct it.")
            return stated
        if len(own) == 2:
            raise ValueError(
                f"{own[',']} has a decimal comma, but {quote(own['.'].text)} in line "
                f"{own['.'].line} has a decimal point. Use one of the two in the whole column."
            )
        unsure = {mark: cell for mark in SHOWS if (cell := column.first({MAY_SHOW[mark]}))}
        shown = own or self.shown
        only = next(iter(shown)) if len(shown) == 1 else None
        known = column.stated if self.is_as_recorded else None
        if not unsure or "." in own:
            return only
        marks = {known.decimal, known.thousands} if known else set()
        if known and only in (None, known.decimal) and unsure.keys() <= marks:
            return known.decimal
        # A file may have decimal commas in some columns, and points in the others.
        if only and (only == "." or "." not in unsure or self.groups_by_points):
            return only
        is_recorded_comma = known and known.decimal == ","
        if unsure.keys() == {"."} and not (shown or is_recorded_comma or self._may_group(column)):
            return "."
        mark = "," if "," in unsure and only != "," else "."
        name = "point" if mark == "." else "comma"
        raise ValueError(
            f"{unsure[mark]} may have a decimal {name} or a thousands {name}, and the other "
            f"numbers do not settle it. Give the file's decimal mark: {hint('decimal', '.')} or "
            f"{hint('decimal', ',')}."
        )

    def _may_group(self, column: Evidence) -> bool:
        """Whether 1.234 is in doubt: between semicolons, or beside 987 and 12.500."""
        has_whole = column.first({Form.WHOLE, Form.PLAIN}) is not None
        is_odd = self.delimiter != "," or column.has_zero_after_point
        return self.delimiter == ";" or (has_whole and is_odd)


class _Orders:
    """What one file's columns of dates show of the order of day, month and year."""

    def __init__(self, columns: Sequence[Evidence]) -> None:
        self.shown = {o for c in columns if len(c.orders.possible) == 1 for o in c.orders.possible}
        self.likely = {o for c in columns if len(c.orders.likely) == 1 for o in c.orders.likely}
        self.is_as_recorded = self.shown <= {c.stated.date_order for c in columns if c.stated}

    def settle(self, column: Evidence, reading: Reading) -> Reading:
        first, hint = column.first({Form.NUMERIC_DATE}), column.options.hint
        if column.options.date_order or not first:
            return reading._replace(date_order=column.options.date_order)
        orders = column.orders.possible
        if not orders:
            day, month = column.orders.impossible["mdy"], column.orders.impossible["dmy"]
            if day == month or int(re.findall(r"\d+", month.text)[1]) <= 12:
                raise ValueError(f"{month} is not a date. Correct it.")
            raise ValueError(
                f"{day} has the day first, but {quote(month.text)} in line {month.line} has the "
                "month first. Use one order in the whole column."
            )
        known = column.stated.date_order if column.stated and self.is_as_recorded else None
        for preferred in ({known}, self.shown, column.orders.likely, self.likely):
            orders = orders & preferred or orders
        if orders == {"dmy", "mdy"} and column.orders.day_is_month:
            return reading
        if len(orders) > 1:
            choices = " or ".join(hint("date_order", order) for order in sorted(orders))
            raise ValueError(
                f"{first} may have its day, month and year in more than one order, and the other "
                f"dates do not settle it. Give {choices}."
            )
        return reading._replace(date_order=orders.pop())
