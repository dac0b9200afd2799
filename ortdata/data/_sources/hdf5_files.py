"""HDF5 files whose datasets share their first axis. Scalar datasets are not rows, and are left."""

import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from ortdata._disk import destination, replacing
from ortdata._excerpts import shorten
from ortdata._extras import require
from ortdata.data._sources.hdf5_drafts import DraftFile, edited_copy
from ortdata.loader import unmasked

PathLike = str | os.PathLike[str]

# Small, since reading one row at random reads its whole chunk.
_CHUNK_BYTES = 2**14
# Python's stack ends a few hundred levels down.
_MAX_NESTING = 200


def open_file(path: PathLike) -> Any:
    try:
        return require("h5py", "hdf5").File(path)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise OSError(f"{os.fspath(path)} cannot be opened as HDF5: {error}") from error


def datasets(file: Any) -> tuple[dict[str, Any], int]:
    """Each dataset by its chain, and their number of rows."""
    # In h5py 3.11, the file itself lists its members by name, and its root group as written.
    found = dict(_walk(file["/"], "", []))
    counts = {chain: len(dataset) for chain, dataset in found.items()}
    if len(set(counts.values())) != 1:
        raise ValueError(
            f"{file.filename} needs datasets with the same number of rows, but has "
            f"{shorten(counts)}."
        )
    return found, max(counts.values())


def _walk(group: Any, prefix: str, ancestors: list[Any]) -> Iterator[tuple[str, Any]]:
    if len(ancestors) > _MAX_NESTING:
        raise ValueError(f"{group.file.filename} nests groups past the limit of {_MAX_NESTING}.")
    for name, node in group.items():
        if node is None:
            raise ValueError(f"{shorten(prefix + name)} in {group.file.filename} is a broken link.")
        if hasattr(node, "items"):
            if node.id not in (lineage := [*ancestors, group.id]):
                yield from _walk(node, f"{prefix}{name}/", lineage)
        elif getattr(node, "shape", None):
            yield prefix + name, node


def read_rows(dataset: Any, rows: slice | np.ndarray) -> Any:
    """Text comes as str, and rows of variable length as a list."""
    h5py = require("h5py", "hdf5")
    if h5py.check_string_dtype(dataset.dtype):
        return dataset.asstr("utf-8")[rows]
    return list(dataset[rows]) if h5py.check_vlen_dtype(dataset.dtype) else dataset[rows]


def row_bytes(dataset: Any) -> int:
    return math.prod(dataset.shape[1:]) * dataset.dtype.itemsize


def read(path: PathLike, rows: slice) -> dict[str, Any]:
    if not isinstance(rows, slice) or (rows.step or 1) < 0:
        raise TypeError(f"rows is {rows!r}, but must be a forward slice such as slice(10, 20).")
    with open_file(path) as file:
        return {chain: read_rows(dataset, rows) for chain, dataset in datasets(file)[0].items()}


def size(path: PathLike) -> tuple[int, int]:
    with open_file(path) as file:
        found, n_rows = datasets(file)
        return n_rows, n_rows * sum(map(row_bytes, found.values()))


def write(path: PathLike, entries: Mapping[str, Any], n_rows: int, at: int | str | None) -> None:
    if not (at in (None, "end") or (isinstance(at, Integral) and int(at) >= 0)):
        raise ValueError(f"at is {at!r}, but must be a row number, 'end' or None.")
    if not entries:
        raise ValueError("This Container has no entries to write.")
    arrays = {chain: _storable(value, chain) for chain, value in entries.items()}
    if at is None or (at in (0, "end") and not Path(path).exists()):
        _create(path, arrays)
        return
    target = destination(path)
    with open_file(path) as file:
        _require_inside(file)
    with _changing(path, edited_copy(target)) as (file, _):
        found, n_stored = datasets(file)
        start = n_stored if at == "end" else int(at)
        _check_fit(found, arrays, start, n_stored, os.fspath(path))
        for chain, dataset in found.items():
            if start + n_rows > n_stored:
                dataset.resize(start + n_rows, axis=0)
            dataset[start : start + n_rows] = arrays[chain]


@contextmanager
def _changing(
    path: PathLike, opening: AbstractContextManager[DraftFile], mode: str = "r+", **options: Any
) -> Iterator[tuple[Any, DraftFile]]:
    """The draft of `path`, open in h5py."""
    h5py = require("h5py", "hdf5")
    try:
        with opening as draft, draft.uninterrupted(), h5py.File(draft, mode, **options) as file:
            yield file, draft
    except OSError as error:
        reason = error.strerror or error
        message = f"{os.fspath(path)} cannot be written, and is as it was: {reason}"
        raise type(error)(*filter(None, [error.errno, message])) from error


def stored_outside(file: Any) -> list[str]:
    found = datasets(file)[0].items()
    return [chain for chain, d in found if d.is_virtual or d.external or d.file != file]


def _require_inside(file: Any) -> None:
    for chain in stored_outside(file):
        raise ValueError(
            f"{chain!r} is stored outside {file.filename}, and cannot be changed through it."
        )


def _storable(value: Any, chain: str) -> np.ndarray:
    unmasked(value, repr(chain))
    try:
        array = np.asanyarray(value)
    except ValueError:
        raise ValueError(
            f"The rows of {chain!r} differ in shape. Pad them to write HDF5."
        ) from None
    array = np.asarray(unmasked(array, repr(chain)))
    if array.dtype.kind in "UTO" and all(isinstance(cell, str) for cell in array.flat):
        if any("\0" in cell for cell in array.flat):
            raise ValueError(f"{chain!r} has a null character, which HDF5's text cannot hold.")
        return array.astype(object).astype(require("h5py", "hdf5").string_dtype())
    if array.dtype.kind in "OMmT":
        raise TypeError(
            f"HDF5 holds numbers and text, but {chain!r} has other values, of type {array.dtype}."
        )
    return array


def _create(path: PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    with (
        replacing(path) as draft,
        _changing(path, DraftFile(draft), mode="w", track_order=True) as (file, _),
    ):
        for chain, array in arrays.items():
            *branches, name = chain.split("/")
            group = file
            for branch in branches:
                if branch not in group:
                    group.create_group(branch, track_order=True)
                group = group[branch]
            chunk = [max(1, axis) for axis in array.shape[1:]]
            rows = max(1, _CHUNK_BYTES // max(1, row_bytes(array)))
            limits = [axis or None for axis in array.shape[1:]]
            group.create_dataset(name, data=array, chunks=(rows, *chunk), maxshape=(None, *limits))


def _check_fit(
    found: Mapping[str, Any], arrays: Mapping[str, np.ndarray], start: int, n: int, name: str
) -> None:
    if found.keys() != arrays.keys():
        stored, given = shorten([*found]), shorten([*arrays])
        raise ValueError(f"{name} has the keys {stored}, but the rows have {given}.")
    if start > n:
        raise ValueError(f"at is {start}, which would leave a gap: {name} has {n} rows.")
    for chain, array in arrays.items():
        dataset = found[chain]
        if array.shape[1:] != dataset.shape[1:] or not _holds(dataset.dtype, array):
            raise ValueError(
                f"{chain!r} has {array.dtype} rows of shape {array.shape[1:]}, which do not fit "
                f"the {dataset.dtype} rows of shape {dataset.shape[1:]} in {name}."
            )
        if (limit := dataset.maxshape[0]) is not None and start + len(array) > limit:
            raise ValueError(
                f"{chain!r} in {name} cannot grow past {limit} rows. Write the file anew with "
                "to_hdf5(path), and it can."
            )


def _holds(dtype: np.dtype, array: np.ndarray) -> bool:
    if object in (dtype, array.dtype):
        return dtype == array.dtype
    if dtype.kind in "iu" and array.dtype.kind in "iu":
        return np.array_equal(array.astype(dtype), array)
    if dtype.kind in "fc" and np.can_cast(array.dtype, dtype, "same_kind"):
        # Rounding is expected of floats, but overflow is not.
        with np.errstate(over="ignore"):
            return np.array_equal(np.isinf(array.astype(dtype)), np.isinf(array))
    return np.can_cast(array.dtype, dtype)


def shuffle(path: PathLike, seed: int | None, max_bytes: int) -> None:
    with replacing(path) as draft, open_file(path) as file:
        found, n_rows = datasets(file)
        _require_inside(file)
        order = np.random.RandomState(seed).permutation(n_rows)
        # A copy keeps the attributes, the compression and all else that is not rows.
        shutil.copyfile(path, draft)
        with _changing(path, DraftFile(draft)) as (shuffled, changes):
            for chain, dataset in found.items():
                # A block is held twice, beside a few index arrays.
                block = max(1, max_bytes // (2 * row_bytes(dataset) + 40))
                _permute(dataset, shuffled[chain], order, block, changes)


def _permute(source: Any, target: Any, order: np.ndarray, block: int, changes: DraftFile) -> None:
    """Set `target = source[order]` in two passes of long reads, with no read of a single row."""
    starts = range(0, len(order), block)
    homes = np.empty_like(order)
    for number, start in enumerate(starts):
        homes[order[start : start + block]] = number
    # The first pass deals each row to the block that it belongs in.
    filled = list(starts)
    for start in starts:
        rows, home = source[start : start + block], homes[start : start + block]
        by_home = np.argsort(home, kind="stable")
        for group in np.split(by_home, np.flatnonzero(np.diff(home[by_home])) + 1):
            number = home[group[0]]
            _put(target, filled[number], rows[group])
            filled[number] += len(group)
        changes.check()
    for start in starts:
        ranks = np.argsort(np.argsort(order[start : start + block]))
        _put(target, start, target[start : start + block][ranks])
        changes.check()


def _put(dataset: Any, start: int, rows: np.ndarray) -> None:
    # Plain assignment mistakes variable-length rows that happen to be equally long for a matrix.
    if rows.size:
        dataset.write_direct(rows, dest_sel=np.s_[start : start + len(rows)])
