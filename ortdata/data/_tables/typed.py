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
from ortdata.data._tables.convert import Reading
from ortdata.data._tables.header import Header, check_width
from ortdata.data._tables.options import Options
from ortdata.data._tables.spelling import BadCell, is_file
from ortdata.data._tables.table import Chunk, TableFile, cells_of
from ortdata.data._trees import Column

MAX_NESTING = 16
_GROUP_BYTES_KEPT = 2**27
_STATED_TYPES = {"number": pa.float64(), "date": _arrow.MOMENT}


class TypedFile(TableFile):
    """A subclass defines `_outline` and `_read_group`. A struct's members are columns."""

    place_word = "row"
    format_name: str

    def __init__(self, path: Path, options: Options) -> None:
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
        self._types: dict[int, pa.DataType] = {}
        # For the columns that are read as text.
        self._readings: dict[int, Reading] = {}
        self._kept: dict[int, pa.Table] = {}

    def _outline(self) -> tuple[pa.Schema, list[int]]:
        """The stored schema, and the number of rows in each group."""
        raise NotImplementedError

    def _read_group(self, number: int, names: list[str] | None) -> pa.Table:
        """It holds at least the named columns, or with None, all."""
        raise NotImplementedError

    def _read_all(self, names: list[str] | None) -> Iterator[pa.Table]:
        return (self._read_group(number, names) for number in range(len(self._starts) - 1))

    @classmethod
    def survey(
        cls, files: Sequence[Any], positions: list[list[int]], stated: list[str | None]
    ) -> list[str]:
        for file in files:
            file.file_columns, file.empty_columns = set(), set()
        for kind, *own in zip(stated, *positions, strict=True):
            pairs = list(zip(files, own, strict=True))
            dtype = _STATED_TYPES.get(kind, _arrow.TEXT) if kind else _common_type(pairs)
            names_files = kind == "file" or (not kind and all(f._names_files(n) for f, n in pairs))
            for file, position in pairs:
                file._types[position] = dtype
                file.file_columns |= {position} if names_files else set()
                if dtype == _arrow.TEXT and not names_files:
                    # As a CSV file gives it, except that only null is missing.
                    file._readings[position] = Reading("text", missing=())
        return []

    def files_in_first_row(self) -> set[int]:
        texts = [n for n, dtype in enumerate(self._schema.types) if _arrow.is_text(dtype)]
        first = islice(self._tables(texts), 1 if texts else 0)
        rows, names = [row for t in first for row in t.slice(0, 1).to_pylist()], self._schema.names
        return {n for row in rows for n in texts if is_file(row[names[n]] or "")}

    def chunks(self, with_cells: bool = False) -> Iterator[Chunk]:
        start = 1
        for table in self._tables(None if with_cells else list(self._types)):
            yield self._converted(table, np.arange(start, start + len(table)))
            start += len(table)

    def take(self, rows: np.ndarray) -> Chunk:
        groups = np.searchsorted(self._starts, rows, side="right") - 1
        parts = [
            self._group(group).take(rows[groups == group] - self._starts[group])
            for group in np.unique(groups).tolist()
        ]
        return self._converted(pa.concat_tables(parts), rows + 1)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}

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
        return (table.column(name).chunk(0) for table in self._tables([position]))

    def _group(self, number: int) -> pa.Table:
        table = self._kept.get(number)
        if table is None:
            with self._refusing():
                stored = self._read_group(number, self._stored_names(list(self._types)))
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

    def _converted(self, table: pa.Table, lines: np.ndarray) -> Chunk:
        columns = {}
        for position in self._types:
            column = table.column(self._schema.field(position).name).combine_chunks()
            try:
                columns[position] = self._as_column(column, position)
            except (pa.ArrowException, BadCell) as error:
                name, reason = quote(self.header.names[position]), shorten(error)
                raise ValueError(f"{self.path}, column {name} cannot be read: {reason}") from error
        return Chunk(columns, lines, cells_of(table.columns))

    def _as_column(self, column: pa.Array, position: int) -> Column:
        if position in self._readings and not column.type.num_fields:
            return self._readings[position].convert(as_cells(column))
        values = _arrow.as_column(column, self._types[position])
        return np.require(values, requirements="W") if isinstance(values, np.ndarray) else values


def as_cells(column: pa.Array) -> pa.StringArray:
    return column.cast(pa.string(), safe=False).fill_null("")


def _depth(dtype: pa.DataType) -> int:
    return max((1 + _depth(dtype.field(n).type) for n in range(dtype.num_fields)), default=0)


def _common_type(columns: list[tuple[TypedFile, int]]) -> pa.DataType:
    """One type for a column's values in every file."""
    types = [_arrow.leaf_type(file._schema.field(n).type) for file, n in columns]
    try:
        schemas = [pa.schema({"": dtype}) for dtype in types]
        (dtype,) = pa.unify_schemas(schemas, promote_options="permissive").types
    except pa.ArrowException:
        file, position = columns[0]
        found = shorten(" and ".join(dict.fromkeys(map(str, types))))
        raise ValueError(
            f"The column {quote(file.header.names[position])} is {found} in the files from "
            f"{file.path} on. Store it as one type."
        ) from None
    return _arrow.with_gaps(dtype, lambda: (part for f, n in columns for part in f._parts(n)))
