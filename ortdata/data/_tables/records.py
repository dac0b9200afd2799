"""Has pyarrow cut delimited text into cells, and adds what it does not give: each row's line."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ortdata.data._prefetch.ahead import map_ahead
from ortdata.data._tables.cells import are_blank, raw_bytes
from ortdata.data._tables.header import MAX_COLUMNS
from ortdata.data._tables.layout import DELIMITERS, Layout, first_cell, is_blank
from ortdata.data._tables.options import Options
from ortdata.data._tables.text import MAX_LINE, Piece, arrow_reader, line_bounds

T = TypeVar("T")

# pyarrow's delimiter is one byte. This one, padded with spaces, stands in for a longer one.
_UNIT_SEPARATOR = b"\x1f"


class Records(NamedTuple):
    """Rows as text: an array for each column, and each row's first line and its offset."""

    columns: list[pa.StringArray]
    lines: np.ndarray
    offsets: np.ndarray

    def take(self, rows: np.ndarray) -> "Records":
        indices = pa.array(rows)
        columns = [column.take(indices) for column in self.columns]
        return Records(columns, self.lines[rows], self.offsets[rows])


class RecordParser:
    """Gives rows of the header's width. Blank rows, and lines that are skipped, are left out."""

    def __init__(self, path: Path, layout: Layout, options: Options) -> None:
        self._path, self._names, self._options = path, layout.names, options
        self._delimiter = layout.delimiter
        self.skipped = list(options.skip_lines or ())
        given = layout.delimiter.encode()
        self._stand_in = given if len(given) == 1 else _UNIT_SEPARATOR.ljust(len(given))
        mark = f"\\x{self._stand_in[0]:02x}"
        cell = f' *(?:"(?:[^"]|"")*" *|[^ "{mark}][^{mark}]*)?'
        self._well_quoted = f"^{cell}(?:{mark}{cell})*[\r\n]*$"
        bare = f'(?:"(?:[^"]|"")*"|[^"{mark}\r\n]*)'
        self._plainly_quoted = f"^(?:{bare}[{mark}\r\n])*$"
        self._cell_start = f'(^|[{mark}\r\n]) *+(?!\n)("[^"]*+(?:""[^"]*+)*+"?)?'.encode()

    def stream(self, pieces: Iterable[Piece], work: Callable[[Records], T]) -> Iterator[T]:
        """What `work` makes of the rows of each of consecutive pieces, on several threads.

        A piece is taken to start with a row. It is parsed again if the one before it turns out to
        end inside a quoted cell.
        """

        def attempt(piece: Piece) -> tuple[Piece, tuple[list[T], Piece | None] | ValueError]:
            try:
                records, rest = self._parse([piece], may_go_on=True)
                return piece, ([work(records)] if len(records.lines) else [], rest)
            except ValueError as error:
                return piece, error

        held: Piece | None = None
        for piece, outcome in map_ahead(attempt, pieces):
            if held:
                if len(held.data) > MAX_LINE:
                    raise self._unclosed(held.line)
                _, outcome = attempt(held._replace(data=held.data + piece.data))
            if isinstance(outcome, ValueError):
                raise outcome
            results, held = outcome
            yield from results
        if held:
            raise self._unclosed(held.line)

    def parse(self, pieces: list[Piece]) -> Records:
        """The rows of pieces that hold whole rows."""
        return self._parse(pieces, may_go_on=False)[0]

    def _parse(self, pieces: list[Piece], may_go_on: bool) -> tuple[Records, Piece | None]:
        """Also gives back the last row's text, if the next piece may complete it."""
        given = b"".join(piece.data for piece in pieces)
        data = given if given.endswith((b"\n", b"\r")) else given + b"\n"
        if not self._delimiter.isascii():
            data = data.replace(self._delimiter.encode(), self._stand_in)
        is_plain = b'"' not in data or _matches(data, np.array([0]), self._plainly_quoted)[0]
        # Spaces before a cell would hide its quote, or count as delimiters.
        is_padded = self._delimiter == " " or (not is_plain and b' "' in data)
        unpadded = re.sub(self._cell_start, rb"\1\2", data) if is_padded else data
        columns, ragged = self._split(unpadded, len(self._names))
        is_regular = np.ones(len(columns[0]) + len(ragged), bool)
        is_regular[list(ragged)] = False
        line_starts = line_bounds(data)
        firsts = _first_lines(columns, ragged, is_regular, len(line_starts) - 1)
        lines, offsets = _places(pieces, line_starts, firsts)
        count, held = len(firsts), None
        if not is_plain and (bad := self._first_misquoted(data, line_starts[firsts])) is not None:
            if not (may_go_on and bad == count - 1):
                raise self._unclosed(lines[bad])
            count, held = bad, Piece(given[line_starts[firsts[bad]] :], offsets[bad], lines[bad])
        is_wanted = (np.arange(len(lines)) < count) & ~np.isin(lines, self.skipped)
        rows = np.flatnonzero(is_regular)
        if ragged := {row: found for row, found in ragged.items() if is_wanted[row]}:
            columns, rows = self._with_ragged(columns, rows, ragged, lines)
        records = Records(self._restored(columns), lines[rows], offsets[rows])
        is_kept = is_wanted[rows] & ~_blank_rows(records.columns)
        if ragged or not is_kept.all():
            records = records.take(np.flatnonzero(is_kept)[np.argsort(rows[is_kept])])
        return records, held

    def _split(self, data: bytes, width: int) -> tuple[list[pa.StringArray], "_Ragged"]:
        ragged: _Ragged = {}

        def set_aside(row: csv.InvalidRow) -> str:
            ragged[row.number - 1] = row
            return "skip"

        names, has_quotes = list(map(str, range(width))), b'"' in data
        table = csv.read_csv(
            arrow_reader(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            csv.ParseOptions(
                delimiter=chr(self._stand_in[0]),
                quote_char=has_quotes and '"',
                newlines_in_values=has_quotes,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )
        return [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table], ragged

    def _restored(self, columns: list[pa.StringArray]) -> list[pa.StringArray]:
        if self._delimiter.isascii():
            return columns
        return [pc.replace_substring(c, self._stand_in, self._delimiter) for c in columns]

    def _first_misquoted(self, data: bytes, starts: np.ndarray) -> int | None:
        """pyarrow lets a quote that is not closed swallow the rows after it."""
        return next(map(int, np.flatnonzero(~_matches(data, starts, self._well_quoted))), None)

    def _with_ragged(
        self, columns: list[pa.StringArray], rows: np.ndarray, ragged: "_Ragged", lines: np.ndarray
    ) -> tuple[list[pa.StringArray], np.ndarray]:
        """The columns and their rows' numbers, with the rows of other widths after them."""
        by_width = defaultdict(list)
        for row, found in ragged.items():
            by_width[found.actual_columns].append(row)
        groups = [columns]
        for width, members in by_width.items():
            texts = [ragged[row].text for row in members]

            def refusal(member: int) -> ValueError:
                return self._misfit(lines[members[member]], width, texts[member])  # noqa: B023

            if width > 2 * MAX_COLUMNS:
                raise refusal(0)
            groups.append(self._fitted(self._split("\n".join(texts).encode(), width)[0], refusal))
        columns = [pa.concat_arrays(parts) for parts in zip(*groups, strict=True)]
        return columns, np.concatenate([rows, *by_width.values()])

    def _fitted(
        self, columns: list[pa.StringArray], refusal: Callable[[int], ValueError]
    ) -> list[pa.StringArray]:
        """A delimiter at the end of a line, or of the header alone, makes no column."""
        lacking = self._names[len(columns) :]
        must_be_blank = columns[len(self._names) :] if is_blank(lacking) else columns
        if must_be_blank and not (fits := _blank_rows(must_be_blank)).all():
            raise refusal(int(fits.argmin()))
        return columns[: len(self._names)] + [pa.repeat("", len(columns[0]))] * len(lacking)

    def _misfit(self, line: int, width: int, text: str) -> ValueError:
        hint, start = self._options.hint, first_cell(text[:200], chr(self._stand_in[0]))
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

    def _unclosed(self, line: int) -> ValueError:
        return ValueError(
            f"{self._path}, line {line}: a quote is not closed at the end of its cell. Write a "
            'quote inside a quoted cell as "".'
        )


# The rows that do not have the width asked for, by their number among all rows.
_Ragged = dict[int, csv.InvalidRow]


def _matches(data: bytes, starts: np.ndarray, pattern: str) -> np.ndarray:
    """For the stretch from each start to the next, whether it holds the pattern."""
    buffers = [None, pa.py_buffer(np.append(starts, len(data))), pa.py_buffer(data)]
    stretches = pa.Array.from_buffers(pa.large_binary(), len(starts), buffers)
    return pc.match_substring_regex(stretches, pattern).to_numpy(zero_copy_only=False)


def _first_lines(
    columns: list[pa.StringArray], ragged: _Ragged, is_regular: np.ndarray, n_lines: int
) -> np.ndarray:
    """Each row's first line, from 0. A row has one line more than its cells have line breaks."""
    heights = np.ones(len(is_regular), np.int64)
    if len(heights) < n_lines:
        heights[is_regular] += sum(map(_line_breaks, columns))
        heights[~is_regular] += _line_breaks(pa.array([r.text for r in ragged.values()], "string"))
    return np.cumsum(heights) - heights


def _line_breaks(cells: pa.StringArray) -> np.ndarray | int:
    if not (raw_bytes(cells)[0] <= ord("\r")).any():
        return 0
    lf, cr, both = (pc.count_substring(cells, end).to_numpy() for end in ("\n", "\r", "\r\n"))
    return lf + cr - both


def _places(
    pieces: list[Piece], line_starts: np.ndarray, firsts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The number and the offset in the file of some lines of the pieces, laid end to end."""
    sizes, offsets, lines = np.array([(len(p.data), p.offset, p.line) for p in pieces]).T
    starts = np.cumsum(sizes) - sizes
    homes = np.searchsorted(starts, line_starts[firsts], side="right") - 1
    line_shifts = lines - np.searchsorted(line_starts, starts)
    return firsts + line_shifts[homes], line_starts[firsts] + (offsets - starts)[homes]


def _blank_rows(columns: list[pa.StringArray]) -> np.ndarray:
    blank = are_blank(columns[0])
    for column in columns[1:]:
        if not blank.any():
            break
        blank &= are_blank(column)
    return blank
