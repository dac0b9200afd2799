"""A delimited text file: surveyed once, then read in chunks or at any row."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ortdata._excerpts import quote
from ortdata.data._prefetch.ahead import map_ahead
from ortdata.data._tables.cells import are_blank, flags
from ortdata.data._tables.convert import Reading
from ortdata.data._tables.header import Header
from ortdata.data._tables.layout import SAMPLE_BYTES, find_layout
from ortdata.data._tables.options import Options
from ortdata.data._tables.records import RecordParser, Records
from ortdata.data._tables.spelling import BadCell, is_file
from ortdata.data._tables.survey import Evidence, Sighting, settle_kind, settle_readings
from ortdata.data._tables.table import Chunk, TableFile, cells_of
from ortdata.data._tables.text import Piece, TextFile, line_bounds

T = TypeVar("T")

# The survey notes the place of every so many rows, so a look-up parses no more than that.
_ROWS_PER_MARK = 32
# Each column of a piece costs a few calls, so a wide table is read in larger pieces, and so is
# one that is small enough to keep.
_PIECE_BYTES, _BYTES_PER_COLUMN, _MAX_PIECE_BYTES = 2**21, 2**15, 2**23
# If all the files' cells fit in this, the survey keeps them for the read that follows it.
_KEPT_BYTES = 2**27
_TOTAL = r"(?i)^\s*((grand |sub)?totals?|sum|summe|gesamt)\s*:?\s*$"


class CsvFile(TableFile):
    """The survey settles each column's reading, and marks the places of some rows for look-ups."""

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options)
        self._text = TextFile(path, options)
        self._layout = find_layout(self._text, path, options)
        self.delimiter = self._layout.delimiter
        self.header = Header(self._layout.names, path)
        self._parser = RecordParser(path, self._layout, options)
        wanted = _BYTES_PER_COLUMN * len(self.header.cells)
        least = _PIECE_BYTES * (2 if path.stat().st_size < _KEPT_BYTES else 1)
        self._piece_bytes = min(max(least, wanted), _MAX_PIECE_BYTES)
        # Each mark's offset and line, and then the offset of the text's end.
        self._marks = np.empty((0, 2), np.int64)
        self._readings: dict[int, Reading] = {}
        # Each piece's rows, and the floats that the survey has made of them, by position.
        self._kept: list[tuple[Records, dict[int, np.ndarray]]] = []

    @classmethod
    def survey(
        cls, files: Sequence[Any], positions: list[list[int]], stated: list[str | None]
    ) -> list[str]:
        notes: list[str] = []
        pairs = list(zip(files, positions, strict=True))
        room = _KEPT_BYTES // len(files)
        evidence = [file._gather(own, stated, notes, room) for file, own in pairs]
        kinds = [settle_kind(column, notes) for column in zip(*evidence, strict=True)]
        for (file, own), columns in zip(pairs, evidence, strict=True):
            file._settle(own, columns, kinds)
        return notes

    def first_rows(self, count: int) -> list[list[str]]:
        pieces = self._each(lambda records: cells_of(records.columns)(), SAMPLE_BYTES)
        return [list(row) for row in islice(chain.from_iterable(pieces), count)]

    def files_in_first_row(self) -> set[int]:
        return {n for row in self.first_rows(1) for n, cell in enumerate(row) if is_file(cell)}

    def chunks(self, with_cells: bool = False) -> Iterator[Chunk]:
        def chunk(records: Records, floats: dict[int, np.ndarray] | None = None) -> Chunk:
            cells = cells_of(records.columns if with_cells else [])
            return Chunk(self._converted(records, floats or {}), records.lines, cells)

        kept, self._kept = self._kept, []
        return map_ahead(lambda piece: chunk(*piece), kept) if kept else self._each(chunk)

    def take(self, rows: np.ndarray) -> Chunk:
        if len(rows) == self.n_rows:
            parts = list(self.chunks())
        else:
            self._kept, marks = [], rows // _ROWS_PER_MARK
            starts_span = np.diff(marks, prepend=-1) > 0
            sizes = (self._marks[marks + 1, 0] - self._marks[marks, 0]) * starts_span
            cuts = np.flatnonzero(np.diff(sizes.cumsum() // self._piece_bytes)) + 1
            parts = list(map_ahead(self._take_near, np.split(rows, cuts)))
        columns = {n: np.concatenate([part.columns[n] for part in parts]) for n in self._readings}
        return Chunk(columns, np.concatenate([part.lines for part in parts]), tuple)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": []}

    def _take_near(self, rows: np.ndarray) -> Chunk:
        """Rows whose marks' spans fit in one piece."""
        marks, ranks = np.unique(rows // _ROWS_PER_MARK, return_inverse=True)
        # Neighbouring spans are read as one.
        edges = [0, *(np.flatnonzero(np.diff(marks) > 1) + 1).tolist(), len(marks)]
        runs = [(marks[first], marks[stop - 1] + 1) for first, stop in pairwise(edges)]
        starts, stops = self._marks[np.array(runs).T].tolist()
        texts = self._text.spans((a[0], b[0]) for a, b in zip(starts, stops, strict=True))
        records = self._parser.parse([Piece(t, *at) for t, at in zip(texts, starts, strict=True)])
        records = records.take(ranks * _ROWS_PER_MARK + rows % _ROWS_PER_MARK)
        return Chunk(self._converted(records, {}), records.lines, tuple)

    def _body(self, size: int) -> Iterator[Piece]:
        first = self._layout.skipped + 1
        for data, offset, line in self._text.pieces(size):
            if line < first:
                start = int(line_bounds(data)[: first - line + 1][-1])
                data, offset, line = data[start:], offset + start, first
            if data:
                yield Piece(data, offset, line)

    def _each(self, work: Callable[[Records], T], size: int | None = None) -> Iterator[T]:
        return self._parser.stream(self._body(size or self._piece_bytes), work)

    def _gather(
        self, positions: list[int], stated: list[str | None], notes: list[str], room: int
    ) -> list[Evidence]:
        evidence = [
            Evidence(self.path, self.header.names[position], kind, self.options)
            for position, kind in zip(positions, stated, strict=True)
        ]
        pairs = list(zip(evidence, positions, strict=True))

        def look(records: Records) -> tuple[Records, list[Sighting]]:
            return records, [column.look(records.columns[position]) for column, position in pairs]

        self.n_rows, self._kept, marks, records = 0, [], [], None
        left = room if self.path.stat().st_size < room else 0
        for records, sightings in self._each(look):
            for column, sighting in zip(evidence, sightings, strict=True):
                column.add(sighting, records.lines)
            marked = slice(-self.n_rows % _ROWS_PER_MARK, None, _ROWS_PER_MARK)
            marks.append(np.column_stack([records.offsets[marked], records.lines[marked]]))
            self.n_rows += len(records.lines)
            found = zip(positions, (sighting.floats for sighting in sightings), strict=True)
            floats = {position: values for position, values in found if values is not None}
            left -= sum(column.get_total_buffer_size() for column in records.columns)
            left -= sum(values.nbytes for values in floats.values())
            self._kept = [*self._kept, (records, floats)] if left > 0 else []
        self._marks = np.concatenate([*marks, [[self._text.size, 0]]])
        if records and self._ends_in_totals(records):
            self._parser.skipped = [last := int(records.lines[-1])]
            notes.append(f"{self.path}, line {last} is a row of totals, and is left out.")
            return self._gather(positions, stated, notes, room)
        if titles := self._layout.titles:
            which = f"line {titles[0]}" + f" to line {titles[-1]}" * (len(titles) > 1)
            notes.append(f"{self.path}, {which}: what stands above the header is left out.")
        return evidence

    def _ends_in_totals(self, last: Records) -> bool:
        """Whether the last row starts with a word such as Total, and no other does."""
        return (
            self.options.skip_lines is None
            and not self._parser.skipped
            and _count_totals([column[-1:] for column in last.columns]) == 1
            and sum(self._each(lambda records: _count_totals(records.columns))) == 1
        )

    def _settle(self, positions: list[int], evidence: list[Evidence], kinds: list[str]) -> None:
        readings = settle_readings(evidence, kinds, self.options)
        self._readings = dict(zip(positions, readings, strict=True))
        self.decimal = "," if any(reading.decimal == "," for reading in readings) else "."
        self.file_columns = {n for n, reading in self._readings.items() if reading.kind == "file"}
        self.empty_columns = {n for n, e in zip(positions, evidence, strict=True) if e.is_empty}

    def _converted(self, records: Records, floats: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        columns = {}
        for position, reading in self._readings.items():
            try:
                is_ready = position in floats and reading.kind == "number"
                cells = records.columns[position]
                columns[position] = floats[position] if is_ready else reading.convert(cells)
            except BadCell as error:
                line, name = records.lines[error.row], quote(self.header.names[position])
                raise ValueError(f"{self.path}, line {line}, column {name}: {error}") from None
        return columns


def _count_totals(columns: list[pa.StringArray]) -> int:
    """How many rows' first filled cell is a word such as Total."""
    count, is_open = 0, np.ones(len(columns[0]), bool)
    for column in columns:
        count += int((is_open & flags(pc.match_substring_regex(column, _TOTAL))).sum())
        is_open &= are_blank(column)
        if not is_open.any():
            break
    return count
