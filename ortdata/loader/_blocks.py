"""Lays batches out in dense, contiguous memory: the only code that moves rows."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ortdata.loader._ingest import is_sparse
from ortdata.loader._order import BatchRange

# Large enough to spread the cost of a call, small enough to stay in cache until it is read.
BLOCK_BYTES = 256 * 1024
# Batches too large for that still come several to a block, as each block costs Python calls.
_FEWEST_BATCHES, _MAX_BLOCK_BYTES = 16, 4 * 1024 * 1024
_STARTS_PER_BLOCK = 4096


class Block(NamedTuple):
    """Consecutive batches of `rows` rows each: batch k begins at row `starts[k]` of each array."""

    # numpy's, or else arrays that stand for rows on a device.
    arrays: tuple[Any, ...]
    starts: Sequence[int]
    rows: int


def row_bytes(array: Any) -> int:
    """The size of one dense row. `strides[0]` is arbitrary in an array of one row or none."""
    return math.prod(array.shape[1:]) * array.dtype.itemsize


class HostStorage:
    """Arrays in host memory."""

    def __init__(self, arrays: tuple[Any, ...], block_bytes: int | None = None) -> None:
        self._arrays = arrays
        self._block_bytes = block_bytes
        self._is_dense = not any(map(is_sparse, arrays))
        # A block's row indices count too, which also keeps the size above zero.
        self._row_bytes = sum(map(row_bytes, arrays)) + np.dtype(np.intp).itemsize

    def blocks(self, ranges: Sequence[BatchRange], indices: np.ndarray | None) -> Iterator[Block]:
        """The batches of `ranges`, over the rows in the order of `indices`, or else as stored."""
        if indices is not None or not self._is_dense:
            return self.gathered(ranges, indices)
        return (block for span in ranges for block in self._in_place(span))

    def gathered(self, ranges: Sequence[BatchRange], indices: np.ndarray | None) -> Iterator[Block]:
        """Each block is new memory, so a batch stays valid while anything refers to it."""
        for chosen, starts, rows in self.selections(ranges, indices):
            yield Block(tuple(_gather(array, chosen) for array in self._arrays), starts, rows)

    def selections(
        self, ranges: Sequence[BatchRange], indices: np.ndarray | None
    ) -> Iterator[tuple[np.ndarray, Sequence[int], int]]:
        """For each block to be gathered: the numbers of its rows, then its `starts` and `rows`."""
        for span in ranges:
            batches = self.batches_per_block(span)
            for first in range(0, len(span.starts), batches):
                starts = span.starts[first : first + batches]
                chosen = _row_numbers(BatchRange(starts, span.rows), indices)
                offsets = range(0, len(chosen), span.rows) if span.rows else [0] * len(starts)
                yield chosen, offsets, span.rows

    def batches_per_block(self, span: BatchRange) -> int:
        batch_bytes = self._row_bytes * max(span.rows, 1)
        fitting = (self._block_bytes or _usual_block_bytes(batch_bytes)) // batch_bytes
        return max(1, min(fitting, len(span.starts)))

    def _in_place(self, span: BatchRange) -> Iterator[Block]:
        if isinstance(span.starts, range):
            yield Block(self._arrays, span.starts, span.rows)
            return
        for first in range(0, len(span.starts), _STARTS_PER_BLOCK):
            starts = span.starts[first : first + _STARTS_PER_BLOCK]
            yield Block(self._arrays, starts.tolist(), span.rows)


def _usual_block_bytes(batch_bytes: int) -> int:
    return min(max(BLOCK_BYTES, _FEWEST_BATCHES * batch_bytes), _MAX_BLOCK_BYTES)


def _row_numbers(span: BatchRange, indices: np.ndarray | None) -> np.ndarray:
    starts, rows = span
    if indices is not None and isinstance(starts, range) and starts.step == rows:
        return indices[starts[0] : starts[-1] + rows]
    positions = np.add.outer(starts, np.arange(rows)).ravel()
    return positions if indices is None else indices[positions]


def _gather(array: Any, rows: np.ndarray) -> np.ndarray:
    if is_sparse(array):
        return array[rows].toarray(order="C")
    # The indices are in range already, and "clip" is the cheapest of the modes.
    return array.take(rows, axis=0, mode="clip")
