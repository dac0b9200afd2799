"""An HDF5 file as a source."""

import os
import threading
from pathlib import Path
from typing import Any

import numpy as np

from ortdata._disk import stamps
from ortdata.data import _trees
from ortdata.data._container import from_chains
from ortdata.data._dataset import Dataset
from ortdata.data._sources import hdf5_files
from ortdata.data._stage import CHUNK_BYTES, Source
from ortdata.data._trees import Column, Tree

# Reading this much more for each row wanted is cheaper than picking rows one by one.
_SPARE_BYTES_PER_ROW = 2**13


def read_hdf5(path: str | os.PathLike[str]) -> Dataset:
    """A Dataset of Containers that reads an HDF5 file's rows on demand.

    Groups become branches. All datasets need the same number of rows; scalar ones are left out.
    The file is open from the first read until `Dataset.close`.
    """
    return Dataset(Hdf5Source(Path(path).absolute()))


class Hdf5Source(Source, kind="hdf5"):
    """Rows of a file that is opened at the first read, and again if it has changed."""

    def __init__(self, path: Path, length: int | None = None) -> None:
        self.path, self.paths = path, [path]
        self.length = hdf5_files.size(path)[0] if length is None else length
        self._lock = threading.RLock()
        self._file: Any = None
        self._stamp = stamps([path])

    def rows(self, indices: np.ndarray) -> Tree:
        with self._lock:
            if self._file is None:
                self._open()
            return from_chains((chain, _take(data, indices)) for chain, data in self._data.items())

    def fingerprint(self) -> object:
        with hdf5_files.open_file(self.path) as file:
            has_all_rows = not hdf5_files.stored_outside(file)
        return self.path if has_all_rows else self.chunks(0)

    def prepare(self) -> None:
        if stamps([self.path]) not in (self._stamp, [None]):
            self.close()

    def close(self) -> None:
        with self._lock:
            if self._file is not None:
                self._file.close()
                self._file = None

    def _open(self) -> None:
        self._stamp = stamps([self.path])
        self._file = hdf5_files.open_file(self.path)
        try:
            self._data, n_rows = hdf5_files.datasets(self._file)
            self.require_same_length(n_rows, self.path)
        except ValueError:
            self.close()
            raise


def _take(dataset: Any, indices: np.ndarray) -> Column:
    """h5py picks rows only in rising order, once each."""
    first, last = int(indices.min()), int(indices.max())
    spare_bytes = (last + 1 - first - len(indices)) * hdf5_files.row_bytes(dataset)
    limit = 0 if dataset.dtype == object else min(len(indices) * _SPARE_BYTES_PER_ROW, CHUNK_BYTES)
    if spare_bytes <= limit:
        block, places = hdf5_files.read_rows(dataset, slice(first, last + 1)), indices - first
    else:
        rows, places = np.unique(indices, return_inverse=True)
        block = hdf5_files.read_rows(dataset, rows)
    return _trees.take_column(block, places)
