"""Rows of arrays in memory or in `.npy` files."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ortdata._disk import stamps
from ortdata._excerpts import quote_some
from ortdata._system import PortablePath, mapping_files
from ortdata.data import _trees
from ortdata.data._container import Container
from ortdata.data._stage import Source
from ortdata.data._trees import Column, Tree
from ortdata.loader import MappedFiles


class Arrays(Source):
    """Holds a block, never writes to it, and hands out copies."""

    def __init__(self, block: Tree) -> None:
        self.columns, self.structure = _trees.flatten(block)

    def count(self) -> int:
        return len(self.columns[0])

    def rows(self, indices: np.ndarray) -> Tree:
        return self.structure.unflatten([_trees.take_column(c, indices) for c in self.columns])

    def whole(self, epoch: int) -> Tree:
        return self.structure.unflatten(self.columns)

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return _trees.row_sizes(self.whole(epoch))[indices]

    def contents(self) -> object:
        return self.whole(0)


class ArraySource(Arrays, kind="arrays"):
    """What a user gave: any leaf may be the path of a `.npy` file, which is memory-mapped."""

    def __init__(self, data: Any) -> None:
        self.data = _as_given(data)
        self.paths = [leaf for leaf in _trees.flatten(self.data)[0] if isinstance(leaf, Path)]
        self.stamps = stamps(self.paths)
        super().__init__(_trees.map_leaves(_open, self.data))
        if not self.columns:
            raise ValueError("from_arrays was given no arrays.")
        self.length = _trees.n_rows(self.whole(0))
        self._note_maps()

    def rows(self, indices: np.ndarray) -> Tree:
        self._mapped.check_whole()
        return super().rows(indices)

    def prepare(self) -> None:
        # Reading past the end of a mapped file that has been cut short kills the process.
        if (current := stamps(self.paths)) != self.stamps and None not in current:
            block = _trees.map_leaves(_open, self.data)
            self.require_same_length(_trees.n_rows(block), ", ".join(map(str, self.paths)))
            self.columns, self.stamps = _trees.flatten(block)[0], current
            self._note_maps()

    def contents(self) -> object:
        return self.data

    def _note_maps(self) -> None:
        self._mapped = MappedFiles(c for c in self.columns if isinstance(c, np.ndarray))


def _as_given(data: Any) -> Tree:
    if type(data) is tuple:
        return tuple(map(_as_given, data))
    if (columns := _table_columns(data)) is not None:
        counts = Counter(name for name, _ in columns)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ValueError(
                f"Each column needs a name of its own, but several are {quote_some(repeated)}."
            )
        data = dict(columns)
    if isinstance(data, Mapping):
        return Container(data).map(lambda value, _: _as_column(value))
    return _as_column(data)


def _table_columns(data: Any) -> list[tuple[str, Any]] | None:
    """The names and columns of a pandas, polars or Arrow table."""
    if hasattr(data, "columns") and hasattr(data, "items"):
        return [(str(name), column) for name, column in data.items()]
    if hasattr(type(data), "schema") and hasattr(data, "__arrow_c_stream__"):
        from ortdata.data._arrow import columns_of

        return columns_of(data)
    return None


def _as_column(value: Any) -> Column | Path:
    if isinstance(value, str | os.PathLike):
        return PortablePath(value).absolute()
    if isinstance(value, list | tuple):
        return _trees.stack_column(value)
    array = _trees.as_array(value)
    if array.dtype == object and array.ndim == 1 and array.size and np.ndim(array[0]):
        return _trees.stack_column(list(array))
    return array


def _open(leaf: Column | Path) -> Column:
    if not isinstance(leaf, Path):
        return leaf
    try:
        with mapping_files():
            return np.asarray(np.lib.format.open_memmap(leaf, mode="r"))
    except ValueError as error:
        raise ValueError(f"{leaf} cannot be mapped as a .npy file of numbers: {error}") from error
