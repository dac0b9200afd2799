"""A table's rows with their targets: parsed once, split, and read a block at a time."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from ortdata._system import mapping_files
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
from ortdata.tabular._wording import Tell, counted

# Tables of up to this many bytes are parsed into memory.
_SMALL_BYTES = 2**23
# A sample has about this many values, in a number of rows within these bounds.
_SAMPLE_VALUES, _SAMPLE_ROWS = 2**19, (64, 2**14)

Arrays = dict[Any, np.ndarray]
Reader = Callable[[np.ndarray], Column]


@dataclass
class Examples:
    """Columns in memory or on disk. `training` and `validation` mark the rows in each part."""

    readers: Mapping[str, Reader]
    training: np.ndarray
    validation: np.ndarray
    weights: np.ndarray | None = None
    # Where encoded rows are laid out. With none, they stay in memory.
    folder: Path | None = None

    @classmethod
    def of_columns(cls, columns: Mapping[str, Column], weights: np.ndarray | None = None) -> Self:
        """Rows with a weight of zero are in neither part."""
        rows = len(next(iter(columns.values())))
        counts = np.ones(rows, bool) if weights is None else weights > 0
        return cls(_readers(columns), counts, np.zeros(rows, bool), weights)

    @classmethod
    def of_files(
        cls, source: TableSource, targets: Sequence[str], folder: Path, keep: bool, tell: Tell
    ) -> Self:
        """Rows that lack a target are in neither part. `keep` caches even a small table."""
        is_small = sum(path.stat().st_size for path in source.paths) <= _SMALL_BYTES
        if is_small and not len(Dataset(source)):
            raise ValueError(f"{source.paths[0]} has a header, but no rows.")
        in_memory = is_small and not keep and not source.table.has_files
        cached = Dataset(source).cache(None if in_memory else folder)
        stage, everything = stage_of(cached), np.ones(len(cached), bool)
        # A reader for each column, since decoding texts that a pass does not need is slow.
        readers = (
            {key: column.take for key, column in stage.files.tree[0].items()}
            if isinstance(stage, DiskCache)
            else _readers(stage.whole(0))
        )
        examples = cls(readers, everything, ~everything, folder=folder)
        for name in targets:
            known = np.concatenate([_is_known(x, name) for x in examples.column(everything, name)])
            if lacking := len(known) - int(known.sum()):
                tell(f"Left out for having no {name!r}: {counted(lacking, 'row')}.")
            examples.training = examples.training & known
        return examples

    def hold_out(self, share: float, seed: int) -> None:
        """Move this share of the training rows, at random, to the validation rows."""
        known, count = self.training, int(self.training.sum())
        held_out = max(round(share * count), int(share > 0))
        if count - held_out < 2:
            raise ValueError(
                f"{counted(count, 'row')} with a target are too few to train on two and hold "
                f"out {max(held_out, 1)}."
            )
        self.validation = random_subset(known, held_out, seed)
        self.training = known & ~self.validation

    def blocks(self, chosen: np.ndarray, keys: Iterable[str]) -> Iterator[dict[str, Column]]:
        """These columns of the chosen rows, in order."""
        start, size, keys = 0, 1, list(keys)
        while start < len(chosen):
            rows = start + np.flatnonzero(chosen[start : start + size])
            start += size
            if rows.size:
                block = {key: self.readers[key](rows) for key in keys}
                size = next_chunk_size(tuple(block.values()), rows.size)
                yield block

    def column(self, chosen: np.ndarray, name: str) -> Iterator[np.ndarray]:
        return (regular(block[name], name) for block in self.blocks(chosen, [name]))

    def sample(self, keys: Sequence[str], seed: int) -> dict[str, np.ndarray]:
        """These columns of some training rows, or of all in a small table, shuffled."""
        first = next(self.blocks(self.training, keys))
        width = sum(np.size(column[0]) for column in first.values())
        count = min(np.clip(_SAMPLE_VALUES // max(width, 1), *_SAMPLE_ROWS), self.training.sum())
        rows = np.flatnonzero(random_subset(self.training, int(count), seed))
        order = np.random.RandomState(seed).permutation(len(rows))
        return {key: regular(self.readers[key](rows), key)[order] for key in keys}

    def laid_out(self, blocks: Iterable[Arrays]) -> Arrays:
        """The blocks end to end. Files have no names, so not even a kill leaves them behind."""
        if self.folder is None:
            parts = list(blocks)
            return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        with mapping_files(), ExitStack() as stack:
            files, layouts = {}, {}
            for block in blocks:
                for key, array in block.items():
                    if key not in files:
                        files[key] = stack.enter_context(tempfile.TemporaryFile(dir=self.folder))
                        layouts[key] = np.dtype((array.dtype, array.shape[1:]))
                    if array.shape[1:] != layouts[key].shape:
                        raise ValueError(
                            f"The rows of {key!r} differ in shape, but a batch needs one."
                        )
                    files[key].write(array.tobytes())
            return {key: np.memmap(file, layouts[key], "r") for key, file in files.items()}


def random_subset(chosen: np.ndarray, count: int, seed: int) -> np.ndarray:
    """A mask with `count` of the chosen rows."""
    # Shuffling flags takes an eighth of the memory that a permutation of the rows would.
    flags = np.repeat([True, False], [count, int(chosen.sum()) - count])
    np.random.RandomState(seed).shuffle(flags)
    subset = chosen.copy()
    subset[chosen] = flags
    return subset


def _readers(columns: Mapping[str, Column]) -> dict[str, Reader]:
    return {key: partial(take_column, column) for key, column in columns.items()}


def _is_known(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype.kind == "M":
        raise ValueError(f"The target {name!r} holds dates, but must hold numbers or classes.")
    known = values != "" if values.dtype.kind == "O" else np.isfinite(values)
    return known.all(axis=tuple(range(1, known.ndim)))
