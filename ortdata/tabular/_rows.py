"""A table's rows, parsed once, split, and laid out in memory-mapped files for the loader."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ortdata.data import (
    Column,
    Dataset,
    DiskCache,
    TableSource,
    next_chunk_size,
    stage_of,
    take_column,
)
from ortdata.tabular._card import regular
from ortdata.tabular._notes import counted, note
from ortdata.tabular._target import is_known

# Tables of up to this many bytes are parsed into memory.
_SMALL_BYTES = 2**23

Arrays = dict[Any, np.ndarray]


class Rows:
    """`training` and `validation` mark the rows that have a target."""

    def __init__(
        self, source: TableSource, target: str, share: float, seed: int, cache: Path, keep: bool
    ) -> None:
        is_small = sum(path.stat().st_size for path in source.paths) <= _SMALL_BYTES
        if is_small and not len(Dataset(source)):
            raise ValueError(f"{source.paths[0]} has a header, but no rows.")
        in_memory = is_small and not keep and not source.table.has_files
        cached = Dataset(source).cache(None if in_memory else cache)
        self._take, self.target = _columns(cached), target
        everything = self.targets(np.ones(len(cached), bool))
        known = np.concatenate([is_known(values, target) for values in everything])
        count = int(known.sum())
        if count < len(known):
            note(f"Left out for having no {target!r}: {counted(len(known) - count, 'row')}.")
        held_out = max(round(share * count), int(share > 0))
        if count - held_out < 2:
            raise ValueError(
                f"{counted(count, 'row')} with a {target!r} are too few to train on two and hold "
                f"out {held_out}."
            )
        # Shuffling flags takes an eighth of the memory that a permutation of the rows would.
        flags = np.repeat([True, False], [held_out, count - held_out])
        np.random.RandomState(seed).shuffle(flags)
        self.validation = known.copy()
        self.validation[known] = flags
        self.training = known & ~self.validation

    def blocks(self, chosen: np.ndarray, keys: list[str]) -> Iterator[dict[str, Column]]:
        """These columns of the chosen rows, in order."""
        start, size = 0, 1
        while start < len(chosen):
            rows = start + np.flatnonzero(chosen[start : start + size])
            start += size
            if rows.size:
                block = {key: self._take[key](rows) for key in keys}
                size = next_chunk_size(tuple(block.values()), rows.size)
                yield block

    def targets(self, chosen: np.ndarray) -> Iterator[np.ndarray]:
        return (regular(b[self.target], self.target) for b in self.blocks(chosen, [self.target]))


def _columns(cached: Dataset) -> dict[str, Callable[[np.ndarray], Column]]:
    """A reader for each column, since decoding texts that a pass does not need is slow."""
    stage = stage_of(cached)
    if isinstance(stage, DiskCache):
        return {key: column.take for key, column in stage.files.tree[0].items()}
    return {key: partial(take_column, column) for key, column in stage.whole(0).items()}


def mapped(blocks: Iterable[Arrays], folder: Path) -> Arrays:
    """The blocks end to end. The files have no names, so not even a kill leaves them behind."""
    with ExitStack() as stack:
        files, layouts = {}, {}
        for block in blocks:
            for key, array in block.items():
                if key not in files:
                    files[key] = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                    layouts[key] = np.dtype((array.dtype, array.shape[1:]))
                if array.shape[1:] != layouts[key].shape:
                    raise ValueError(f"The rows of {key!r} differ in shape, but a batch needs one.")
                files[key].write(array.tobytes())
        return {key: np.memmap(file, layouts[key], "r") for key, file in files.items()}
