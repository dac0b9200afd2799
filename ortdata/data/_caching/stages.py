"""Stages that hold another stage's elements, in memory or on disk.

A cache folder holds a subfolder for each key, and `latest`, which names one of them. Windows cannot
remove a subfolder that is mapped, so its successor there has a suffix after the key.
"""

import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock

from ortdata import __version__
from ortdata._disk import Stamp, remove_folder, replacing, stamps
from ortdata._system import extensible, move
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
_KEY_LENGTH = 32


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
    stored = MemoryCache(block, ids, stage.layout, stage.batch_depth, _frozen_description(stage))
    stored.unseeded = stage.unseeded
    stage.close()
    return stored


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
        folder = extensible(folder)
        if (folder / _LATEST).is_file():
            folder = folder / (folder / _LATEST).read_text("ascii", "replace").strip()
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
    stored = DiskCache(entry, files, lambda: _open_or_build(stage, folder, name, overwrite=False))
    stored.unseeded = stage.unseeded
    return stored


class _Recipe:
    """What a cache is made from. `key` covers the files' content, and `lineage` their paths."""

    def __init__(self, stage: Stage, name: str | None) -> None:
        steps = [
            (type(s).kind or type(s).__name__, inputs, s.fingerprint())
            for s, inputs in in_order(stage)
        ]
        found = Fingerprint(name, steps)
        self._stage, self._files, self._stamps = stage, found.files, stamps(found.files)
        self.key = Fingerprint(
            __version__, found.digest, map(cache(file_digest), found.files)
        ).digest
        self.lineage = Fingerprint(found.digest, [*map(str, found.files)]).digest
        # What a function gives is known only once it has run, unless a name vouches for it.
        self.decides_content = found.complete or name is not None

    @contextmanager
    def built(self, draft: Path) -> Iterator[str]:
        """Write the cache to a folder that goes at the end, and give the hash of its content."""
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            self._stage.close()
            self._stage.prepare()
            build = disk_format.write(draft, _blocks_with_ids(self._stage), self._notes)
            if stamps(self._files) != self._stamps:
                raise RuntimeError("A source file changed while its cache was built. Try again.")
            yield build
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            self._stage.close()

    def outdates(self, entry: Path) -> bool:
        """Whether that is this pipeline's cache of its files' earlier content."""
        with suppress(*UNREADABLE):
            manifest = read_manifest(entry)
            return manifest["lineage"] == self.lineage and manifest["key"] != self.key
        return False

    def _notes(self) -> dict[str, Any]:
        n_ids, files, runs = self._stage.layout
        return {
            "layout": [int(n_ids), files.tolist(), None if runs is None else runs.tolist()],
            "batch_depth": self._stage.batch_depth,
            "description": _frozen_description(self._stage),
            "key": self.key,
            "lineage": self.lineage,
        }


def _open_or_build(
    stage: Stage, folder: Path, name: str | None, overwrite: bool
) -> tuple[Path, CacheFiles]:
    (folder := extensible(folder)).mkdir(parents=True, exist_ok=True)
    recipe = _Recipe(stage, name)
    if recipe.decides_content:
        entry = folder / recipe.key
        if overwrite or (opened := _open_if_sound(entry)) is None:
            with _lock(entry):
                if overwrite or (opened := _open_if_sound(entry)) is None:
                    with recipe.built(draft := entry.with_suffix(".partial")):
                        opened = _install(draft, entry)
    else:
        draft = folder / f"{secrets.token_hex(_KEY_LENGTH // 2)}.partial"
        with _lock(draft), recipe.built(draft) as build, _lock(entry := folder / build):
            opened = _open_if_sound(entry) or _install(draft, entry)
        draft.with_suffix(".lock").unlink(missing_ok=True)
    _remove_leftovers(entry, recipe)
    _set_latest(folder / _LATEST, opened[0].name)
    return opened


def _lock(entry: Path, timeout: float = -1) -> FileLock:
    return FileLock(entry.with_name(f"{entry.name[:_KEY_LENGTH]}.lock"), timeout)


def _set_latest(path: Path, text: str) -> None:
    """A cache in a read-only folder works without it."""
    with suppress(OSError):
        if not path.exists() or path.read_bytes() != text.encode():
            with replacing(path) as draft:
                draft.write_text(text, "ascii")


def _with_successors(entry: Path) -> list[Path]:
    return [entry, *entry.parent.glob(f"{entry.name}-*")]


def _open_if_sound(entry: Path) -> tuple[Path, CacheFiles] | None:
    for each in _with_successors(entry):
        with suppress(DamagedCache):
            return each, CacheFiles(each)
    return None


def _install(draft: Path, entry: Path) -> tuple[Path, CacheFiles]:
    # The manifest is never mapped, so what stays of these is no cache.
    for old in _with_successors(entry):
        shutil.rmtree(old, ignore_errors=True)
    if entry.is_dir():
        entry = entry.with_name(f"{entry.name}-{secrets.token_hex(4)}")
    move(draft, entry)
    return entry, CacheFiles(entry)


def _remove_leftovers(entry: Path, recipe: _Recipe) -> None:
    """Remove outdated or replaced caches, and killed builds. One under way holds its lock."""
    replaced = [each for each in _with_successors(entry) if not (each / MANIFEST).exists()]
    for other in filter(Path.is_dir, entry.parent.glob("[0-9a-f]" * _KEY_LENGTH + "*")):
        if other.suffix == ".partial" or recipe.outdates(other) or other in replaced:
            with suppress(OSError), _lock(other, timeout=0):
                remove_folder(other, last=[MANIFEST])
