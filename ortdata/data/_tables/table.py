"""Chosen columns of one or more files, as arrays whose types never change."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ortdata._disk import stamps
from ortdata._excerpts import quote, shorten
from ortdata.data import _trees
from ortdata.data._sources import images
from ortdata.data._stage import next_chunk_size
from ortdata.data._tables.evidence import Evidence
from ortdata.data._tables.header import Header, HeaderField
from ortdata.data._tables.options import TableOptions
from ortdata.data._tables.reading import Reading
from ortdata.data._tables.survey import read_cells, recorded
from ortdata.data._trees import Column

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class Chunk(NamedTuple):
    """Rows of one file."""

    # The chosen columns, by position in the file.
    columns: dict[int, Any]
    # Each row's line in a text file, or else its number from 1.
    lines: np.ndarray
    # Every column as the file has it, in Arrow's arrays, if that was asked for.
    cells: Sequence[Any] = ()


class TableFile:
    """One file of a table. Its header is known when it opens, and its types after `survey`."""

    path: Path
    header: Header
    place_word = "line"
    delimiter = ","
    # These are known after the survey. The readings are by position.
    n_rows: int
    readings: dict[int, Reading]
    empty_columns: set[int]
    # The attributes that the survey sets.
    survey_results: tuple[str, ...] = ("n_rows", "readings", "empty_columns")

    def __init__(self, path: Path, options: TableOptions) -> None:
        self.path, self.options = path, options
        self._stamp = self._current_stamp()

    @property
    def decimal(self) -> str:
        return "," if any(reading.decimal == "," for reading in self.readings.values()) else "."

    @property
    def file_columns(self) -> list[int]:
        return [position for position, found in self.readings.items() if found.kind == "file"]

    def evidence(self, position: int, stated: Reading | None) -> Evidence:
        name = self.header.names[position]
        return Evidence(f"{self.path}, {self.place_word}", name, stated, self.options)

    def values(self, cells: Any, position: int, lines: np.ndarray) -> np.ndarray:
        """Some cells of a column, under its reading."""
        source, name = f"{self.path}, {self.place_word}", self.header.names[position]
        return read_cells(cells, lines, self.readings[position], source, name)

    def surveyed(self) -> dict[str, Any]:
        """What the survey found, in none of our own classes."""
        found = {name: getattr(self, name) for name in self.survey_results}
        return found | {"readings": {n: tuple(each) for n, each in self.readings.items()}}

    def resume(self, found: dict[str, Any]) -> None:
        """Take what `surveyed` gave, in place of a survey."""
        vars(self).update(found, readings={n: Reading(*r) for n, r in found["readings"].items()})

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around a read: the survey's types and places hold only for the content that it saw."""
        try:
            yield
        finally:
            if self._current_stamp() not in (self._stamp, None):
                raise RuntimeError(f"{self.path} changed while it was being read. Try again.")

    def _current_stamp(self) -> list[int] | None:
        (stamp,) = stamps([self.path])
        # The last item also moves with the file's permissions and links.
        return stamp and stamp[:-1]

    @classmethod
    def survey(
        cls, files: Sequence[Any], positions: list[list[int]], stated: list[Reading | None]
    ) -> list[str]:
        """Settle how to read the columns at each file's `positions`, and give notes to the user."""
        raise NotImplementedError

    def files_in_first_row(self) -> set[int]:
        """The positions at which the first row names a file. It needs no survey."""
        raise NotImplementedError

    def chunks(self, with_cells: bool = False) -> Iterator[Chunk]:
        raise NotImplementedError

    def take(self, rows: np.ndarray) -> Chunk:
        """The rows are distinct, and in rising order."""
        raise NotImplementedError


class TableSlice(NamedTuple):
    """Some rows of a chunk, as the table's keys and their arrays."""

    values: dict[str, Column]
    file: TableFile
    cells: Sequence[Any]
    lines: np.ndarray


def expand(paths: Paths) -> list[Path]:
    """A name is a pattern only if no file has it, since folders have brackets in their names."""
    found: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        name = os.path.expanduser(given)
        matches = [name] if os.path.exists(name) else glob.glob(name, recursive=True)
        # A backslash would sort after the digits and capitals, and so give Windows other rows.
        matches.sort(key=lambda match: match.replace(os.sep, "/"))
        if not matches:
            raise FileNotFoundError(f"There is no file {name}.")
        if others := [match for match in matches if not os.path.isfile(match)]:
            raise ValueError(
                f"{others[0]} is not a regular file. Give a file, or a pattern such as "
                "'folder/*.csv'."
            )
        found += map(Path, matches)
    if not found:
        raise ValueError("No file is given.")
    return found


def chosen_fields(files: Sequence[TableFile]) -> list[dict[str, HeaderField]]:
    """Each file's fields by key: `columns` as the caller spells them, or the first file's names."""
    first, columns = files[0].header, files[0].options.columns
    if other := next((file for file in files if type(file) is not type(files[0])), None):
        raise ValueError(f"{first.path} and {other.path} differ in format. Read them apart.")
    first.positions(files[0].options.types)
    if not (keys := first.data_names if columns is None else columns):
        raise ValueError(f"No column of {first.path} is chosen.")
    fields = [{key: file.header.find(key) for key in keys} for file in files]
    for file, own in zip(files[1:], fields[1:], strict=True):
        for key in (k for k in keys if len(own[k].positions) != len(fields[0][k].positions)):
            raise ValueError(
                f"The vector {quote(key)} differs between {first.path} and {file.path}."
            )
        if columns is None:
            first.positions(n for n in file.header.data_names if n not in file.header.unnamed)
    return fields


class Table:
    """Making one surveys every file, unless `surveyed` has what an earlier survey found of each.

    `notes` is what the user should hear of.
    """

    def __init__(self, files: Sequence[TableFile], surveyed: list[dict[str, Any]] | None) -> None:
        self.files, self._fields, self.notes = files, chosen_fields(files), list[str]()
        self._options, header = files[0].options, files[0].header
        if surveyed:
            for file, found in zip(files, surveyed, strict=True):
                file.resume(found)
        else:
            positions = [[n for f in own.values() for n in f.positions] for own in self._fields]
            types = self._options.types
            stated = {n: types[name] for name in types for n in header.find(name).positions}
            self.notes = files[0].survey(files, positions, [*map(stated.get, positions[0])])
        pairs = list(zip(files, self._fields, strict=True))
        for key in header.unnamed if self._options.columns is None else ():
            if all(own[key].positions[0] in file.empty_columns for file, own in pairs):
                for own in self._fields:
                    del own[key]
        self.has_files = self._options.decode and any(file.file_columns for file in files)

    @property
    def readings(self) -> dict[str, Reading]:
        """How each key's column is read, as far as the files agree."""
        pairs = list(zip(self.files, self._fields, strict=True))
        return {
            key: recorded(file.readings[n] for file, own in pairs for n in own[key].positions)
            for key in self._fields[0]
        }

    def blocks(self, with_cells: bool = False) -> Iterator[TableSlice]:
        """Every row in order, a few megabytes at a time."""
        size = 1
        for number, file in enumerate(self.files):
            for chunk in _checked_chunks(file, with_cells):
                start = 0
                while start < len(chunk.lines):
                    rows = slice(start, start + size if self.has_files else len(chunk.lines))
                    values = self._values(number, chunk, rows)
                    cells = [column[rows] for column in chunk.cells]
                    yield TableSlice(values, file, cells, chunk.lines[rows])
                    start, size = rows.stop, next_chunk_size(tuple(values.values()), size)

    def take(self, number: int, rows: np.ndarray) -> dict[str, Column]:
        """Rows of one file, in any order."""
        is_rising = bool((np.diff(rows) > 0).all())
        distinct, places = (rows, rows) if is_rising else np.unique(rows, return_inverse=True)
        with self.files[number].unchanged():
            chunk = self.files[number].take(distinct)
        values = self._values(number, chunk, slice(None))
        if is_rising:
            return values
        return {key: _trees.take_column(column, places) for key, column in values.items()}

    def named_files(self) -> list[Path]:
        """The files that cells name."""
        return [
            _locate(file, cell)
            for file in (self.files if self.has_files else ())
            for chunk in file.chunks()
            for position in file.file_columns
            for cell in chunk.columns[position]
        ]

    def _values(self, number: int, chunk: Chunk, rows: slice) -> dict[str, Column]:
        file, values = self.files[number], {}
        for key, field in self._fields[number].items():
            parts = [self._column(file, chunk, position, rows) for position in field.positions]
            if field.is_vector and len({np.asarray(p[:1]).dtype.kind in "biuf" for p in parts}) > 1:
                raise ValueError(
                    f"The vector {quote(key)} of {file.path} mixes numbers with others."
                )
            values[key] = _side_by_side(parts) if field.is_vector else parts[0]
        return values

    def _column(self, file: TableFile, chunk: Chunk, position: int, rows: slice) -> Column:
        column = chunk.columns[position][rows]
        if isinstance(column, list):
            return _trees.stack_column(column)
        if file.readings[position].kind != "file":
            return column if column.flags.writeable else column.copy()
        if not self._options.decode:
            return np.array([cell and str(_locate(file, cell)) for cell in column], object)
        arrays = []
        for line, cell in zip(chunk.lines[rows], column, strict=True):
            try:
                arrays.append(images.decode(_locate(file, cell), self._options.normalize))
            except (FileNotFoundError, ValueError) as error:
                name = file.header.names[position]
                is_absent = isinstance(error, FileNotFoundError)
                reason = f"there is no file {quote(cell)}" if is_absent else shorten(error)
                raise type(error)(
                    f"{file.path}, {file.place_word} {line}, column {quote(name)}: "
                    f"{reason if cell else 'the cell is empty'}. Paths start from the table's "
                    f"folder. To read the column as text, give "
                    f"{file.options.hint('types', {shorten(name): 'text'})}."
                ) from error
        return _trees.stack_column(arrays)


def _checked_chunks(file: TableFile, with_cells: bool) -> Iterator[Chunk]:
    chunks = file.chunks(with_cells)
    while True:
        with file.unchanged():
            chunk = next(chunks, None)
        if chunk is None:
            return
        yield chunk


def _locate(file: TableFile, cell: str) -> Path:
    return file.path.absolute().parent / cell.replace("\\", "/")


def _side_by_side(parts: list[Column]) -> Column:
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.stack(parts, axis=1)
    return [np.stack(row) for row in zip(*parts, strict=True)]
