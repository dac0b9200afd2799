"""Reads tables: CSV, JSON Lines, Parquet, Feather and `.npy` files."""

from ortdata._migrations.dataset import TABLE_NAMES, supply_old_names
from ortdata.data._tables.header import Header, loosely
from ortdata.data._tables.options import TableOptions
from ortdata.data._tables.reading import Reading
from ortdata.data._tables.source import TableSource, open_table, read_csv, read_parquet, read_table
from ortdata.data._tables.spelling import MISSING_WORDS, NA_WORDS, is_number
from ortdata.data._tables.survey import read_column, read_columns
from ortdata.data._tables.table import Table, TableSlice, expand

supply_old_names(TABLE_NAMES)
