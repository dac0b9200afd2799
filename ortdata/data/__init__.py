"""Nested containers of arrays, and a lazy pipeline from files to batches."""

from ortdata.data._caching.stages import DiskCache
from ortdata.data._container import Container
from ortdata.data._dataset import Dataset, stage_of
from ortdata.data._sources.hdf5 import read_hdf5
from ortdata.data._sources.sequences import read_sequences
from ortdata.data._splits import Splits, interleave
from ortdata.data._stage import next_chunk_size
from ortdata.data._tables.csv import CsvFile
from ortdata.data._tables.formats import open_table
from ortdata.data._tables.header import Header, loosely
from ortdata.data._tables.options import Options
from ortdata.data._tables.parquet import ParquetFile
from ortdata.data._tables.records import MAX_LINE
from ortdata.data._tables.source import TableSource, read_csv, read_parquet
from ortdata.data._tables.spelling import NUMBERS, spelling_of
from ortdata.data._tables.table import Table, TableFile, TableSlice, expand
from ortdata.data._trees import Column, take_column

__all__ = [
    "Container",
    "Dataset",
    "Splits",
    "interleave",
    "read_csv",
    "read_hdf5",
    "read_parquet",
    "read_sequences",
]
