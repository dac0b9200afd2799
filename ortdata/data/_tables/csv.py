"""A delimited text file: surveyed once, then read in chunks or at any row."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ortdata.data._tables.convert import BadCell, Reading
from ortdata.data._tables.header import Header
from ortdata.data._tables.layout import DELIMITERS, find_layout
from ortdata.data._tables.options import Options
from ortdata.data._tables.records import Mark, Record, Records, is_blank
from ortdata.data._tables.spelling import is_file
from ortdata.data._tables.survey import Evidence, settle_kind, settle_readings
from ortdata.data._tables.table import Chunk, TableFile

# The survey notes the place of every so many rows, so a look-up parses no more than that.
_ROWS_PER_MARK = 32
# A chunk's cells are passed over several times, which is faster while they fit the CPU's cache.
_CHUNK_ROWS, _CHUNK_CHARACTERS = 512, 2**19
_TOTAL = re.compile(r"\s*((grand |sub)?totals?|sum|summe|gesamt)\s*:?\s*", re.IGNORECASE)
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".numbers", ".zip", ".gz", ".bz2", ".xz", ".zst")


class _Group(NamedTuple):
    lines: list[int]
    # The rows end to end, so that a column is a slice.
    cells: list[str]


class CsvFile(TableFile):
    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options)
        if path.suffix.lower() in _NOT_TEXT:
            raise ValueError(f"{path} is not a text file. Unpack it, or save it as CSV.")
        self._layout = find_layout(path, options)
        self.delimiter = self._layout.delimiter
        self.header = Header(self._layout.names, path)
        self._width = len(self.header.cells)
        self._skipped = frozenset(options.skip_lines or ())
        self._marks: list[Mark] = []
        self._readings: dict[int, Reading] = {}

    @classmethod
    def survey(
        cls, files: Sequence[Any], positions: list[list[int]], stated: list[str | None]
    ) -> list[str]:
        notes: list[str] = []
        pairs = list(zip(files, positions, strict=True))
        evidence = [file._gather(own, stated, notes) for file, own in pairs]
        kinds = [settle_kind(column, notes) for column in zip(*evidence, strict=True)]
        for (file, own), columns in zip(pairs, evidence, strict=True):
            file._settle(own, columns, kinds)
        return notes

    def files_in_first_row(self) -> set[int]:
        with self._body() as records:
            first = islice(records.rows(self.delimiter, self._skipped), 1)
            return {n for row in first for n, cell in enumerate(row.cells) if is_file(cell)}

    def chunks(self, with_cells: bool = False) -> Iterator[Chunk]:
        return map(self._converted, self._groups([]))

    def take(self, rows: np.ndarray) -> Chunk:
        chosen = _Group([], [])
        with Records(self.path, self.options) as records:
            for mark, wanted in groupby(rows.tolist(), lambda row: row // _ROWS_PER_MARK):
                places = [row % _ROWS_PER_MARK for row in wanted]
                records.seek(self._marks[mark])
                near = list(islice(records.rows(self.delimiter, self._skipped), places[-1] + 1))
                self._extend(chosen, [near[place] for place in places])
        return self._converted(chosen)

    @contextmanager
    def _body(self) -> Iterator[Records]:
        with Records(self.path, self.options) as records:
            for _ in islice(records.lines(), self._layout.skipped):
                pass
            yield records

    def _groups(self, marks: list[Mark]) -> Iterator[_Group]:
        with self._body() as records:
            while (group := self._next_group(records, marks)).lines:
                yield group

    def _next_group(self, records: Records, marks: list[Mark]) -> _Group:
        group, is_plain, records.characters = _Group([], []), True, 0
        while len(group.lines) < _CHUNK_ROWS and records.characters < _CHUNK_CHARACTERS:
            marks.append(records.mark())
            size = len(group.lines)
            is_plain = is_plain and self._extend_plainly(group, records, marks[-1])
            if not is_plain:
                rows = records.rows(self.delimiter, self._skipped)
                self._extend(group, list(islice(rows, _ROWS_PER_MARK)))
            if len(group.lines) == size:
                break
        return group

    def _extend_plainly(self, group: _Group, records: Records, start: Mark) -> bool:
        """Faster than the csv module. Where it does not apply, the file is left at `start`."""
        cells = records.plain_cells(_ROWS_PER_MARK, self.delimiter, self._width)
        lines = range(start[1] + 1, records.line + 1)
        if not cells or not self._skipped.isdisjoint(lines):
            records.seek(start)
            return False
        group.lines.extend(lines)
        group.cells.extend(cells)
        return True

    def _extend(self, group: _Group, rows: list[Record]) -> None:
        for row in rows:
            group.lines.append(row.line)
            group.cells.extend(self._fitted(row))

    def _fitted(self, row: Record) -> list[str]:
        """A delimiter at the end of a line, or of the header alone, makes no column."""
        names, cells = self.header.cells, row.cells
        if len(cells) == len(names):
            return cells
        if is_blank(cells[len(names) :] + names[len(cells) :]):
            return (cells + [""] * len(names))[: len(names)]
        fix = f"Quote each cell that holds {self.delimiter!r}"
        others = (mark for mark in DELIMITERS if mark != self.delimiter and mark in cells[0])
        other = next(others, "") if len(cells) == 1 else ""
        advice = f" If {other!r} divides the cells, give {self.options.hint('delimiter', other)}."
        raise ValueError(
            f"{self.path}, line {row.line} has {len(cells)} cell{'s' * (len(cells) > 1)}, starting "
            f"{cells[0][:40]!r}, but the header has {len(names)}. "
            f"{fix if len(cells) > len(names) else 'Complete it'}, or leave the line out with "
            f"{self.options.hint('skip_lines', [row.line])}.{advice if other else ''}"
        )

    def _gather(
        self, positions: list[int], stated: list[str | None], notes: list[str]
    ) -> list[Evidence]:
        evidence = [
            Evidence(self.path, self.header.names[position], kind, self.options)
            for position, kind in zip(positions, stated, strict=True)
        ]
        self.n_rows, self._marks, last = 0, [], 0
        totals: list[int] = []
        for group in self._groups(self._marks):
            lines, cells = group
            for column, position in zip(evidence, positions, strict=True):
                column.add(cells[position :: self._width], lines)
            totals = [*totals, *self._totals(group)][-2:]
            self.n_rows, last = self.n_rows + len(lines), lines[-1]
        if totals == [last] and self.options.skip_lines is None and not self._skipped:
            notes.append(f"{self.path}, line {last} is a row of totals, and is left out.")
            self._skipped = frozenset(totals)
            return self._gather(positions, stated, notes)
        if titles := self._layout.titles:
            which = f"line {titles[0]}" + f" to line {titles[-1]}" * (len(titles) > 1)
            notes.append(f"{self.path}, {which}: what stands above the header is left out.")
        return evidence

    def _totals(self, group: _Group) -> Iterator[int]:
        for line, start in zip(group.lines, count(0, self._width)):
            first = group.cells[start] or next(
                filter(None, group.cells[start : start + self._width])
            )
            if _TOTAL.fullmatch(first):
                yield line

    def _settle(self, positions: list[int], evidence: list[Evidence], kinds: list[str]) -> None:
        readings = settle_readings(evidence, kinds, self.options)
        self._readings = dict(zip(positions, readings, strict=True))
        self.decimal = "," if any(reading.decimal == "," for reading in readings) else "."
        self.file_columns = {n for n, reading in self._readings.items() if reading.kind == "file"}
        self.empty_columns = {n for n, e in zip(positions, evidence, strict=True) if e.is_empty}

    def _converted(self, group: _Group) -> Chunk:
        (lines, cells), width, columns = group, self._width, {}
        for position, reading in self._readings.items():
            try:
                columns[position] = reading.convert(cells[position::width])
            except BadCell as error:
                name = self.header.names[position]
                raise ValueError(
                    f"{self.path}, line {lines[error.row]}, column {name!r}: {error}"
                ) from None
        return Chunk(
            columns, lines, lambda: [cells[n : n + width] for n in range(0, len(cells), width)]
        )
