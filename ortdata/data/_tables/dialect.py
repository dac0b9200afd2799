"""Finds a text file's delimiter and header from its first lines."""

import csv
import re
from collections import Counter
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

from ortdata._excerpts import quote
from ortdata.data._tables.header import check_width
from ortdata.data._tables.options import TableOptions
from ortdata.data._tables.spelling import DATES, MISSING, NA_WORDS, NUMBERS, is_value, spelling_of
from ortdata.data._tables.text import TextFile

# A tie goes to the earlier, which is the less likely to stand inside a cell.
DELIMITERS = "\t;|,"
_SAMPLE_BYTES, _SAMPLE_LINES, _SAMPLE_CHARACTERS = 2**14, 200, 2**16
_CELLS_TO_JUDGE_BY = 256
_EXCEL_HINT = re.compile(r' *"?sep=(.)"?\s*', re.IGNORECASE)


class Dialect(NamedTuple):
    """How a file of delimited text is laid out."""

    delimiter: str
    names: list[str]
    # How many lines come before the data, and which of them are titles.
    lines_above: int
    titles: list[int]
    # The first rows of data.
    sample: list[list[str]]


class Record(NamedTuple):
    line: int
    cells: list[str]


def find_dialect(text: TextFile, path: Path, options: TableOptions) -> Dialect:
    lines = _sample(text, options)
    delimiter = options.delimiter
    if hint := lines and _EXCEL_HINT.fullmatch(lines[0]):
        delimiter, lines[0] = delimiter or hint[1], "\n"
    delimiter = delimiter or _delimiter(lines)
    rows, ends = _rows(lines, delimiter)
    rows = [row for row in rows if row.line not in (options.skip_lines or ())]
    if options.header and len(lines) < options.header:
        raise ValueError(f"{path} ends before line {options.header}, which is given as its header.")
    if not rows:
        raise ValueError(f"{path} holds no table: it is empty, or its first cell has no end.")
    check_width(len(rows[0].cells), path)
    if options.header == 0:
        names = [f"column_{n + 1}" for n in range(len(rows[0].cells))]
        return Dialect(delimiter, names, int(bool(hint)), [], [row.cells for row in rows])
    header = _stated_header(rows, path, options) if options.header else _header(rows, path, options)
    titles = [row.line for row in rows if row.line < header.line and not options.header]
    sample = [row.cells for row in rows if row.line > header.line]
    return Dialect(delimiter, header.cells, ends[header.line], titles, sample)


def _sample(text: TextFile, options: TableOptions) -> list[str]:
    lines: list[str] = []
    size, above = 0, max((options.header or 1) - 1, 0)
    for piece in text.pieces(_SAMPLE_BYTES):
        for line in piece.data.splitlines(keepends=True):
            lines.append(line.decode() if len(lines) >= above else "\n")
            size += len(line)
            is_long = size > _SAMPLE_CHARACTERS and len(lines) > above + 5
            if is_long or len(lines) >= above + _SAMPLE_LINES:
                return lines
    return lines


def _rows(lines: list[str], delimiter: str) -> tuple[list[Record], dict[int, int]]:
    """The rows that are not blank, and each one's last line by its first."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, ends, line = [], {}, 1
    with suppress(csv.Error):
        for cells in reader:
            if any(map(str.strip, cells)):
                rows.append(Record(line, cells))
            ends[line], line = reader.line_num, reader.line_num + 1
    return rows, ends


def _delimiter(lines: list[str]) -> str:
    def agreement(delimiter: str) -> float:
        """The share of lines in rows of the commonest width, if it is more than one."""
        found, ends = _rows(lines, delimiter)
        widths: Counter[int] = Counter()
        for line, cells in found:
            # The sample may end inside a quoted cell.
            if line in (found[0].line, ends[line]) or ends[line] < len(lines):
                widths[len(cells)] += ends[line] + 1 - line
        rows = max((count for width, count in widths.items() if width > 1), default=0)
        return rows / widths.total() if rows and 4 * rows >= widths[1] else 0

    found = [delimiter for delimiter in DELIMITERS if any(delimiter in line for line in lines)]
    if found in ([], [","]):
        return ","
    scores = {delimiter: agreement(delimiter) for delimiter in found}
    return max(scores, key=scores.__getitem__) if any(scores.values()) else ","


def _stated_header(rows: list[Record], path: Path, options: TableOptions) -> Record:
    if rows[0].line != options.header:
        raise ValueError(f"{path}, line {options.header} is empty, so it cannot be the header.")
    return rows[0]


def _header(rows: list[Record], path: Path, options: TableOptions) -> Record:
    """The fullest row of words above the first full row of values, or else the first wide row."""
    width = sorted(map(_filled, rows))[len(rows) * 3 // 4]
    wide = [row for row in rows if 2 * _filled(row) > width]
    above = list(takewhile(lambda row: _filled(row) < width or not _has_value(row), wide))
    words = [row for row in above if not _has_value(row)] if len(above) < len(wide) else []
    words = words[:1] + [row for row in words[1:] if NA_WORDS.isdisjoint(row.cells)]
    header = max(words, key=lambda row: min(_filled(row), width), default=wide[0])
    below = next((row for row in wide if row.line > header.line), None)
    if below and _is_data(header, below):
        raise ValueError(
            f"{path}, line {header.line} holds values, such as "
            f"{quote(next(filter(is_value, header.cells)))}, where the columns' names should be. "
            f"Give {options.hint('header', 0)} if it has no names, or their line, as in "
            f"{options.hint('header', header.line)}."
        )
    rival = next((row for row in rows if row.line < header.line and _filled(row) > 1), None)
    if rival and not any(_has_value(row) for row in rows if row.line > header.line):
        raise ValueError(
            f"{path} may have its columns' names in line {rival.line} or in line {header.line}. "
            f"Give their line, as in {options.hint('header', header.line)}."
        )
    return header


def _filled(row: Record) -> int:
    """pandas and R leave the first column, of row labels, with no name."""
    count = sum(map(bool, map(str.strip, row.cells)))
    return count + (count == len(row.cells) - 1 and not row.cells[0].strip())


def _has_value(row: Record) -> bool:
    return any(map(is_value, row.cells[:_CELLS_TO_JUDGE_BY] + row.cells[-1:]))


def _is_data(row: Record, below: Record) -> bool:
    """Whether it has values just where the next row has, unless they count up as years do."""
    pairs = [(a, b) for a, b in zip(row.cells, below.cells, strict=False) if a and b]
    if not _has_value(row) or any(_sort(a) != _sort(b) for a, b in pairs if is_value(b)):
        return False
    counts = [int(cell) if cell.isdecimal() else 0 for cell in row.cells if is_value(cell)]
    return {after - before for before, after in pairwise(counts)} != {1}


def _sort(cell: str) -> tuple[bool, bool]:
    form = spelling_of(cell).form
    return form in NUMBERS or form in MISSING, form in DATES
