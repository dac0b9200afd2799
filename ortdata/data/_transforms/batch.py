"""Stages that group elements, or take groups apart."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ortdata.data import _trees
from ortdata.data._container import Container, set_beside
from ortdata.data._stage import Stage, Transform, id_ranges, offsets, require_finite
from ortdata.data._transforms.map import as_container
from ortdata.data._trees import Column, Tree


class Batch(Transform, kind="batch"):
    """Stacks consecutive elements, and pads them on request."""

    def __init__(self, parent: Stage, size: int, drop_remainder: bool, pad: Any) -> None:
        super().__init__(parent)
        self.size, self.drop_remainder, self.pad = size, drop_remainder, pad
        self.batch_depth += 1

    def count(self) -> int:
        full, rest = divmod(self.parent.length, self.size)
        return full + (rest > 0 and not self.drop_remainder)

    def get(self, index: int, epoch: int) -> Tree:
        block = self.parent.read(self._members(index), epoch)
        if self.pad is not None:
            block = _padded(as_container(block, "batch(pad=...)"), self.pad)
        require_regular(block, "Pad them with batch(size, pad=0), or map them to one shape.")
        return block

    def read(self, indices: np.ndarray, epoch: int) -> Tree:
        return _trees.stack([self.get(index, epoch) for index in indices.tolist()])

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        if self.endless:
            return np.full(len(indices), self.size)
        return np.minimum(self.size, self.parent.length - indices * self.size)

    def ids(self, indices: np.ndarray, epoch: int) -> Column:
        members = map(self._members, indices.tolist())
        return _trees.stack_column([self.parent.ids(rows, epoch) for rows in members])

    def describe(self) -> str:
        dropping = ", drop_remainder=True" if self.drop_remainder else ""
        return f"{self.parent.describe()}.batch({self.size}{dropping})"

    def _members(self, index: int) -> np.ndarray:
        start = index * self.size
        stop = start + self.size
        return np.arange(start, stop if self.endless else min(stop, self.parent.length))


def require_regular(block: Tree, advice: str) -> None:
    if list in map(type, _trees.flatten(block)[0]):
        name, column = next(pair for pair in _trees.named_leaves(block) if type(pair[1]) is list)
        shapes = list(dict.fromkeys(Container(row=row).shape["row"] for row in column))
        raise ValueError(f"The rows of {name!r} differ in shape: {shapes[:4]}. {advice}")


def _padded(block: Container, pad: Any) -> Container:
    """The keys of the result do not depend on whether this batch happens to be ragged."""
    if not isinstance(pad, Mapping):
        pad = {
            chain: pad for chain, rows in block.flat() if isinstance(rows, list) or rows.ndim > 1
        }
    for chain, fill in pad.items():
        if f"{chain}_mask" in block:
            raise ValueError(f"The mask of {chain!r} needs the key '{chain}_mask', which is taken.")
        block[chain], mask = _pad_column(block[chain], fill, chain)
        set_beside(block, chain, "_mask", mask)
    return block


def _pad_column(column: Any, fill: Any, chain: str) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(column, Container) or np.ndim(column[0]) == 0:
        raise ValueError(f"pad names {chain!r}, which has no axis to pad.")
    lengths = np.array([len(row) for row in column])
    # An empty list has no dtype or further axes of its own.
    rows = [row for row in column if len(row)] or [column[0]]
    if len({row.shape[1:] for row in rows}) > 1:
        raise ValueError(
            f"Only the first axis of {chain!r} is padded, but its rows differ along others: "
            f"{list(dict.fromkeys(row.shape for row in rows))[:4]}. Map them to one size."
        )
    values = np.concatenate(rows)
    if values.dtype.kind in "iub" and not _is_whole_value_of(fill, values.dtype):
        raise ValueError(f"pad is {fill!r}, which {chain!r} of type {values.dtype} cannot hold.")
    if values.dtype.kind in "US":
        values = values.astype(np.result_type(values, np.array(fill, values.dtype.kind)))
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.full((*mask.shape, *values.shape[1:]), fill, values.dtype)
    padded[mask] = values
    return padded, mask


def _is_whole_value_of(value: Any, dtype: np.dtype) -> bool:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return not isinstance(value, str) and low <= value <= high and value == int(value)


class Unbatch(Transform, kind="unbatch"):
    """Makes an element of each row of each of the parent's elements."""

    def __init__(self, parent: Stage) -> None:
        require_finite(parent, "unbatch")
        super().__init__(parent)
        self.batch_depth = max(0, parent.batch_depth - 1)
        self._latest: tuple[tuple[int, int] | None, Tree] = (None, None)

    def count(self) -> int:
        return int(self._starts(0)[-1])

    def read(self, indices: np.ndarray, epoch: int) -> Tree:
        return self._gather(indices, epoch, self._element)

    def ids(self, indices: np.ndarray, epoch: int) -> Column:
        return self._gather(indices, epoch, self._ids_of)

    def describe(self) -> str:
        return f"{self.parent.describe()}.unbatch()"

    def _gather(self, indices: np.ndarray, epoch: int, fetch: Any) -> Tree:
        starts = self._starts(epoch)
        if starts[-1] != self.length:
            raise ValueError(
                f"unbatch() found {self.length} rows in the first epoch and {starts[-1]} in a "
                "later one, but a Dataset has one length. Keep the number of rows the same."
            )
        elements = np.searchsorted(starts, indices, side="right") - 1

        def rows_of(element: int, chosen: np.ndarray) -> Tree:
            whole = fetch(element, int(starts[element + 1] - starts[element]), epoch)
            return _trees.take(whole, indices[chosen] - starts[element])

        return _trees.gather(elements, rows_of)

    def _element(self, index: int, size: int, epoch: int) -> Tree:
        key, element = self._latest
        if key != (index, epoch):
            element = self.parent.get(index, epoch)
            if (found := _trees.n_rows(element)) != size:
                raise ValueError(
                    f"Element {index} had {size} rows when unbatch() counted them, and now has "
                    f"{found}. For random lengths, use random_map and its generator."
                )
            self._latest = (index, epoch), element
        return element

    def _ids_of(self, index: int, size: int, epoch: int) -> Column:
        ids = self.parent.ids(np.array([index]), epoch)[0]
        if not isinstance(ids, list) and np.ndim(ids) == 0:
            return np.full(size, ids)
        return ids if len(ids) == size else np.full(size, -1)

    def _starts(self, epoch: int) -> np.ndarray:
        def compute() -> np.ndarray:
            if self.parent.length == 0:
                return offsets([])
            sizes = self.parent.sizes(np.arange(self.parent.length), epoch)
            if sizes is None:
                sizes = np.concatenate([_trees.row_sizes(b) for b in self.parent.chunks(epoch)])
            return offsets(sizes)

        return self.table(epoch if self.varies else 0, compute)


class Window(Transform, kind="window"):
    """Stacks sliding runs of elements, none of which leaves its sequence."""

    def __init__(self, parent: Stage, size: int, stride: int, by: str | None) -> None:
        require_finite(parent, "window")
        if parent.reorders:
            raise ValueError(
                "A window holds consecutive rows, but this Dataset is shuffled anew each epoch. "
                "Put window() before shuffle()."
            )
        super().__init__(parent)
        self.size, self.stride, self.by = size, stride, by

    def count(self) -> int:
        return len(self._starts())

    def read(self, indices: np.ndarray, epoch: int) -> Tree:
        members = self._members(indices)
        rows, places = np.unique(members.ravel(), return_inverse=True)
        block = self.parent.read(rows, epoch)
        return _trees.map_leaves(lambda c: _fold(c, places.reshape(members.shape)), block)

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return np.full(len(indices), self.size)

    def ids(self, indices: np.ndarray, epoch: int) -> Column:
        members = self._members(indices)
        places = np.arange(members.size).reshape(members.shape)
        return _fold(self.parent.ids(members.ravel(), epoch), places)

    def describe(self) -> str:
        return f"{self.parent.describe()}.window({self.size}, {self.stride}, by={self.by!r})"

    def _members(self, indices: np.ndarray) -> np.ndarray:
        return self._starts()[indices, None] + np.arange(self.size)

    def _starts(self) -> np.ndarray:
        return self.table(0, self._find_starts)

    def _find_starts(self) -> np.ndarray:
        n = self.parent.length
        if n < self.size:
            return np.empty(0, np.int64)
        edges = np.concatenate([[0], np.flatnonzero(self._breaks()) + 1, [n]])
        counts = np.maximum((np.diff(edges) - self.size) // self.stride + 1, 0)
        within = np.arange(counts.sum()) - np.repeat(offsets(counts)[:-1], counts)
        return np.repeat(edges[:-1], counts) + within * self.stride

    def _breaks(self) -> np.ndarray:
        """For each pair of neighbours, whether no window may hold both."""
        breaks = np.zeros(self.parent.length - 1, bool)
        if (run_starts := self.layout.run_starts) is not None:
            first, last = id_ranges(self.parent, 0)
            runs = np.searchsorted(run_starts, [first[:-1], last[1:]], side="right")
            breaks |= (runs[0] != runs[1]) | (first[1:] < first[:-1]) | (first[1:] > last[:-1] + 1)
        if self.by is not None:
            labels = np.concatenate([self._labels(block) for block in self.parent.chunks(0)])
            breaks |= (labels[1:] != labels[:-1]).any(axis=tuple(range(1, labels.ndim)))
        return breaks

    def _labels(self, block: Tree) -> np.ndarray:
        if not isinstance(block, Container):
            raise TypeError(f"by is the key {self.by!r}, but the elements are not Containers.")
        return block[self.by]


def _fold(column: Column, places: np.ndarray) -> Column:
    if isinstance(column, list):
        return _trees.stack_column([_trees.take_column(column, window) for window in places])
    return column[places]
