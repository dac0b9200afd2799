"""Tables as sources of a Dataset."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from ortdata._disk import stamps
from ortdata.data import _trees
from ortdata.data._container import Container
from ortdata.data._dataset import Dataset
from ortdata.data._stage import Source, offsets
from ortdata.data._tables.binary import FeatherFile, NpyFile, ParquetFile
from ortdata.data._tables.csv import CsvFile
from ortdata.data._tables.json_lines import JsonLinesFile
from ortdata.data._tables.options import TableOptions
from ortdata.data._tables.reading import Reading
from ortdata.data._tables.table import Paths, Table, TableFile, expand
from ortdata.data._tables.text import DECOMPRESSORS
from ortdata.data._trees import Tree

# It rises whenever what a survey finds changes. The results of another are not used.
_SURVEY_VERSION = 3
_CHOICES = ("columns", "decode", "normalize")
_BY_SUFFIX: dict[str, type[TableFile]] = {
    **dict.fromkeys([".parquet", ".parq", ".pq"], ParquetFile),
    **dict.fromkeys([".feather", ".arrow", ".ipc"], FeatherFile),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], JsonLinesFile),
    ".npy": NpyFile,
}
_NOT_TABLES = (
    *(".xlsx", ".xls", ".ods", ".numbers", ".npz", ".tar", ".tgz", ".7z", ".rar"),
    *(".pkl", ".pickle", ".h5", ".hdf5", ".orc", ".sqlite", ".db"),
)


def read_csv(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, str] | None = None,
    missing: Iterable[str] | None = None,
    delimiter: str | None = None,
    decimal: Literal[".", ","] | None = None,
    date_order: Literal["dmy", "mdy", "ymd"] | None = None,
    header: int | None = None,
    skip_lines: Iterable[int] | None = None,
    encoding: str = "utf-8-sig",
    decode: bool = True,
    normalize: bool = False,
) -> Dataset:
    """A Dataset with a Container for each row of delimited text files, read in chunks.

    The first use reads the files through once, to give each column one type: int64, float64,
    bool, datetime64 or text. ``x:label`` is named ``x``, ``x__0, x__1`` make the vector ``x``, and
    beside those ``#name`` is left out. Cells that name images or ``.npy`` files, from the table's
    folder, are replaced by their arrays. What a file leaves ambiguous raises ValueError, and a
    title or a row of sums that is left out gives a warning.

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
    date_order : {"dmy", "mdy", "ymd"}, optional
        How to read a date such as 01/02/2024 or 24/01/31.
    header : int, optional
        The line of the columns' names, from 1, or 0 to name them ``column_1`` and so on.
    skip_lines : list of int, optional
        Lines to leave out, from 1. By default, only a last row of sums is.
    encoding : str, default "utf-8-sig"
    decode : bool, default True
        If False, a file's absolute path is given in place of its array.
    normalize : bool, default False
        Give images as float32 in [0, 1].
    """
    options = TableOptions(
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
    return _read(ParquetFile, path, TableOptions(dict(types or {})), columns, decode, normalize)


def read_table(path: Paths, **options: Any) -> Dataset:
    """A Dataset with a Container for each row of files of any kind, which their suffix tells.

    ``.parquet``, ``.feather``, ``.jsonl`` and ``.npy`` files give what `read_parquet` does, and any
    other is read as CSV. JSON's strings may be numbers or dates, as a CSV file's cells may. A
    matrix's columns are named ``column_1``, ``column_2`` and so on.

    Parameters
    ----------
    path : path, glob pattern, or list of those
    **options
        Those of `read_csv`.
    """
    return read_csv(path, **options)


def open_table(path: Path, options: TableOptions) -> TableFile:
    """A file of any supported kind, by its suffix. Its header is known, but not yet its types."""
    is_compressed = path.suffix.lower() in DECOMPRESSORS
    suffix = Path(path.stem if is_compressed else path).suffix.lower()
    if suffix in _NOT_TABLES:
        raise ValueError(f"{path} is not a text file. Unpack it, or save it as CSV.")
    return _BY_SUFFIX.get(suffix, CsvFile)(path, options)


def _read(
    kind: Callable[[Path, TableOptions], TableFile],
    path: Paths,
    options: TableOptions,
    columns: Sequence[str] | None,
    decode: bool,
    normalize: bool,
) -> Dataset:
    paths = [found.absolute() for found in expand(path)]
    chosen = None if columns is None else _listed(columns)
    source = TableSource(kind, paths, options, chosen, decode, normalize)
    # A header that cannot be read, or that lacks a column, is refused at once.
    _ = source.table
    return Dataset(source)


def _listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _warn(note: str) -> None:
    warnings.warn(note, stacklevel=1)


class TableSource(Source, kind="table"):
    """The rows of a table's files. `kind` opens one, and `tell` is given each note."""

    def __init__(
        self,
        kind: Callable[[Path, TableOptions], TableFile],
        paths: list[Path],
        options: TableOptions,
        columns: list[str] | None,
        decode: bool = True,
        normalize: bool = False,
        tell: Callable[[str], None] = _warn,
    ) -> None:
        self._opener, self.paths, self.options, self.tell = kind, paths, options, tell
        self.choices: dict[str, Any] = dict(
            zip(_CHOICES, (columns, decode, normalize), strict=True)
        )
        self._stamps, self._is_surveyed = stamps(paths), False
        self._stored_survey: dict[str, Any] | None = None

    def arguments(self) -> dict[str, Any]:
        """With what the survey found, so that a worker need not read the files through again."""
        options = vars(self.options) | self.choices
        options["types"] = {
            name: kind if isinstance(kind, str) else kind._asdict()
            for name, kind in self.options.types.items()
        }
        survey = self._stored_survey
        if self._is_surveyed:
            files = [file.surveyed() for file in self.table.files]
            survey = {"version": _SURVEY_VERSION, "stamps": self._stamps, "files": files}
        is_parquet = self._opener is ParquetFile
        return {"paths": self.paths, "is_parquet": is_parquet, "options": options, "survey": survey}

    @classmethod
    def restore(
        cls, paths: list[Path], is_parquet: bool, options: dict[str, Any], survey: Any = None
    ) -> Self:
        given = {name: value for name, value in options.items() if name not in _CHOICES}
        given["types"] = {
            name: kind if isinstance(kind, str) else Reading(**kind)
            for name, kind in options["types"].items()
        }
        opener = ParquetFile if is_parquet else open_table
        source = cls(opener, paths, TableOptions(**given), *(options[name] for name in _CHOICES))
        source._stored_survey = survey
        return source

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
        folders = [] if self.choices["decode"] else [str(p.absolute().parent) for p in self.paths]
        kind = type(self.table.files[0]).__name__
        return kind, self.paths, named, folders, asdict(self.options), self.choices

    def prepare(self) -> None:
        if (current := stamps(self.paths)) != self._stamps and None not in current:
            stale = vars(self).copy()
            self._stamps, self._is_surveyed = current, False
            try:
                self.table = self._open()
                if "length" in stale:
                    self.require_same_length(self.count(), ", ".join(map(str, self.paths)))
            except ValueError:
                vars(self).update(stale)
                raise

    @cached_property
    def table(self) -> Table:
        return self._open()

    def _open(self) -> Table:
        files, survey = [self._opener(p, self.options) for p in self.paths], self._stored_survey
        if survey and (survey["version"], survey["stamps"]) == (_SURVEY_VERSION, self._stamps):
            for file, found in zip(files, survey["files"], strict=True):
                file.resume(found)
        return Table(files, *self.choices.values())

    def _may_name_files(self) -> bool:
        is_stated = any(kind in ("file", Reading("file")) for kind in self.options.types.values())
        return is_stated or any(file.files_in_first_row() for file in self.table.files)
