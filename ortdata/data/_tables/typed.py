"""Files whose columns have types. They are read as Arrow tables, a group of rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ortdata._excerpts import quote, shorten
from ortdata.data import _arrow
from ortdata.data._stage import offsets
from ortdata.data._tables.evidence import Evidence
from ortdata.data._tables.header import Header, check_width
from ortdata.data._tables.options import TableOptions
from ortdata.data._tables.reading import Reading, composed
from ortdata.data._tables.spelling import is_file
from ortdata.data._tables.survey import as_given, settle
from ortdata.data._tables.table import Chunk, TableFile
from ortdata.data._trees import Column

MAX_NESTING = 16
_GROUP_BYTES_KEPT = 2**27
_STATED_TYPES = {"number": pa.float64(), "duration": pa.float64(), "date": _arrow.MOMENT}


class TypedFile(TableFile):
    """A subclass defines `_outline` and `_read_group`. A struct's members are columns."""

    place_word = "row"
    format_name: str
    survey_results = (*TableFile.survey_results, "_types")
    # Whether strings may be numbers or dates although no type is stated.
    infers_types = False

    def __init__(self, path: Path, options: TableOptions) -> None:
        super().__init__(path, options)
        with self._refusing():
            schema, sizes = self._outline()
        check_width(len(schema), path)
        if deep := [field.name for field in schema if _depth(field.type) > MAX_NESTING]:
            name = quote(deep[0])
            raise ValueError(f"{path}, column {name} nests past the limit of {MAX_NESTING}.")
        empty = pa.table([pa.nulls(0, dtype) for dtype in schema.types], schema.names)
        self._schema = _arrow.plain_table(empty).schema
        # pandas stores its row labels under such names.
        names = ["" if n.startswith("__index_level_") else n for n in self._schema.names]
        self.header = Header(names, path)
        self._starts = offsets(sizes)
        self.n_rows = int(self._starts[-1])
        # What a column is cast to, unless it is read from strings.
        self._types: dict[int, pa.DataType] = {}
        self._kept: dict[int, pa.Table] = {}

    def _outline(self) -> tuple[pa.Schema, list[int]]:
        """The stored schema, and the number of rows in each group."""
        raise NotImplementedError

    def _read_group(self, number: int, names: list[str] | None) -> pa.Table:
        """It holds at least the named columns, or with None, all."""
        raise NotImplementedError

    def _read_all(self, names: list[str] | None) -> Iterator[pa.Table]:
        return (self._read_group(number, names) for number in range(len(self._starts) - 1))

    def _lines(self, rows: np.ndarray) -> np.ndarray:
        """What a message calls these rows."""
        return rows + 1

    @classmethod
    def survey(
        cls, files: Sequence[Any], positions: list[list[int]], stated: list[Reading | None]
    ) -> list[str]:
        notes: list[str] = []
        evidence: list[dict[int, Evidence]] = [{} for _ in files]
        for file in files:
            file.readings, file.empty_columns = {}, set()
        for given, *own in zip(stated, *positions, strict=True):
            pairs = list(zip(files, own, strict=True))
            types = [file._schema.field(position).type for file, position in pairs]
            dtype = _STATED_TYPES.get(given.kind, _arrow.TEXT) if given else _common_type(pairs)
            if not given and dtype == _arrow.TEXT and all(f._names_files(n) for f, n in pairs):
                given = Reading("file")
            has_strings = any(map(_arrow.is_text, types)) and not any(t.num_fields for t in types)
            kind = {_arrow.TEXT: "text", _arrow.MOMENT: "date"}.get(dtype, "number")
            kind = "duration" if pa.types.is_duration(dtype) else kind
            unit = "" if kind == "number" else None
            for (file, position), found in zip(pairs, evidence, strict=True):
                file._refuse_times(position, given)
                file.readings[position] = Reading(given.kind if given else kind, unit=unit)
                if has_strings:
                    known = given or (None if cls.infers_types else Reading("text"))
                    found[position] = file._gather(position, known)
                else:
                    file._types[position] = dtype
        readings = settle([[*own.values()] for own in evidence], [","] * len(files), notes)
        for file, columns, settled in zip(files, evidence, readings, strict=True):
            file.readings |= zip(columns, settled, strict=True)
        return notes

    def _refuse_times(self, position: int, given: Reading | None) -> None:
        """A cast would make a count of seconds of them, which training did not have."""
        dtype = self._schema.field(position).type
        is_recorded = given and given.kind == "number" and given.unit is not None
        if is_recorded and pa.types.is_temporal(dtype):
            name = quote(self.header.names[position])
            raise ValueError(f"{self.path}, column {name} is {dtype}, but had numbers in training.")

    def _gather(self, position: int, stated: Reading | None) -> Evidence:
        evidence, start, parts = self.evidence(position, stated), 0, self._parts(position)
        while not evidence.is_text and (part := next(parts, None)) is not None:
            evidence.add(_as_cells(part), self._lines(np.arange(start, start := start + len(part))))
        return evidence

    def files_in_first_row(self) -> set[int]:
        texts = [n for n, dtype in enumerate(self._schema.types) if _arrow.is_text(dtype)]
        first = islice(self._tables(texts), 1 if texts else 0)
        rows, names = [row for t in first for row in t.slice(0, 1).to_pylist()], self._schema.names
        return {n for row in rows for n in texts if is_file(row[names[n]] or "")}

    def chunks(self, with_cells: bool = False) -> Iterator[Chunk]:
        start = 0
        for table in self._tables(None if with_cells else list(self.readings)):
            chunk = self._converted(table, np.arange(start, start + len(table)))
            yield chunk._replace(cells=table.columns) if with_cells else chunk
            start += len(table)

    def take(self, rows: np.ndarray) -> Chunk:
        groups = np.searchsorted(self._starts, rows, side="right") - 1
        parts = [
            self._group(group).take(rows[groups == group] - self._starts[group])
            for group in np.unique(groups).tolist()
        ]
        return self._converted(pa.concat_tables(parts), rows)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError) as error:
            reason = shorten(error)
            raise ValueError(
                f"{self.path} cannot be read as {self.format_name}: {reason}"
            ) from error

    def _stored_names(self, positions: Sequence[int] | None) -> list[str] | None:
        names = self._schema.names
        return None if positions is None else [names[n] for n in positions]

    def _tables(self, positions: Sequence[int] | None) -> Iterator[pa.Table]:
        with self._refusing():
            tables = self._read_all(self._stored_names(positions))
            yield from (_arrow.plain_table(table) for table in tables if len(table))

    def _parts(self, position: int) -> Iterator[pa.Array]:
        name = self._schema.field(position).name
        for table in self._tables([position]):
            yield table.column(name).chunk(0)

    def _group(self, number: int) -> pa.Table:
        table = self._kept.get(number)
        if table is None:
            with self._refusing():
                stored = self._read_group(number, self._stored_names(list(self.readings)))
                table = _arrow.plain_table(stored)
            is_full = sum(kept.nbytes for kept in self._kept.values()) > _GROUP_BYTES_KEPT
            # A new dict, so that a thread that is reading the old one needs no lock.
            self._kept = ({} if is_full else self._kept) | {number: table}
        return table

    def _names_files(self, position: int) -> bool:
        if not _arrow.is_text(self._schema.field(position).type):
            return False
        cells = (cell for part in self._parts(position) for cell in part.to_pylist() if cell)
        return is_file(next(cells, "")) and all(map(is_file, cells))

    def _converted(self, table: pa.Table, rows: np.ndarray) -> Chunk:
        columns: dict[int, Column] = {}
        lines = self._lines(rows)
        for position, reading in self.readings.items():
            column = table.column(self._schema.field(position).name).combine_chunks()
            try:
                if position in self._types:
                    columns[position] = _arrow.as_column(column, self._types[position])
                elif reading.kind in ("text", "file"):
                    cells = _as_cells(column)
                    # A path has to stay as the file system spells it.
                    cells = composed(cells) if reading.kind == "text" else cells
                    columns[position] = as_given(cells, reading)
                else:
                    columns[position] = self.values(_as_cells(column), position, lines)
            except pa.ArrowException as error:
                name, reason = quote(self.header.names[position]), shorten(error)
                raise ValueError(f"{self.path}, column {name} cannot be read: {reason}") from error
        return Chunk(columns, lines)


def _as_cells(column: pa.Array) -> pa.StringArray:
    return column.cast(pa.string(), safe=False).fill_null("")


def _depth(dtype: pa.DataType) -> int:
    return max((1 + _depth(dtype.field(n).type) for n in range(dtype.num_fields)), default=0)


def _common_type(columns: list[tuple[TypedFile, int]]) -> pa.DataType:
    """One type for a column's values in every file."""
    types = [file._schema.field(n).type for file, n in columns]
    try:
        return _arrow.common_type(types, lambda: (part for f, n in columns for part in f._parts(n)))
    except pa.ArrowException:
        file, position = columns[0]
        found = shorten(" and ".join(dict.fromkeys(str(_arrow.leaf_type(t)) for t in types)))
        raise ValueError(
            f"The column {quote(file.header.names[position])} is {found} in the files from "
            f"{file.path} on. Store it as one type."
        ) from None
