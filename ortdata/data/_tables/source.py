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
from ortdata.data._tables.table import Paths, Table, TableFile, chosen_fields, expand
from ortdata.data._tables.text import DECOMPRESSORS
from ortdata.data._trees import Tree

# It rises whenever what a survey finds changes. The results of another are not used.
_SURVEY_VERSION = 3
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
    notation = missing, delimiter, decimal, date_order, header, skip_lines, encoding
    return _read(path, TableOptions(columns, types, *notation, decode, normalize))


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
    return _read(path, TableOptions(columns, types, decode=decode, normalize=normalize), True)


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


def _read(path: Paths, options: TableOptions, is_parquet: bool = False) -> Dataset:
    source = TableSource([found.absolute() for found in expand(path)], options, is_parquet)
    # A header that cannot be read, or that lacks a column, is refused at once.
    chosen_fields(source.files)
    return Dataset(source)


class TableSource(Source, kind="table"):
    """The rows of a table's files. `survey` is a stored one, and `tell` gets each note."""

    def __init__(
        self,
        paths: list[Path],
        options: TableOptions,
        is_parquet: bool = False,
        survey: dict[str, Any] | None = None,
        tell: Callable[[str], None] = lambda note: warnings.warn(note, stacklevel=1),
    ) -> None:
        self.paths, self.options, self.is_parquet, self.tell = paths, options, is_parquet, tell
        self._stamps, self._survey = stamps(paths), survey

    @cached_property
    def files(self) -> list[TableFile]:
        opener = ParquetFile if self.is_parquet else open_table
        return [opener(path, self.options) for path in self.paths]

    @cached_property
    def table(self) -> Table:
        """Asking for it reads every file through, unless the survey at hand is of these files."""
        survey, key = self._survey or {}, {"version": _SURVEY_VERSION, "stamps": self._stamps}
        table = Table(self.files, survey["files"] if key.items() <= survey.items() else None)
        self._survey = key | {"files": [file.surveyed() for file in self.files]}
        return table

    def arguments(self) -> dict[str, Any]:
        """With the survey, so that a worker need not read the files through again."""
        types = {name: reading._asdict() for name, reading in self.options.types.items()}
        stored = {"options": vars(self.options) | {"types": types}, "survey": self._survey}
        return {"paths": self.paths, "is_parquet": self.is_parquet, **stored}

    @classmethod
    def restore(cls, options: dict[str, Any], **others: Any) -> Self:
        return cls(options=TableOptions(**options), **others)

    def count(self) -> int:
        return sum(self.file_sizes())

    def file_sizes(self) -> list[int]:
        while self.table.notes:
            self.tell(self.table.notes.pop(0))
        return [file.n_rows for file in self.files]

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
        is_stated = Reading("file") in self.options.types.values()
        may_name_files = is_stated or any(file.files_in_first_row() for file in self.files)
        named = self.table.named_files() if may_name_files else []
        folders = [] if self.options.decode else [str(p.absolute().parent) for p in self.paths]
        return type(self.files[0]).__name__, self.paths, named, folders, asdict(self.options)

    def prepare(self) -> None:
        if (current := stamps(self.paths)) != self._stamps and None not in current:
            fresh = TableSource(self.paths, self.options, self.is_parquet, tell=self.tell)
            if "length" in vars(self):
                self.require_same_length(fresh.length, ", ".join(map(str, self.paths)))
            self.__dict__ = vars(fresh)
