"""Picks the reader for a table's file."""

from pathlib import Path

from ortdata.data._tables.binary import FeatherFile, NpyFile, ParquetFile
from ortdata.data._tables.csv import CsvFile
from ortdata.data._tables.json_lines import JsonLinesFile
from ortdata.data._tables.options import TableOptions
from ortdata.data._tables.table import TableFile
from ortdata.data._tables.text import DECOMPRESSORS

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


def open_table(path: Path, options: TableOptions) -> TableFile:
    """A file of any supported kind, by its suffix. Its header is known, but not yet its types."""
    is_compressed = path.suffix.lower() in DECOMPRESSORS
    suffix = Path(path.stem if is_compressed else path).suffix.lower()
    if suffix in _NOT_TABLES:
        raise ValueError(f"{path} is not a text file. Unpack it, or save it as CSV.")
    return _BY_SUFFIX.get(suffix, CsvFile)(path, options)
