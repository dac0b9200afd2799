"""Finds where each row of delimited text starts, and has pyarrow parse the rows."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ortdata.data._tables.dialect import DELIMITERS, Dialect
from ortdata.data._tables.options import TableOptions
from ortdata.data._tables.spelling import BARE_MISSING, BOOLEANS, EXACT_DIGITS, Form, is_value
from ortdata.data._tables.text import MAX_LINE, Piece, arrow_reader

# What pyarrow parses a column into, if its cells are bare and of one of these forms.
_TYPES: dict[int, pa.DataType] = {
    Form.WHOLE: pa.int64(),
    Form.POINT: pa.float64(),
    Form.COMMA: pa.float64(),
    Form.BOOLEAN: pa.bool_(),
    Form.DATE: pa.timestamp("us"),
    Form.TEXT: pa.string(),
}
_SCAN_BYTES = 2**17
_QUOTE, _QUOTED = ord('"'), '"(?:[^"]++|"")*+"'


class RowTexts(NamedTuple):
    """Each row's text with its line ending, its first line, and its offset in the file."""

    texts: pa.LargeBinaryArray
    lines: np.ndarray
    offsets: np.ndarray

    def take(self, rows: np.ndarray) -> "RowTexts":
        return RowTexts(self.texts.take(rows), self.lines[rows], self.offsets[rows])


class Records(NamedTuple):
    """Parsed rows, by a column's position. A column with no form is text."""

    columns: dict[int, pa.Array]
    forms: Mapping[int, int]
    lines: np.ndarray


class RecordParser:
    """Gives rows of the header's width. Blank rows, and lines that are skipped, are left out."""

    def __init__(self, path: Path, dialect: Dialect, options: TableOptions) -> None:
        self._path, self._names, self._options = path, dialect.names, options
        self._delimiter = given = dialect.delimiter
        # pyarrow's delimiter is one byte, and it does not take several spaces for one.
        self._mark = given if given.isascii() and given != " " else "\x1f"
        self._is_edge = np.isin(np.arange(256), list(f'{self._mark}"\r\n'.encode()))
        mark, padding = re.escape(given), "" if given == " " else " *+"
        cell = f' *+(?:{_QUOTED}{padding}|[^"{mark}\r\n][^{mark}\r\n]*+)?+'
        self._row = re.compile(f"{cell}(?:{mark}{cell})*+(?:\r\n?|\n)")
        self._cell = re.compile(f"(^|{mark}) *+({_QUOTED}|[^{mark}]*+)")
        mark, blank = f"\\x{ord(self._mark):02x}", r'[\s\xa0\xc2]|"\s*"'
        self._opening_quote = f'(^|[{mark}\r\n]) *"'
        self._blank = f"^(?:{mark}|{blank})*$"
        if options.keep_empty_rows:
            self._blank = f"^(?:[^{mark}\\S]|[\r\n])*$" if self._names[1:] else "^$"

    def split(self, pieces: Iterable[Piece], skipped: list[int]) -> Iterator[RowTexts]:
        """The rows of consecutive pieces, any of which may end inside a quoted cell."""
        held = None
        for piece in pieces:
            if held:
                piece = Piece.of(held.data + piece.data, held.offset, held.lines[0])
            texts, firsts = self._plain_rows(piece) or self._any_rows(piece)
            held = piece.tail(firsts[-1]) if firsts[-1] < len(piece.lines) else None
            rows = RowTexts(
                texts, piece.lines[firsts[:-1]], piece.offset + piece.bounds[firsts[:-1]]
            )
            if len((rows := self._wanted(rows, skipped)).lines):
                yield rows
            if held and len(held.data) > MAX_LINE:
                break
        if held:
            raise ValueError(
                f"{self._path}, line {held.lines[0]}: a quote is not closed at the end of its "
                'cell. Write a quote inside a quoted cell as "".'
            )

    def parse(self, rows: RowTexts, positions: Iterable[int], forms: Mapping[int, int]) -> Records:
        """The columns at these positions. One is left as text unless all its cells fit its form."""
        positions, data = list(positions), _joined(rows.texts)
        if any(map(is_value, self._options.missing or ())) and (data == ord(" ")).any():
            # pyarrow would take " -999" for a number.
            forms = {}
        if Form.WHOLE in forms.values() and self._has_leading_zero(data):
            forms = {n: form for n, form in forms.items() if form != Form.WHOLE}
        try:
            columns = self._columns(data, positions, forms)
        except pa.ArrowInvalid:
            fitted = self._fitted(rows)
            if fitted is rows and not forms:
                raise
            return self.parse(fitted, positions, {} if fitted is rows else forms)
        if inexact := [n for n in forms if not _is_exact(columns[n])]:
            columns |= self._columns(data, inexact, {})
        return Records(columns, {n: forms[n] for n in forms.keys() - inexact}, rows.lines)

    def _plain_rows(self, piece: Piece) -> tuple[pa.LargeBinaryArray, np.ndarray] | None:
        """If every quote is at a cell's edge, or none opens a cell, it is plain where rows end.

        It gives the rows' texts, the index of each one's first line, and then that of the rest.
        """
        if self._mark != self._delimiter:
            return None
        firsts = np.arange(len(piece.bounds))
        if b'"' in piece.data:
            codes = np.frombuffer(piece.data, np.uint8)
            quotes = np.flatnonzero(codes == _QUOTE)
            outside = codes[np.append(quotes[::2] - 1, quotes[1::2] + 1)]
            if self._is_edge[outside].all():
                firsts = np.flatnonzero(quotes.searchsorted(piece.bounds) % 2 == 0)
            elif pc.match_substring_regex(pa.scalar(piece.data), self._opening_quote).as_py():
                return None
        buffers = [None, pa.py_buffer(piece.bounds[firsts]), pa.py_buffer(piece.data)]
        return pa.Array.from_buffers(pa.large_binary(), len(firsts) - 1, buffers), firsts

    def _any_rows(self, piece: Piece) -> tuple[pa.LargeBinaryArray, np.ndarray]:
        """The same a row at a time, for spaces before a quote, or quotes of both kinds."""
        text, texts, ends, place = piece.data.decode(), [], [0], 0
        while match := self._row.match(text, place):
            row, place = match[0], match.end()
            ends.append(ends[-1] + len(row.encode()))
            if ' "' in row or self._mark != self._delimiter:
                row = self._cell.sub(lambda cell: self._mark * len(cell[1]) + cell[2], row)
            texts.append(row)
        return pa.array(texts, pa.large_binary()), piece.bounds.searchsorted(ends)

    def _wanted(self, rows: RowTexts, skipped: list[int]) -> RowTexts:
        is_unwanted = np.isin(rows.lines, skipped)
        starts = np.frombuffer(rows.texts.buffers()[1], np.int64, len(rows.lines))
        leads = _joined(rows.texts)[starts]
        unsure = np.flatnonzero(self._is_edge[leads] | (leads <= ord(" ")) | (leads == 0xC2))
        if len(unsure):
            is_blank = pc.match_substring_regex(rows.texts.take(unsure), self._blank)
            is_unwanted[unsure] |= np.asarray(is_blank)
        return rows.take(np.flatnonzero(~is_unwanted)) if is_unwanted.any() else rows

    def _has_leading_zero(self, data: np.ndarray) -> bool:
        """Whether a cell may start as 007 or 0x7 does, which pyarrow would take for 7."""
        mark = ord(self._mark)
        # A part at a time, so that the masks stay in the processor's cache.
        for start in range(0, len(data), _SCAN_BYTES):
            part = data[start : start + _SCAN_BYTES + 2]
            is_inside = (part > _QUOTE) & (part != mark)
            goes_on = is_inside[2:] & (part[2:] >= ord("0"))
            if ((goes_on & (part[1:-1] == ord("0"))) > is_inside[:-2]).any():
                return True
        return bool(re.match(rb"0\w", data[:2].tobytes()))

    def _columns(
        self,
        data: np.ndarray,
        positions: list[int],
        forms: Mapping[int, int],
        handler: Callable[[csv.InvalidRow], str] | None = None,
    ) -> dict[int, pa.Array]:
        missing, names = self._options.missing, list(map(str, range(len(self._names))))
        has_quotes = bool((data == _QUOTE).any())
        table = csv.read_csv(
            arrow_reader(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            csv.ParseOptions(
                delimiter=self._mark,
                quote_char=has_quotes and '"',
                newlines_in_values=has_quotes,
                ignore_empty_lines=False,
                invalid_row_handler=handler,
            ),
            csv.ConvertOptions(
                check_utf8=False,
                include_columns=[names[n] for n in positions],
                column_types={names[n]: _TYPES[forms.get(n, Form.TEXT)] for n in positions},
                null_values=list(BARE_MISSING) if missing is None else ["", *missing],
                true_values=[word for word, value in BOOLEANS.items() if value],
                false_values=[word for word, value in BOOLEANS.items() if not value],
                decimal_point="," if Form.COMMA in forms.values() else ".",
            ),
        )
        arrays = (c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns)
        return dict(zip(positions, arrays, strict=True))

    def _fitted(self, rows: RowTexts) -> RowTexts:
        """A delimiter at the end of a line, or of the header alone, makes no column."""
        ragged: list[csv.InvalidRow] = []

        def set_aside(row: csv.InvalidRow) -> str:
            ragged.append(row)
            return "skip"

        self._columns(_joined(rows.texts), [0], {}, set_aside)
        texts, named = rows.texts.to_pylist(), len(self._names)
        while named and not self._names[named - 1].strip():
            named -= 1
        for expected, width, number, text in ragged:
            body = text.rstrip(f" \t{self._mark}")
            while body.endswith(f'{self._mark}""'):
                body = body[:-2].rstrip(f" \t{self._mark}")
            filled = width - text.count(self._mark, len(body)) if body else 0
            if filled > expected or (filled and width < named):
                raise self._misfit(rows.lines[number - 1], width, text)
            texts[number - 1] = f"{body}{self._mark * (expected - max(filled, 1))}\n"
        return rows._replace(texts=pa.array(texts, pa.large_binary())) if ragged else rows

    def _misfit(self, line: int, width: int, text: str) -> ValueError:
        hint, start = self._options.hint, text[:200].split(self._mark)[0].strip(' "')
        is_long = width > len(self._names)
        fix = f"Quote each cell that holds {self._delimiter!r}" if is_long else "Complete it"
        others = (mark for mark in DELIMITERS if mark != self._delimiter and mark in start)
        other = next(others, "") if width == 1 else ""
        advice = f" If {other!r} divides the cells, give {hint('delimiter', other)}."
        return ValueError(
            f"{self._path}, line {line} has {width} cell{'s' * (width > 1)}, starting "
            f"{start[:40]!r}, but the header has {len(self._names)}. {fix}, or leave the line out "
            f"with {hint('skip_lines', [int(line)])}.{advice if other else ''}"
        )


def _joined(texts: pa.LargeBinaryArray) -> np.ndarray:
    _, offsets, data = texts.buffers()
    return np.frombuffer(data or b"", np.uint8)[: np.frombuffer(offsets, np.int64)[len(texts)]]


def _is_exact(column: pa.Array) -> bool:
    """Whether no number may have lost digits, and none was a word such as NAN."""
    if column.type not in (pa.int64(), pa.float64()):
        return True
    # Under each null, pyarrow's parser leaves a zero.
    values = np.frombuffer(column.buffers()[1], column.type.to_pandas_dtype(), len(column))
    return bool(values.min() > -(10**EXACT_DIGITS) and values.max() < 10**EXACT_DIGITS)
