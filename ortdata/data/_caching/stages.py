"""Stages that hold another stage's elements, in memory or on disk.

A cache folder holds a subfolder for each key, and `latest`, which names one of them.
"""

import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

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
from ortdata.data._caching.fingerprint import Fingerprint, file_digest
from ortdata.data._sources.arrays import Arrays
from ortdata.data._stage import IdLayout, Source, Stage, in_order
from ortdata.data._trees import Column, Tree

_LATEST = "latest"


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


class MemoryCache(Arrays, kind="memory_cache"):
    """Another stage's first epoch, as arrays in memory."""

    def __init__(
        self, block: Tree, ids: Column, layout: Sequence[Any], batch_depth: int, description: str
    ) -> None:
        super().__init__(block)
        self._ids, self._layout, self._description = ids, IdLayout(*layout), description
        self.batch_depth = batch_depth

    def ids(self, indices: np.ndarray, epoch: int) -> Column:
        return _trees.take_column(self._ids, indices)

    @property
    def layout(self) -> IdLayout:
        return self._layout

    def arguments(self) -> dict[str, Any]:
        return {
            "block": self.whole(0),
            "ids": self._ids,
            "layout": [*self._layout],
            "batch_depth": self.batch_depth,
            "description": self._description,
        }

    def describe(self) -> str:
        return self._description


def cache_in_memory(stage: Stage) -> MemoryCache:
    stage.prepare()
    block, ids = _trees.concat(list(_blocks_with_ids(stage)))
    cache = MemoryCache(block, ids, stage.layout, stage.batch_depth, _frozen_description(stage))
    cache.unseeded = stage.unseeded
    stage.close()
    return cache


class DiskCache(Source, kind="disk_cache"):
    """A cache's mapped files. If they turn out to be damaged, `rebuild` makes them again."""

    def __init__(
        self,
        entry: Path,
        files: CacheFiles,
        rebuild: Callable[[], tuple[Path, CacheFiles]] | None = None,
    ) -> None:
        self._rebuild = rebuild
        self._adopt(entry, files)
        self.length = files.manifest["rows"]
        self.batch_depth = files.manifest["batch_depth"]

    @classmethod
    def restore(cls, folder: Path, trusted: list[Stamp] | None = None) -> Self:
        """Open a cache, or the latest one in a folder of them."""
        if (folder / _LATEST).is_file():
            folder = folder / (folder / _LATEST).read_text(errors="replace").strip()
        elif not (folder / MANIFEST).is_file():
            raise FileNotFoundError(f"{folder} holds no cache. Dataset.cache(folder) builds one.")
        return cls(folder, CacheFiles(folder, trusted))

    def arguments(self) -> dict[str, Any]:
        # Without the stamps, each worker would read the whole cache through, to check it.
        return {"folder": self.entry, "trusted": self.files.stamps}

    def prepare(self) -> None:
        # Reading past the end of a mapped file that has been cut short kills the process.
        if self.files.is_unchanged():
            return
        try:
            entry, files = self.entry, CacheFiles(self.entry)
        except DamagedCache:
            if self._rebuild is None:
                raise
            entry, files = self._rebuild()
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
    def layout(self) -> IdLayout:
        n_ids, files, runs = self.files.manifest["layout"]
        return IdLayout(n_ids, np.array(files), None if runs is None else np.array(runs))

    def fingerprint(self) -> object:
        return self.files.manifest["build"]

    def describe(self) -> str:
        return self.files.manifest["description"]

    def contents(self) -> object:
        return self.files.manifest.get("checksums")

    def _adopt(self, entry: Path, files: CacheFiles) -> None:
        self.entry, self.files = entry, files
        self.columns, self.structure = _trees.flatten(files.tree[0])


def cache_on_disk(stage: Stage, folder: Path, name: str | None, overwrite: bool) -> DiskCache:
    entry, files = _open_or_build(stage, folder, name, overwrite)
    cache = DiskCache(entry, files, lambda: _open_or_build(stage, folder, name, overwrite=False))
    cache.unseeded = stage.unseeded
    return cache


def _open_or_build(
    stage: Stage, folder: Path, name: str | None, overwrite: bool
) -> tuple[Path, CacheFiles]:
    folder.mkdir(parents=True, exist_ok=True)
    steps = [(type(s).kind or type(s).__name__, at, s.fingerprint()) for s, at in in_order(stage)]
    recipe = Fingerprint(name, steps)
    before = stamps(recipe.files)
    digests = {path: file_digest(path) for path in dict.fromkeys(recipe.files)}
    key = Fingerprint(__version__, recipe.digest, [digests[path] for path in recipe.files]).digest
    notes = {"key": key, "lineage": Fingerprint(recipe.digest, [*map(str, recipe.files)]).digest}
    # What a function gives is known only once it has run, unless a name vouches for it. So it runs
    # under a key that nobody finds, and the result is filed by its content.
    is_known = recipe.complete or name is not None
    entry = folder / (key if is_known else secrets.token_hex(16))
    files = None if overwrite else _open_if_sound(entry)
    if files is None:
        stage.prepare()
        with FileLock(lock := entry.with_suffix(".lock")), _draft(entry, stage) as draft:
            if overwrite or (files := _open_if_sound(entry)) is None:
                build = disk_format.write(
                    draft, _blocks_with_ids(stage), lambda: _notes(stage) | notes
                )
                if stamps(recipe.files) != before:
                    raise RuntimeError(
                        "A source file changed while its cache was built. Try again."
                    )
                if is_known:
                    files = _install(draft, entry)
                else:
                    entry = folder / build
                    with FileLock(entry.with_suffix(".lock")):
                        files = _open_if_sound(entry) or _install(draft, entry)
        if not is_known:
            lock.unlink(missing_ok=True)
        _remove_leftovers(entry, notes)
    assert files is not None
    _set_latest(folder / _LATEST, entry.name)
    return entry, files


def _set_latest(path: Path, text: str) -> None:
    """A cache in a read-only folder works without it."""
    with suppress(OSError):
        if not path.exists() or path.read_bytes() != text.encode():
            with replacing(path) as draft:
                draft.write_text(text)


def _open_if_sound(entry: Path) -> CacheFiles | None:
    with suppress(DamagedCache):
        return CacheFiles(entry)
    return None


def _notes(stage: Stage) -> dict[str, Any]:
    n_ids, files, runs = stage.layout
    return {
        "layout": [int(n_ids), files.tolist(), None if runs is None else runs.tolist()],
        "batch_depth": stage.batch_depth,
        "description": _frozen_description(stage),
    }


@contextmanager
def _draft(entry: Path, stage: Stage) -> Iterator[Path]:
    draft = entry.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        stage.close()


def _install(draft: Path, entry: Path) -> CacheFiles:
    shutil.rmtree(entry, ignore_errors=True)
    return CacheFiles(draft.rename(entry))


def _is_outdated(entry: Path, notes: dict[str, str]) -> bool:
    with suppress(*UNREADABLE):
        manifest = read_manifest(entry)
        return manifest["lineage"] == notes["lineage"] and manifest["key"] != notes["key"]
    return False


def _remove_leftovers(entry: Path, notes: dict[str, str]) -> None:
    """Remove builds that were killed, and this pipeline's caches of its files' earlier content."""
    for other in entry.parent.glob("[0-9a-f]" * len(entry.name) + "*"):
        if other.is_dir() and (other.suffix == ".partial" or _is_outdated(other, notes)):
            with suppress(Timeout), FileLock(other.with_suffix(".lock"), timeout=0):
                shutil.rmtree(other, ignore_errors=True)
