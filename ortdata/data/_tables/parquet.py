"""A Parquet file, read in batches or by row group."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ortdata._extras import require
from ortdata.data import _trees
from ortdata.data._stage import CHUNK_BYTES, CHUNK_ROWS, offsets
from ortdata.data._tables.convert import Reading
from ortdata.data._tables.header import Header
from ortdata.data._tables.options import Options
from ortdata.data._tables.spelling import is_file
from ortdata.data._tables.table import Chunk, TableFile
from ortdata.data._trees import Column

MAX_NESTING = 16
_GROUP_BYTES_KEPT = 2**27


class ParquetFile(TableFile):
    """A struct's members are columns named ``struct.member``."""

    place_word = "row"

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options)
        with self._open() as file:
            schema, about = file.schema_arrow, file.metadata
        if deep := [field.name for field in schema if _depth(field.type) > MAX_NESTING]:
            raise ValueError(f"{path}, column {deep[0]!r} nests past the limit of {MAX_NESTING}.")
        self._schema = _flat(schema.empty_table()).schema
        # pandas stores its row labels under such names.
        names = ["" if n.startswith("__index_level_") else n for n in self._schema.names]
        self.header = Header(names, path)
        groups = [about.row_group(n) for n in range(about.num_row_groups)]
        self._starts = offsets([group.num_rows for group in groups])
        self.n_rows = about.num_rows
        self._row_bytes = sum(group.total_byte_size for group in groups) // max(self.n_rows, 1)
        self._types: dict[int, Any] = {}
        self._kept: dict[int, Any] = {}

    @classmethod
    def survey(
        cls, files: Sequence[Any], positions: list[list[int]], stated: list[str | None]
    ) -> list[str]:
        for file in files:
            file.file_columns, file.empty_columns = set(), set()
        for kind, *own in zip(stated, *positions, strict=True):
            pairs = list(zip(files, own, strict=True))
            dtype = _common_type(pairs, kind)
            names_files = kind == "file" or (not kind and all(f._names_files(n) for f, n in pairs))
            for file, position in pairs:
                file._types[position] = dtype
                file.file_columns |= {position} if names_files else set()
        return []

    def files_in_first_row(self) -> set[int]:
        texts = [n for n, dtype in enumerate(self._schema.types) if _is_text(dtype)]
        first = [row for t in islice(self._batches(texts), 1) for row in t.slice(0, 1).to_pylist()]
        names = self._schema.names
        return {n for row in first for n in texts if is_file(row[names[n]] or "")}

    def chunks(self, with_cells: bool = False) -> Iterator[Chunk]:
        start = 1
        for table in self._batches(None if with_cells else list(self._types)):
            yield self._converted(table, range(start, start + len(table)))
            start += len(table)

    def take(self, rows: np.ndarray) -> Chunk:
        groups = np.searchsorted(self._starts, rows, side="right") - 1
        parts = [
            self._group(group).take(rows[groups == group] - self._starts[group])
            for group in np.unique(groups).tolist()
        ]
        return self._converted(_arrow().concat_tables(parts), (rows + 1).tolist())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}

    @contextmanager
    def _open(self) -> Iterator[Any]:
        parquet = require("pyarrow.parquet", "parquet")
        try:
            with parquet.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False) as file:
                yield file
        except (_arrow().ArrowException, OSError) as error:
            raise ValueError(f"{self.path} cannot be read as Parquet: {error}") from error

    def _stored_names(self, positions: Sequence[int] | None) -> list[str] | None:
        return None if positions is None else [self._schema.names[n] for n in positions]

    def _batches(self, positions: Sequence[int] | None) -> Iterator[Any]:
        row_bytes = max(self._row_bytes, 8 * len(self._schema))
        size = int(np.clip(CHUNK_BYTES // row_bytes, 1, CHUNK_ROWS))
        with self._open() as file:
            for batch in file.iter_batches(size, columns=self._stored_names(positions)):
                yield _flat(_arrow().Table.from_batches([batch]))

    def _group(self, number: int) -> Any:
        table = self._kept.get(number)
        if table is None:
            with self._open() as file:
                table = _flat(file.read_row_group(number, self._stored_names(list(self._types))))
            is_full = sum(kept.nbytes for kept in self._kept.values()) > _GROUP_BYTES_KEPT
            # A new dict, so that a thread that is reading the old one needs no lock.
            self._kept = ({} if is_full else self._kept) | {number: table}
        return table

    def _has_nulls(self, position: int) -> bool:
        columns = (table.column(0).combine_chunks() for table in self._batches([position]))
        return any(_leaves(column).null_count for column in columns)

    def _names_files(self, position: int) -> bool:
        if not _is_text(self._schema.types[position]):
            return False
        cells = (
            cell for t in self._batches([position]) for cell in t.column(0).to_pylist() if cell
        )
        return is_file(next(cells, "")) and all(map(is_file, cells))

    def _converted(self, table: Any, lines: Sequence[int]) -> Chunk:
        columns = {}
        for position, dtype in self._types.items():
            column = table.column(self._schema.names[position]).combine_chunks()
            try:
                columns[position] = _as_column(column, dtype)
            except _arrow().ArrowException as error:
                name = self.header.names[position]
                raise ValueError(f"{self.path}, column {name!r} cannot be read: {error}") from error
            if position not in self.file_columns and dtype == _arrow().large_string():
                columns[position] = _tidy(columns[position])
        return Chunk(
            columns, lines, lambda: list(zip(*(c.to_pylist() for c in table.columns), strict=True))
        )


def _arrow() -> Any:
    return require("pyarrow", "parquet")


def _flat(table: Any) -> Any:
    while any(map(_arrow().types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _depth(dtype: Any) -> int:
    return max((1 + _depth(dtype.field(n).type) for n in range(dtype.num_fields)), default=0)


def _is_list(dtype: Any) -> bool:
    types = _arrow().types
    return types.is_list(dtype) or types.is_large_list(dtype) or types.is_fixed_size_list(dtype)


def _is_text(dtype: Any) -> bool:
    types = _arrow().types
    dtype = dtype.value_type if types.is_dictionary(dtype) else dtype
    return types.is_string(dtype) or types.is_large_string(dtype)


def _leaves(column: Any) -> Any:
    return _leaves(column.flatten()) if _is_list(column.type) else column


def _leaf_type(dtype: Any) -> Any:
    arrow = _arrow()
    while _is_list(dtype) or arrow.types.is_dictionary(dtype):
        dtype = dtype.value_type
    if arrow.types.is_timestamp(dtype) or arrow.types.is_date(dtype):
        return arrow.timestamp("us")
    if _is_text(dtype) or arrow.types.is_time(dtype):
        return arrow.large_string()
    return arrow.float64() if arrow.types.is_decimal(dtype) else dtype


def _common_type(columns: list[tuple[ParquetFile, int]], stated: str | None) -> Any:
    """One type for a column's values in every file. Integers with a null anywhere are floats."""
    arrow = _arrow()
    if stated:
        types = {"number": arrow.float64(), "date": arrow.timestamp("us")}
        return types.get(stated, arrow.large_string())
    schemas = [arrow.schema({"": _leaf_type(file._schema.types[n])}) for file, n in columns]
    try:
        (dtype,) = arrow.unify_schemas(schemas, promote_options="permissive").types
    except arrow.ArrowException:
        file, position = columns[0]
        found = " and ".join(dict.fromkeys(str(schema.types[0]) for schema in schemas))
        raise ValueError(
            f"The column {file.header.names[position]!r} is {found} in the files from {file.path} "
            "on. Store it as one type."
        ) from None
    has_no_nan = arrow.types.is_integer(dtype) or arrow.types.is_boolean(dtype)
    if arrow.types.is_null(dtype) or (has_no_nan and any(f._has_nulls(n) for f, n in columns)):
        return arrow.float64()
    return dtype


def _as_column(column: Any, dtype: Any) -> Column:
    arrow = _arrow()
    if _is_list(column.type):
        values = _as_column(column.flatten(), dtype)
        lengths = column.value_lengths().fill_null(0).to_numpy()
        if isinstance(values, np.ndarray) and len(set(lengths.tolist())) == 1:
            return values.reshape(len(column), lengths[0], *values.shape[1:])
        ends = offsets(lengths).tolist()
        rows = [values[start:stop] for start, stop in pairwise(ends)]
        return [_trees.stack_column(row) if isinstance(row, list) else row for row in rows]
    if arrow.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if arrow.types.is_timestamp(dtype) and arrow.types.is_integer(column.type):
        raise arrow.ArrowInvalid("it holds numbers, where dates are wanted.")
    # Nanoseconds and the last digits of huge integers may go; text that does not parse still fails.
    column = column.cast(dtype, safe=False)
    if arrow.types.is_large_string(dtype):
        column = column.fill_null("")
    return column.to_numpy(zero_copy_only=False, writable=True)


def _tidy(column: Column) -> Column:
    """Text as a CSV file gives it, except that only null is missing."""
    is_flat = isinstance(column, np.ndarray) and column.ndim == 1
    return Reading("text", missing=()).convert(list(column)) if is_flat else column
