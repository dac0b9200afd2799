"""Opens the table that a command line names."""

import argparse
import csv
from collections.abc import Mapping
from dataclasses import replace

from ortdata._step import some_of
from ortdata.data import MAX_LINE, CsvFile, Options, ParquetFile, TableSource, expand
from ortdata.tabular import Card, note

_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")


class TableArgument:
    """DATA, of which only the header has been read."""

    def __init__(self, arguments: argparse.Namespace, card: Card | None) -> None:
        missing = arguments.missing or (card.missing if card else None)
        # The limit is the process's, so the library leaves it to the program.
        csv.field_size_limit(MAX_LINE)
        self.paths = expand(arguments.data)
        self.options = Options(
            missing=None if missing is None else tuple(missing),
            delimiter=arguments.delimiter,
            decimal=arguments.decimal,
            date_order=arguments.date_order,
            header=arguments.header,
            skip_lines=None if arguments.skip_lines is None else tuple(arguments.skip_lines),
            encoding=arguments.encoding,
            as_flags=True,
        )
        is_parquet = self.paths[0].suffix.lower() in _PARQUET_SUFFIXES
        self._kind = ParquetFile if is_parquet else CsvFile
        first = self._kind(self.paths[0], self.options)
        self.header, self._first_files = first.header, first.files_in_first_row()
        self.ignored = {self.header.find(name).name for name in arguments.ignore}

    def check_gives(self, card: Card, left_out: set[str]) -> None:
        gone = self.header.positions(left_out)
        if needed := [name for name in card.types if gone & self.header.positions([name])]:
            raise ValueError(
                f"The model reads {some_of(needed)}: it cannot be ignored or predicted."
            )

    def names_files(self, column: str) -> bool:
        return self._first_files.issuperset(self.header.find(column).positions)

    def source(
        self, columns: list[str], stated: Mapping[str, str], card: Card | None
    ) -> TableSource:
        """A model's columns get the types that it takes. A cell may give numbers through a file."""
        types = {
            name: "file" if kind == "number" and self.names_files(name) else kind
            for name, kind in (card.types if card else {}).items()
        }
        options = replace(self.options, types=types | dict(stated))
        return TableSource(self._kind, self.paths, options, columns, normalize=True, tell=note)
