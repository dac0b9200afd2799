"""A delimited text file: surveyed once, then read in chunks or at any row."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from ortdata.data._tables.ahead import map_ahead
from ortdata.data._tables.dialect import find_dialect
from ortdata.data._tables.evidence import Evidence
from ortdata.data._tables.header import Header
from ortdata.data._tables.options import TableOptions
from ortdata.data._tables.reading import Reading
from ortdata.data._tables.records import RecordParser, Records, RowTexts
from ortdata.data._tables.spelling import (
    MAY_SHOW,
    MISSING,
    Form,
    Spelling,
    is_file,
    shape_of,
    spelling_of,
)
from ortdata.data._tables.survey import settle
from ortdata.data._tables.table import Chunk, TableFile
from ortdata.data._tables.text import Piece, TextFile
from ortdata.data._tables.totals import TOTAL, is_row_of_totals

T = TypeVar("T")

# The survey notes the place of every so many rows, so a look-up parses no more than that.
_ROWS_PER_MARK = 32
# Each column of a piece costs a few calls, so a wide table is read in larger pieces.
_PIECE_BYTES, _BYTES_PER_COLUMN, _MAX_PIECE_BYTES = 2**21, 2**13, 2**23
# If all the files' cells fit in this, the survey keeps them for the read that follows it.
_KEPT_BYTES = 2**27
_CELLS_TO_GUESS_BY = 1000


class CsvFile(TableFile):
    """pyarrow parses each column whose cells so far are bare. The others are surveyed as text."""

    survey_results = (*TableFile.survey_results, "_marks", "_forms", "_skipped")

    def __init__(self, path: Path, options: TableOptions) -> None:
        super().__init__(path, options)
        self._text = TextFile(path, options)
        self._dialect = find_dialect(self._text, path, options)
        self.delimiter = self._dialect.delimiter
        self.header = Header(self._dialect.names, path)
        self._parser = RecordParser(path, self._dialect, options)
        wanted = max(_PIECE_BYTES, _BYTES_PER_COLUMN * len(self.header.cells))
        self._piece_bytes = min(wanted, _MAX_PIECE_BYTES)
        self._skipped = list(options.skip_lines or ())
        # Each mark's offset and line, and then the offset of the text's end.
        self._marks = np.empty((0, 2), np.int64)
        # The value of the `Form` by which pyarrow parses a column, by its position.
        self._forms: dict[int, int] = {}
        self._kept: list[Records] = []

    @classmethod
    def survey(
        cls, files: Sequence[Any], positions: list[list[int]], stated: list[Reading | None]
    ) -> list[str]:
        notes: list[str] = []
        pairs, room = list(zip(files, positions, strict=True)), _KEPT_BYTES // len(files)
        evidence = [file._gather(own, stated, notes, room) for file, own in pairs]
        readings = settle(evidence, [file.delimiter for file in files], notes)
        for (file, own), columns, found in zip(pairs, evidence, readings, strict=True):
            file.readings = dict(zip(own, found, strict=True))
            file.empty_columns = {n for n, e in zip(own, columns, strict=True) if e.is_empty}
            texts = {n for n in own if file.readings[n].kind == "text"}
            file._forms = {n: form for n, form in file._forms.items() if n not in texts}
            if any(texts & records.forms.keys() for records in file._kept):
                file._kept = []
        return notes

    def files_in_first_row(self) -> set[int]:
        return {n for row in self._dialect.sample[:1] for n, c in enumerate(row) if is_file(c)}

    def chunks(self, with_cells: bool = False) -> Iterator[Chunk]:
        kept, self._kept = self._kept, []
        if kept and not with_cells:
            return map(self._converted, kept)
        return self._each(partial(self._chunk, with_cells=with_cells))

    def take(self, rows: np.ndarray) -> Chunk:
        if len(rows) == self.n_rows:
            parts = list(self.chunks())
        else:
            self._kept, marks = [], rows // _ROWS_PER_MARK
            starts_span = np.diff(marks, prepend=-1) > 0
            sizes = (self._marks[marks + 1, 0] - self._marks[marks, 0]) * starts_span
            cuts = np.flatnonzero(np.diff(sizes.cumsum() // self._piece_bytes)) + 1
            parts = list(map_ahead(self._take_near, np.split(rows, cuts)))
        columns = {n: np.concatenate([part.columns[n] for part in parts]) for n in self.readings}
        return Chunk(columns, np.concatenate([part.lines for part in parts]))

    def _take_near(self, rows: np.ndarray) -> Chunk:
        """Rows whose marks' spans fit in one piece."""
        marks, ranks = np.unique(rows // _ROWS_PER_MARK, return_inverse=True)
        # Neighbouring spans are read as one.
        edges = [0, *(np.flatnonzero(np.diff(marks) > 1) + 1).tolist(), len(marks)]
        runs = [(marks[first], marks[stop - 1] + 1) for first, stop in pairwise(edges)]
        starts, stops = self._marks[np.array(runs).T]
        texts = self._text.spans(zip(starts[:, 0].tolist(), stops[:, 0].tolist(), strict=True))
        piece = Piece.of(b"".join(texts), 0, 0)
        firsts = piece.bounds.searchsorted(np.cumsum([0, *map(len, texts)]))
        lines = piece.lines + np.repeat(starts[:, 1] - firsts[:-1], np.diff(firsts))
        (found,) = self._parser.split([piece._replace(lines=lines)], self._skipped)
        return self._chunk(found.take(ranks * _ROWS_PER_MARK + rows % _ROWS_PER_MARK))

    def _chunk(self, rows: RowTexts, with_cells: bool = False) -> Chunk:
        chunk = self._converted(self._parser.parse(rows, self.readings, self._forms))
        return chunk._replace(cells=self._texts(rows)) if with_cells else chunk

    def _converted(self, records: Records) -> Chunk:
        lines = records.lines
        columns = {n: self.values(cells, n, lines) for n, cells in records.columns.items()}
        return Chunk(columns, lines)

    def _texts(self, rows: RowTexts) -> list[pa.StringArray]:
        return list(self._parser.parse(rows, range(len(self.header.cells)), {}).columns.values())

    def _each(self, work: Callable[[RowTexts], T]) -> Iterator[T]:
        """What `work` makes of each piece's rows, on several threads."""
        above = self._dialect.lines_above
        pieces = (
            piece.tail(above + 1 - piece.lines[0]) if piece.lines[0] <= above else piece
            for piece in self._text.pieces(self._piece_bytes)
            if piece.lines[-1] > above
        )
        return map_ahead(work, self._parser.split(pieces, self._skipped))

    def _gather(
        self, positions: list[int], stated: list[Reading | None], notes: list[str], room: int
    ) -> list[Evidence]:
        evidence = dict(zip(positions, map(self.evidence, positions, stated), strict=True))
        for column in evidence.values():
            column.keeps_text = False
        # The last row may be one of totals.
        sample = self._dialect.sample[:-1][: max(2, min(32, _CELLS_TO_GUESS_BY // len(evidence)))]
        shapes = {n: {shape_of(row[n]) for row in sample if n < len(row)} for n in evidence}
        self._guess(evidence, lambda n: set(map(spelling_of, shapes[n])))

        def parse(rows: RowTexts) -> tuple[RowTexts, Records]:
            return rows, self._parser.parse(rows, evidence, self._forms)

        self.n_rows, self._kept, marks, rows = 0, [], [], None
        left = room if self.path.stat().st_size < room else 0
        for rows, records in self._each(parse):
            for position, cells in records.columns.items():
                evidence[position].add(cells, rows.lines, records.forms.get(position))
                left -= cells.get_total_buffer_size()
            self._guess(evidence, lambda n: evidence[n].counts)
            marked = slice(-self.n_rows % _ROWS_PER_MARK, None, _ROWS_PER_MARK)
            marks.append(np.column_stack([rows.offsets[marked], rows.lines[marked]]))
            self.n_rows += len(rows.lines)
            self._kept = [*self._kept, records] if left > 0 else []
        self._marks = np.concatenate([*marks, [[self._text.size, 0]]])
        if rows and self.options.skip_lines is None and not self._skipped and self._is_sum(rows):
            self._skipped = [last := int(rows.lines[-1])]
            notes.append(f"{self.path}, line {last} is a row of totals, and is left out.")
            return self._gather(positions, stated, notes, room)
        if titles := self._dialect.titles:
            which = f"line {titles[0]}" + f" to line {titles[-1]}" * (len(titles) > 1)
            notes.append(f"{self.path}, {which}: what stands above the header is left out.")
        return list(evidence.values())

    def _is_sum(self, end: RowTexts) -> bool:
        """Whether the last of these rows, with which the file ends, is a row of totals."""
        last = end.take(np.array([len(end.lines) - 1]))
        line, hint = int(last.lines[0]), self.options.hint
        if not TOTAL.search(last.texts[0].as_py().decode()):
            return False
        above = self._each(lambda rows: [c[: (rows.lines < line).sum()] for c in self._texts(rows)])
        try:
            return is_row_of_totals(self._texts(last), above)
        except ValueError as error:
            raise ValueError(
                f"{self.path}, line {line} {error}. Leave the line out with "
                f"{hint('skip_lines', [line])}, or keep it with {hint('skip_lines', [0])}."
            ) from None

    def _guess(
        self, evidence: dict[int, Evidence], seen: Callable[[int], Collection[Spelling]]
    ) -> None:
        """Choose the columns for pyarrow to parse. It takes one decimal mark for them all."""
        is_open = {n for n, column in evidence.items() if column.may_be_parsed}
        forms = {n: form for n in is_open if (form := _bare_form(seen(n)))}
        has_points = Form.POINT in forms.values()
        self._forms = {n: f.value for n, f in forms.items() if not (has_points and f == Form.COMMA)}


def _bare_form(spellings: Iterable[Spelling]) -> Form | None:
    """The form by which pyarrow can parse cells of these spellings, if there is one."""
    forms = {found.form if found.is_bare else Form.TEXT for found in spellings} - MISSING
    for form, mark in ((Form.POINT, "."), (Form.COMMA, ",")):
        if form in forms and forms <= {form, MAY_SHOW[mark], Form.WHOLE, Form.PLAIN}:
            return form
    return forms.pop() if forms in ({Form.WHOLE}, {Form.BOOLEAN}, {Form.DATE}) else None
