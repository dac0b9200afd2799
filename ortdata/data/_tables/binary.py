"""Parquet, Feather and `.npy` files as tables."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ortdata._system import mapping_files
from ortdata.data._stage import CHUNK_BYTES, CHUNK_ROWS
from ortdata.data._tables.header import MAX_COLUMNS
from ortdata.data._tables.table import Chunk
from ortdata.data._tables.typed import TypedFile


def _rows_per_chunk(row_bytes: int) -> int:
    return int(np.clip(CHUNK_BYTES // max(row_bytes, 1), 1, CHUNK_ROWS))


class ParquetFile(TypedFile):
    """A row group may be of any size, so a pass reads smaller batches."""

    format_name = "Parquet"

    def _outline(self) -> tuple[pa.Schema, list[int]]:
        with self._open() as file:
            schema, about = file.schema_arrow, file.metadata
        groups = [about.row_group(n) for n in range(about.num_row_groups)]
        self._row_bytes = sum(group.total_byte_size for group in groups) // max(about.num_rows, 1)
        return schema, [group.num_rows for group in groups]

    def _read_group(self, number: int, names: list[str] | None) -> pa.Table:
        with self._open() as file:
            return file.read_row_group(number, names)

    def _read_all(self, names: list[str] | None) -> Iterator[pa.Table]:
        size = _rows_per_chunk(max(self._row_bytes, 8 * len(self._schema)))
        with self._open() as file:
            yield from map(pa.table, file.iter_batches(size, columns=names))

    def _open(self) -> pq.ParquetFile:
        # In nanoseconds, the default, Spark's timestamps wrap round after the year 2262.
        return pq.ParquetFile(
            self.path, buffer_size=2**20, pre_buffer=False, coerce_int96_timestamp_unit="us"
        )


class FeatherFile(TypedFile):
    """Arrow's file format. Its record batches are the groups."""

    format_name = "Feather"

    def _outline(self) -> tuple[pa.Schema, list[int]]:
        with pa.OSFile(str(self.path)) as file:
            reader = pa.ipc.open_file(file)
            self._stored = reader.schema.names
            sizes = [len(reader.get_batch(n)) for n in range(reader.num_record_batches)]
            return reader.schema, sizes

    def _read_group(self, number: int, names: list[str] | None) -> pa.Table:
        # A struct's member is asked for by a name that is not stored. No fields means all.
        places = {name: place for place, name in enumerate(self._stored)}
        fields = [places[name] for name in names] if names and places.keys() >= {*names} else []
        with pa.OSFile(str(self.path)) as file:
            options = pa.ipc.IpcReadOptions(included_fields=fields)
            batch = pa.ipc.open_file(file, options=options).get_batch(number)
        # Nothing in the format is checked as it is read, and a damaged offset would crash.
        batch.validate(full=True)
        return pa.table(batch)


class NpyFile(TypedFile):
    """A matrix's columns, a structured array's fields, or else one column of arrays."""

    format_name = "a .npy table"

    def take(self, rows: np.ndarray) -> Chunk:
        with self._refusing():
            return self._converted(_as_table(self._map()[rows]), rows)

    def _outline(self) -> tuple[pa.Schema, list[int]]:
        array = self._map()
        size = _rows_per_chunk(array[:1].nbytes)
        sizes = [min(size, len(array) - start) for start in range(0, len(array), size)]
        return _as_table(array[:1]).schema, sizes

    def _read_group(self, number: int, names: list[str] | None) -> pa.Table:
        return _as_table(self._map()[self._starts[number] : self._starts[number + 1]])

    def _map(self) -> np.ndarray:
        try:
            with mapping_files():
                return np.atleast_1d(np.asarray(np.lib.format.open_memmap(self.path, mode="r")))
        except ValueError as error:
            raise OSError(error) from error


def _as_table(rows: np.ndarray) -> pa.Table:
    if names := rows.dtype.names:
        return pa.table([_as_array(rows[name]) for name in names], list(names))
    columns = list(rows.T) if rows.ndim == 2 and rows.shape[1] <= MAX_COLUMNS else [rows]
    return pa.table({f"column_{n}": _as_array(column) for n, column in enumerate(columns, 1)})


def _as_array(values: np.ndarray) -> pa.Array:
    array = pa.array(values.astype(values.dtype.newbyteorder("="), order="C").ravel())
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array
