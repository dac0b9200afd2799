"""Tables as sources of a Dataset."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ortdata._disk import stamps
from ortdata.data import _trees
from ortdata.data._container import Container
from ortdata.data._dataset import Dataset
from ortdata.data._stage import Source, offsets
from ortdata.data._tables.binary import ParquetFile
from ortdata.data._tables.formats import open_table
from ortdata.data._tables.options import Options
from ortdata.data._tables.table import Paths, Table, TableFile, expand
from ortdata.data._trees import Tree

# It rises whenever the readers' attributes change.
_READER_VERSION = 2


def read_csv(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, str] | None = None,
    missing: Iterable[str] | None = None,
    delimiter: str | None = None,
    decimal: Literal[".", ","] | None = None,
    date_order: Literal["dmy", "mdy"] | None = None,
    header: int | None = None,
    skip_lines: Iterable[int] | None = None,
    encoding: str = "utf-8-sig",
    decode: bool = True,
    normalize: bool = False,
) -> Dataset:
    """A Dataset with a Container for each row of delimited text files, read in chunks.

    The first use reads the files through once, to give each column one type: int64, float64,
    bool, datetime64 or text. ``x:label`` is named ``x``, ``x__0, x__1`` make the vector ``x``, and
    ``#name`` is left out. Cells that name images or ``.npy`` files, from the table's folder, are
    replaced by their arrays. What a file leaves ambiguous raises ValueError, and a line that is
    left out gives a warning.

    Parameters
    ----------
    path : path, glob pattern, or list of those
        The files need the same columns, in any order. They may be compressed, as ``.gz``,
        ``.bz2``, ``.xz``, ``.zst`` or ``.zip``.
    columns : list of str, optional
        Read only these, under these names. Letter case and spaces need not match the file's.
    types : mapping from column to {"number", "text", "date", "file"}, optional
    missing : list of str, optional
        The spellings of a missing value, in place of NA, null and the like. An empty cell is
        always one. It is read as NaN, NaT or ``""``.
    delimiter : str, optional
        By default a comma, semicolon, tab or bar, as the first lines show.
    decimal : {".", ","}, optional
        The decimal mark. The other of the two then separates thousands.
    date_order : {"dmy", "mdy"}, optional
        How to read a date such as 01/02/2024.
    header : int, optional
        The line of the columns' names, from 1, or 0 to name them ``column_1`` and so on.
    skip_lines : list of int, optional
        Lines to leave out, from 1. By default, only a last row of totals is.
    encoding : str, default "utf-8-sig"
    decode : bool, default True
        If False, a file's absolute path is given in place of its array.
    normalize : bool, default False
        Give images as float32 in [0, 1].
    """
    options = Options(
        types=dict(types or {}),
        missing=None if missing is None else tuple(map(str, _listed(missing))),
        delimiter=delimiter,
        decimal=decimal,
        date_order=date_order,
        header=header,
        skip_lines=None if skip_lines is None else tuple(skip_lines),
        encoding=encoding,
    )
    return _read(open_table, path, options, columns, decode, normalize)


def read_parquet(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, str] | None = None,
    decode: bool = True,
    normalize: bool = False,
) -> Dataset:
    """A Dataset with a Container for each row of Parquet files, read on demand.

    Columns keep their types, but integers and booleans with a null anywhere are float64. A list
    is an array, and a struct's member is named ``struct.member``. The parameters, and the
    conventions for names and for cells that name files, are those of `read_csv`.
    """
    return _read(ParquetFile, path, Options(dict(types or {})), columns, decode, normalize)


def read_table(path: Paths, **options: Any) -> Dataset:
    """A Dataset with a Container for each row of files of any kind, which their suffix tells.

    ``.parquet``, ``.feather``, ``.jsonl`` and ``.npy`` files give what `read_parquet` does, and any
    other is read as CSV. JSON's strings are read as a CSV file's cells are. A matrix's columns are
    named ``column_1``, ``column_2`` and so on.

    Parameters
    ----------
    path : path, glob pattern, or list of those
    **options
        Those of `read_csv`.
    """
    return read_csv(path, **options)


def _read(
    kind: Callable[[Path, Options], TableFile],
    path: Paths,
    options: Options,
    columns: Sequence[str] | None,
    decode: bool,
    normalize: bool,
) -> Dataset:
    paths = [found.absolute() for found in expand(path)]
    chosen = None if columns is None else _listed(columns)
    return Dataset(TableSource(kind, paths, options, chosen, decode, normalize))


def _listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _warn(note: str) -> None:
    warnings.warn(note, stacklevel=1)


class TableSource(Source):
    """The rows of a table's files. `kind` opens one, and `tell` is given each note."""

    _is_surveyed: bool

    def __init__(
        self,
        kind: Callable[[Path, Options], TableFile],
        paths: list[Path],
        options: Options,
        columns: list[str] | None,
        decode: bool = True,
        normalize: bool = False,
        tell: Callable[[str], None] = _warn,
    ) -> None:
        self.kind, self.paths, self.options, self.tell = kind, paths, options, tell
        self.choices = (columns, decode, normalize)
        self._open()

    def count(self) -> int:
        return sum(self.file_sizes())

    def file_sizes(self) -> list[int]:
        if not self._is_surveyed:
            for note in self.table.notes:
                self.tell(note)
            self._is_surveyed = True
        return self.table.sizes

    def rows(self, indices: np.ndarray) -> Tree:
        starts = offsets(self.file_sizes())
        files = np.searchsorted(starts, indices, side="right") - 1
        return _trees.gather(
            files, lambda file, at: Container(self.table.take(file, indices[at] - starts[file]))
        )

    def chunks(self, epoch: int) -> Iterator[Tree]:
        self.file_sizes()
        return (Container(block.values) for block in self.table.blocks())

    def fingerprint(self) -> object:
        # Only a table that names files has to be read to know whether its cache is current.
        self.prepare()
        named = self.table.named_files() if self._may_name_files() else []
        folders = [] if self.choices[1] else [str(path.absolute().parent) for path in self.paths]
        kind = type(self.table.files[0]).__name__
        return kind, self.paths, named, folders, astuple(self.options), self.choices

    def prepare(self) -> None:
        if (current := stamps(self.paths)) != self._stamps and None not in current:
            stale = vars(self).copy()
            try:
                self._open()
                if "length" in stale:
                    self.require_same_length(self.count(), ", ".join(map(str, self.paths)))
            except ValueError:
                vars(self).update(stale)
                raise

    @cached_property
    def table(self) -> Table:
        return Table([self.kind(path, self.options) for path in self.paths], *self.choices)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader_version": _READER_VERSION}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        # What other readers found out about the files is found out again.
        if stored.pop("_reader_version", 1) != _READER_VERSION:
            stored.pop("table", None)
        vars(self).update(stored)

    def _open(self) -> None:
        self._stamps, self._is_surveyed = stamps(self.paths), False
        vars(self).pop("table", None)
        _ = self.table

    def _may_name_files(self) -> bool:
        is_stated = "file" in self.options.types.values()
        return is_stated or any(file.files_in_first_row() for file in self.table.files)
