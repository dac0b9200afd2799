"""Stages that hold another stage's elements, in memory or on disk.

A cache folder holds a subfolder for each key, `latest`, which names one of them, and
`digests.json`, which saves hashing source files that have not been touched.
"""

import hashlib
import json
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from ortdata import __version__
from ortdata._disk import Stamp, replacing, stamps
from ortdata.data import _trees
from ortdata.data._caching import disk_format
from ortdata.data._caching.disk_format import (
    MANIFEST,
    UNREADABLE,
    CacheFiles,
    DamagedCache,
    read_manifest,
)
from ortdata.data._caching.fingerprint import Unhashable, fingerprint
from ortdata.data._sources.arrays import Arrays
from ortdata.data._stage import Layout, Source, Stage
from ortdata.data._trees import Column, Tree

# Of how a key is made, so that a cache in an earlier format is still found.
_KEY_VERSION = 1
_LATEST = "latest"
_DIGESTS = "digests.json"
# A file written again within one tick of its file system's clock keeps its stamp.
_COARSEST_CLOCK_NS = 2 * 10**9


def _blocks_with_ids(stage: Stage) -> Iterator[tuple[Tree, Column]]:
    start = 0
    for block in stage.chunks(0):
        stop = start + _trees.n_rows(block)
        if stop > start:
            yield block, stage.ids(np.arange(start, stop), 0)
        start = stop
    if start == 0:
        raise ValueError("This Dataset has no elements, so there is nothing to cache.")


def _frozen_description(stage: Stage) -> str:
    """A checkpoint cannot restore the seeds before a cache, so they have to match."""
    return stage.describe() + (f".cache(seeds={stage.seeds()})" if stage.seeds() else "")


class MemoryCache(Arrays):
    """The parent's first epoch, as arrays in memory."""

    def __init__(self, parent: Stage) -> None:
        parent.prepare()
        block, self._ids = _trees.concat(list(_blocks_with_ids(parent)))
        super().__init__(block)
        self.batch_depth = parent.batch_depth
        self._layout, self._description = parent.layout, _frozen_description(parent)
        parent.close()

    def ids(self, indices: np.ndarray, epoch: int) -> Column:
        return _trees.take_column(self._ids, indices)

    @property
    def layout(self) -> Layout:
        return self._layout

    def fingerprint(self) -> object:
        return self.whole(0), self._ids, vars(self._layout), self.batch_depth

    def describe(self) -> str:
        return self._description


class DiskCache(Source):
    """With an `origin`, it builds its files again when they turn out to be damaged."""

    def __init__(self, entry: Path, files: CacheFiles, origin: Stage | None = None) -> None:
        self.origin = origin
        self._adopt(entry, files)
        self.length = files.manifest["rows"]
        self.batch_depth = files.manifest["batch_depth"]

    def prepare(self) -> None:
        # Reading past the end of a mapped file that has been cut short kills the process.
        if self.files.is_unchanged():
            return
        try:
            entry, files = self.entry, CacheFiles(self.entry)
        except DamagedCache:
            if self.origin is None:
                raise
            entry, files = _open_or_build(self.origin, self.entry.parent, overwrite=False)
        self.require_same_length(files.manifest["rows"], f"The cache in {entry}")
        self._adopt(entry, files)

    def rows(self, indices: np.ndarray) -> Tree:
        self.files.mapped.check_whole()
        return self.structure.unflatten([column.take(indices) for column in self.columns])

    def whole(self, epoch: int) -> Tree:
        return self.structure.unflatten(
            column.take(np.arange(self.length)) if column.dense is None else column.dense
            for column in self.columns
        )

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray | None:
        first = self.columns[0]
        if first.rows is not None:
            return first.rows[indices, 1]
        return np.full(len(indices), first.shape[0]) if first.shape else None

    def ids(self, indices: np.ndarray, epoch: int) -> Column:
        self.files.mapped.check_whole()
        return self.files.tree[1].take(indices)

    @property
    def layout(self) -> Layout:
        n_ids, files, runs = self.files.manifest["layout"]
        return Layout(n_ids, np.array(files), None if runs is None else np.array(runs))

    def fingerprint(self) -> object:
        return self.files.manifest["build"]

    def describe(self) -> str:
        return self.files.manifest["description"]

    def __reduce__(self) -> tuple[Any, tuple[Path, list[Stamp]]]:
        # Each worker would otherwise read the whole cache through, to check it.
        return open_cache, (self.entry, self.files.stamps)

    def _adopt(self, entry: Path, files: CacheFiles) -> None:
        self.entry, self.files = entry, files
        self.columns, self.structure = _trees.flatten(files.tree[0])


def open_cache(folder: Path, trusted: list[Stamp] | None = None) -> DiskCache:
    if (folder / _LATEST).is_file():
        folder = folder / (folder / _LATEST).read_text(errors="replace").strip()
    elif not (folder / MANIFEST).is_file():
        raise FileNotFoundError(f"{folder} holds no cache. Dataset.cache(folder) builds one.")
    return DiskCache(folder, CacheFiles(folder, trusted))


def cache_on_disk(stage: Stage, folder: Path, overwrite: bool) -> DiskCache:
    return DiskCache(*_open_or_build(stage, folder, overwrite), origin=stage)


def _open_or_build(stage: Stage, folder: Path, overwrite: bool) -> tuple[Path, CacheFiles]:
    folder.mkdir(parents=True, exist_ok=True)
    recipe, paths = _recipe(stage, overwrite)
    before = stamps(paths)
    entry = folder / _hash(_KEY_VERSION, __version__, recipe, _digests(paths, folder))
    files = None if overwrite else _open_if_sound(entry)
    if files is None:
        stage.prepare()
        with FileLock(entry.with_suffix(".lock")):
            files = None if overwrite else _open_if_sound(entry)
            if files is None:
                lineage = _hash(recipe, [str(path) for path in paths])
                _build(stage, entry, lineage, lambda: stamps(paths) == before)
                files = CacheFiles(entry)
                _remove_leftovers(entry, lineage)
    _note(folder / _LATEST, entry.name)
    return entry, files


def _recipe(stage: Stage, overwrite: bool) -> tuple[str, list[Path]]:
    try:
        return fingerprint(stage)
    except Unhashable as error:
        if overwrite:
            return "unknown", []
        raise TypeError(
            f"A mapped function refers to {error}, so a cache cannot tell whether it has changed. "
            "Build the cache with overwrite=True, and open it later with Dataset.from_cache."
        ) from error


def _hash(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def _digests(paths: list[Path], folder: Path) -> list[str]:
    known: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        known = json.loads((folder / _DIGESTS).read_bytes())
    digests = {}
    unique = list(dict.fromkeys(paths))
    settled = time.time_ns() - _COARSEST_CLOCK_NS
    for path, stamp in zip(unique, stamps(unique), strict=True):
        known_stamp, digests[path] = known.get(str(path), ([], ""))
        if stamp != known_stamp:
            with open(path, "rb") as file:
                digests[path] = hashlib.file_digest(file, "sha256").hexdigest()
            if stamp and stamp[-1] < settled:
                known[str(path)] = stamp, digests[path]
    if known:
        _note(folder / _DIGESTS, json.dumps(known))
    return [digests[path] for path in paths]


def _note(path: Path, text: str) -> None:
    """A cache in a read-only folder works without its notes."""
    with suppress(OSError):
        if not path.exists() or path.read_bytes() != text.encode():
            with replacing(path) as draft:
                draft.write_text(text)


def _open_if_sound(entry: Path) -> CacheFiles | None:
    with suppress(DamagedCache):
        return CacheFiles(entry)
    return None


def _build(stage: Stage, entry: Path, lineage: str, sources_unchanged: Callable[[], bool]) -> None:
    def describe() -> dict[str, Any]:
        layout = stage.layout
        runs = None if layout.run_starts is None else layout.run_starts.tolist()
        return {
            "layout": [int(layout.n_ids), layout.file_starts.tolist(), runs],
            "batch_depth": stage.batch_depth,
            "description": _frozen_description(stage),
            "lineage": lineage,
            # A later cache depends on this build, which overwrite=True may fill differently.
            "build": secrets.token_hex(16),
        }

    draft = entry.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        disk_format.write(draft, _blocks_with_ids(stage), describe)
        if not sources_unchanged():
            raise RuntimeError("A source file changed while its cache was built. Try again.")
        shutil.rmtree(entry, ignore_errors=True)
        draft.rename(entry)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        stage.close()


def _lineage_of(entry: Path) -> str | None:
    with suppress(*UNREADABLE):
        return read_manifest(entry)["lineage"]
    return None


def _remove_leftovers(entry: Path, lineage: str) -> None:
    """Remove builds that were killed, and this pipeline's caches of its files' earlier content."""
    for other in entry.parent.glob("[0-9a-f]" * len(entry.name) + "*"):
        if other.stem == entry.name or not other.is_dir():
            continue
        if other.suffix == ".partial" or _lineage_of(other) == lineage:
            with suppress(Timeout), FileLock(other.with_suffix(".lock"), timeout=0):
                shutil.rmtree(other, ignore_errors=True)
