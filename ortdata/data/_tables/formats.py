"""Picks the reader for a table's file."""

from pathlib import Path

from ortdata.data._tables.csv import CsvFile
from ortdata.data._tables.options import Options
from ortdata.data._tables.parquet import ParquetFile
from ortdata.data._tables.table import TableFile

_BY_SUFFIX: dict[str, type[TableFile]] = dict.fromkeys([".parquet", ".parq", ".pq"], ParquetFile)


def open_table(path: Path, options: Options) -> TableFile:
    """A file of any supported kind, by its suffix, of which only the header has been read."""
    return _BY_SUFFIX.get(path.suffix.lower(), CsvFile)(path, options)
