"""Reads tables: CSV, JSON Lines, Parquet, Feather and `.npy` files."""

from ortdata.data._tables.binary import ParquetFile
from ortdata.data._tables.csv import CsvFile
from ortdata.data._tables.formats import open_table
from ortdata.data._tables.header import Header, loosely
from ortdata.data._tables.options import Options
from ortdata.data._tables.source import TableSource, read_csv, read_parquet, read_table
from ortdata.data._tables.spelling import NA_WORDS, NUMBERS, is_gap, spelling_of
from ortdata.data._tables.table import Table, TableFile, TableSlice, expand
from ortdata.data._tables.text import MAX_LINE

__all__ = [
    "MAX_LINE",
    "NA_WORDS",
    "NUMBERS",
    "CsvFile",
    "Header",
    "Options",
    "ParquetFile",
    "Table",
    "TableFile",
    "TableSlice",
    "TableSource",
    "expand",
    "is_gap",
    "loosely",
    "open_table",
    "read_csv",
    "read_parquet",
    "read_table",
    "spelling_of",
]
