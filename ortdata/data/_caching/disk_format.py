"""A cache on disk: a folder with `manifest.json` and flat, memory-mapped files for each column.

Column `k` has:

- `k.values`: every row's values end to end, in C order. For text, the cells' bytes end to end,
  each after a letter for its kind: `s` UTF-8, `b` bytes, `j` JSON.
- `k.cells`, for text: where each cell starts in `k.values`, then where the last one ends.
- `k.rows`, if rows differ in shape: for each row, its first value's number and then its shape.

The last two hold little-endian int64. Since version 2, the manifest has the CRC-32 of each file
and of itself, and a column of records with text has a column `k-j` for each field, and no values.
"""

import json
import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ortdata._disk import Stamp, stamps, sync
from ortdata._excerpts import shorten
from ortdata._formats import CACHE
from ortdata._system import is_litter, mapping_files
from ortdata.data import _trees
from ortdata.data._caching.fingerprint import Fingerprint
from ortdata.data._container import Container
from ortdata.data._stage import CHUNK_BYTES, CHUNK_ROWS, offsets
from ortdata.data._trees import Column, Tree
from ortdata.loader import MappedFiles

MANIFEST = "manifest.json"
UNREADABLE = (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError)
_INDEX = np.dtype("<i8")
_TEXT_KINDS = "OUST"


class DamagedCache(ValueError):
    pass


def write(folder: Path, blocks: Iterable[Tree], describe: Callable[[], dict[str, Any]]) -> str:
    """Write a cache, and return its `build`: a hash of its content.

    `describe()` gives further entries of the manifest, once all blocks are written.
    """
    writers: list[_ColumnWriter] = []
    for block in blocks:
        if not writers:
            _, structure = _trees.flatten(block)
            names = enumerate(_trees.names(structure))
            writers = [_ColumnWriter(folder / str(k), name.partition("/")[2]) for k, name in names]
        for writer, column in zip(writers, _trees.leaves_like(block, structure), strict=True):
            writer.append(column)
    columns = [writer.finish() for writer in writers]
    files = sorted(file for file in folder.iterdir() if not is_litter(file.name))
    manifest: dict[str, Any] = {
        "format": "ortdata cache",
        "version": CACHE.version,
        "rows": writers[0].n_rows,
        "tree": json.loads(json.dumps(structure.unflatten(range(len(writers))), default=dict)),
        "columns": columns,
        "files": {file.name: file.stat().st_size for file in files},
        "checksums": {file.name: _file_checksum(file) for file in files},
        **describe(),
    }
    manifest["build"] = build = Fingerprint(manifest).digest
    manifest["checksum"] = _checksum(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", "ascii")
    for file in (*files, folder / MANIFEST):
        sync(file)
    return build


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        for data in iter(partial(file.read, CHUNK_BYTES), b""):
            checksum = zlib.crc32(data, checksum)
    return checksum


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({k: v for k, v in manifest.items() if k != "checksum"}).encode())


class _ColumnWriter:
    """Appends one column's blocks to its files."""

    def __init__(self, stem: Path, name: str) -> None:
        self.stem, self.name = stem, name or "the element"
        self.dtype: np.dtype | None = None
        self.n_rows = 0
        # Runs of rows of one shape, as [count, shape].
        self.runs: list[list[Any]] = []
        self.fields: dict[str, _ColumnWriter] = {}

    def append(self, column: Column) -> None:
        if isinstance(column, list):
            if any(isinstance(row, list) for row in column):
                raise ValueError(
                    f"{self.name!r} is ragged along more than one level, which a cache on disk "
                    "cannot hold. Put cache() before the step that groups its rows."
                )
            shapes = [(1, np.shape(row)) for row in column]
            filled = [np.ravel(row) for row in column if np.size(row)] or [np.ravel(column[0])]
            values = np.concatenate(filled)
        else:
            shapes, values = [(len(column), column.shape[1:])], column.ravel()
        for count, shape in shapes:
            if self.runs and self.runs[-1][1] == shape:
                self.runs[-1][0] += count
            else:
                self.runs.append([count, shape])
        self.n_rows += len(column)
        self._append_values(values)

    def finish(self) -> dict[str, Any]:
        assert self.dtype is not None
        counts, shapes = zip(*self.runs, strict=True)
        # An empty list has one axis, whatever the other rows have.
        other = max(shapes, key=len)
        shapes = tuple((0, *other[1:]) if shape == (0,) else shape for shape in shapes)
        if len(set(map(len, shapes))) > 1:
            raise ValueError(f"The rows of {self.name!r} must all have the same number of axes.")
        if len(shapes) > 1:
            table = np.repeat(shapes, counts, axis=0)
            rows = np.column_stack([offsets(table.prod(axis=1))[:-1], table])
            self._append(".rows", rows.astype(_INDEX).tobytes())
        shape = list(other) if len(shapes) == 1 else [None] * len(other)
        dtype = np.lib.format.dtype_to_descr(np.lib.format.drop_metadata(self.dtype))
        fields = [field.finish() | {"n_rows": field.n_rows} for field in self.fields.values()]
        return {"dtype": dtype, "shape": shape} | ({"fields": fields} if fields else {})

    def _append_values(self, values: np.ndarray) -> None:
        if values.dtype.names and values.dtype.hasobject:
            self._append_records(values)
            return
        if values.dtype.kind == "T":
            values = values.astype(object)
        path = self.stem.with_suffix(".values")
        if self.dtype is None or (path.exists() and not path.stat().st_size):
            self.dtype = values.dtype
        elif values.size and values.dtype != self.dtype:
            self._widen(self.dtype, values.dtype)
        if self.dtype.kind in _TEXT_KINDS:
            self._append_cells(values.tolist())
        else:
            self._append(".values", values.astype(self.dtype, copy=False).tobytes())

    def _append_records(self, values: np.ndarray) -> None:
        """Their bytes would be pointers."""
        if self.dtype is not None and self.dtype != values.dtype:
            raise ValueError(f"The records of {self.name!r} must all have the same fields.")
        self.dtype = values.dtype
        for number, name in enumerate(values.dtype.names or ()):
            if name not in self.fields:
                self.fields[name] = _ColumnWriter(
                    Path(f"{self.stem}-{number}"), f"{self.name}/{name}"
                )
            field = values[name]
            holds_arrays = field.dtype == object and np.ndim(field[:1].tolist()) > field.ndim == 1
            self.fields[name].append(list(field) if holds_arrays else field)

    def _widen(self, old: np.dtype, other: np.dtype) -> None:
        """A function that gave 0 for the first rows may give 0.5 for a later one."""
        is_text = old.kind in _TEXT_KINDS or other.kind in _TEXT_KINDS
        new = np.dtype(object) if is_text and old.kind != other.kind else np.result_type(old, other)
        self.dtype = new
        if new == old or old.kind in _TEXT_KINDS:
            return
        path = self.stem.with_suffix(".values")
        narrow = path.rename(path.with_suffix(".narrow"))
        with open(narrow, "rb") as file:
            while (values := np.fromfile(file, old, CHUNK_ROWS)).size:
                self._append_values(values.astype(new))
        narrow.unlink()

    def _append_cells(self, values: list[Any]) -> None:
        try:
            cells = [_encode_cell(value) for value in values]
        except TypeError as error:
            raise TypeError(
                f"A cache on disk holds numbers, text and bytes, but not all of {self.name!r}: "
                f"{error}. Convert it, or use cache() with no folder."
            ) from error
        start = self._append(".values", b"".join(cells))
        bounds = start + offsets([len(cell) for cell in cells])
        is_first = not self.stem.with_suffix(".cells").exists()
        self._append(".cells", bounds[0 if is_first else 1 :].astype(_INDEX).tobytes())

    def _append(self, suffix: str, data: bytes) -> int:
        with open(self.stem.with_suffix(suffix), "ab") as file:
            start = file.tell()
            file.write(data)
        return start


def _encode_cell(value: object) -> bytes:
    if isinstance(value, str):
        return b"s" + value.encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return b"b" + value
    return b"j" + json.dumps(value.item() if isinstance(value, np.generic) else value).encode()


def _decode_cell(cell: bytes) -> object:
    kind, body = cell[:1], cell[1:]
    if kind == b"s":
        return body.decode(errors="surrogatepass")
    return body if kind == b"b" else json.loads(body)


def _decode_tree(tree: Any, columns: list["StoredColumn"]) -> Tree:
    if isinstance(tree, dict):
        return Container({key: _decode_tree(value, columns) for key, value in tree.items()})
    if isinstance(tree, list):
        return tuple(_decode_tree(item, columns) for item in tree)
    return columns[tree]


class StoredColumn:
    """One column's mapped files. `dense` is its whole array, if it is stored as one."""

    def __init__(
        self, stem: Path, n_rows: int, dtype: Any, shape: list[Any], fields: Sequence[Any] = ()
    ) -> None:
        self.dtype = np.lib.format.descr_to_dtype(dtype)
        self.shape, self.maps = shape, list[np.ndarray]()
        self.cells = self.rows = self.dense = None
        self.fields = {
            name: StoredColumn(Path(f"{stem}-{number}"), **field)
            for number, (name, field) in enumerate(
                zip(self.dtype.names or (), fields, strict=False)
            )
        }
        self.maps += [found for field in self.fields.values() for found in field.maps]
        if self.dtype.kind in _TEXT_KINDS:
            self.values = self._map(stem.with_suffix(".values"), np.dtype("u1"))
            self.cells = self._map(stem.with_suffix(".cells"), _INDEX)
        elif self.dtype.hasobject and not fields:
            raise ValueError("it holds the addresses of texts, and not the texts. Build it again.")
        elif not fields:
            self.values = self._map(stem.with_suffix(".values"), self.dtype)
            self.dense = None if None in shape else self.values.reshape(n_rows, *shape)
        if None in shape:
            self.rows = self._map(stem.with_suffix(".rows"), _INDEX).reshape(n_rows, 1 + len(shape))

    def take(self, indices: np.ndarray) -> Column:
        if self.dense is not None:
            return self.dense.take(indices, axis=0)
        if self.rows is None:
            size = math.prod(self.shape)
            numbers = indices[:, None] * size + np.arange(size)
            return self._values(numbers.ravel()).reshape(len(indices), *self.shape)
        return _trees.stack_column([self._row(*row) for row in self.rows[indices].tolist()])

    def _row(self, start: int, *shape: int) -> np.ndarray:
        stop = start + math.prod(shape)
        if self.cells is None and not self.fields:
            return self.values[start:stop].reshape(shape)
        return self._values(np.arange(start, stop)).reshape(shape)

    def _map(self, path: Path, dtype: np.dtype) -> np.ndarray:
        if not path.stat().st_size:
            return np.empty(0, dtype)
        with mapping_files():
            self.maps.append(np.asarray(np.memmap(path, dtype, "r")))
        return self.maps[-1]

    def _records(self, numbers: np.ndarray) -> np.ndarray:
        records = np.empty(len(numbers), self.dtype)
        for name, field in self.fields.items():
            values = field.take(numbers)
            holds_arrays = len(field.shape) > self.dtype[name].ndim
            records[name] = np.fromiter(values, object, len(values)) if holds_arrays else values
        return records

    def _values(self, numbers: np.ndarray) -> np.ndarray:
        if self.fields:
            return self._records(numbers)
        assert self.cells is not None
        data = self.values.data
        bounds = zip(self.cells[numbers].tolist(), self.cells[numbers + 1].tolist(), strict=True)
        cells = (_decode_cell(bytes(data[start:stop])) for start, stop in bounds)
        return np.fromiter(cells, self.dtype, len(numbers))


class CacheFiles:
    """An open cache. It raises DamagedCache if a file is missing, or is not as it was written.

    Checking reads every file through, unless the files have the `trusted` stamps.
    """

    def __init__(self, folder: Path, trusted: list[Stamp] | None = None) -> None:
        try:
            self.manifest = read_manifest(folder)
            self._paths = [folder / name for name in [MANIFEST, *self.manifest["files"]]]
            self.stamps = stamps(self._paths)
            self._check(folder, thoroughly=self.stamps != trusted)
            columns = [
                StoredColumn(folder / str(k), self.manifest["rows"], **column)
                for k, column in enumerate(self.manifest["columns"])
            ]
            self.tree = _decode_tree(self.manifest["tree"], columns)
        except UNREADABLE as error:
            reason = shorten(error)
            raise DamagedCache(f"The cache in {folder} cannot be opened: {reason}") from error
        self.mapped = MappedFiles(found for column in columns for found in column.maps)

    def is_unchanged(self) -> bool:
        return stamps(self._paths) == self.stamps

    def _check(self, folder: Path, thoroughly: bool) -> None:
        for name, size in self.manifest["files"].items():
            if (found := (folder / name).stat().st_size) != size:
                raise ValueError(f"{name} has {found} bytes, but should have {size}.")
        for name, checksum in self.manifest.get("checksums", {}).items() if thoroughly else ():
            if _file_checksum(folder / name) != checksum:
                raise ValueError(f"{name} has changed since it was written.")


def read_manifest(folder: Path) -> dict[str, Any]:
    """It raises one of UNREADABLE if the manifest is missing or damaged."""
    manifest = json.loads((folder / MANIFEST).read_bytes())
    is_sealed = CACHE.check(manifest["version"], "it") > 1 or "checksum" in manifest
    if is_sealed and manifest["checksum"] != _checksum(manifest):
        raise ValueError(f"{MANIFEST} has changed since it was written.")
    return manifest
