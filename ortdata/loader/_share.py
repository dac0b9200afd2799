"""Writes arrays to files that many processes can map, and removes the temporary ones."""

import atexit
import gc
import hashlib
import platform
import tempfile
import uuid
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import numpy as np

from ortdata._disk import remove_folder, replacing
from ortdata._system import mapping_files
from ortdata.loader._files import MappedFiles, reference_to

_PREFIX = "ortdata-shared-"
_AFTER_CHILDREN_ARE_JOINED = -1


class TemporaryFolder:
    """Files that go with `close()` or with the exit of the process that made them.

    They outlive this object, since a pickle may be all that still refers to them. The process holds
    a lock on the folder, so the next one to be made can remove those whose makers were killed.
    """

    def __init__(self) -> None:
        _sweep()
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        lock = _lock(self.path)
        # Unlike atexit, this also runs when the creator is a worker, and never in a forked child.
        self.close = Finalize(
            None, _close, (self.path, lock), exitpriority=_AFTER_CHILDREN_ARE_JOINED
        )
        # It gets the mark that a sweep looks for only once the lock is seen to keep others out.
        with suppress(OSError, NotImplementedError):
            lock.acquire()
            if _is_held(self.path):
                (self.path / _mark()).touch()

    def locate(self, mapped: MappedFiles, array: np.ndarray) -> dict[str, Any]:
        reference = mapped.reference(array)
        if reference and not Path(reference["path"]).parent.name.startswith(_PREFIX):
            return reference
        path = self.path / f"{uuid.uuid4().hex}.npy"
        np.save(path, array)
        return reference_to(path)


def _mark() -> str:
    """Another host that shares the folder may not see our locks."""
    return f"{platform.node()}.held.lock"


def _lock(folder: Path) -> Any:
    # Only here, as it takes longer to import than a small fit does.
    from filelock import FileLock

    class Lock(FileLock):
        def __del__(self, *_: object, **__: object) -> None:
            """A forked child shares its parent's lock, and must not release it."""

    return Lock(folder / "folder.lock", timeout=0, thread_local=False)


def _is_held(folder: Path) -> bool:
    with suppress(TimeoutError), _lock(folder):
        return False
    return True


def _sweep() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if (folder / _mark()).exists() and not _is_held(folder):
                remove_folder(folder, last=[_mark()])


def _close(folder: Path, lock: Any) -> None:
    lock.release()
    remove_folder(folder, last=[_mark()])
    if folder.exists():
        atexit.register(_remove_once_unmapped, folder)


def _remove_once_unmapped(folder: Path) -> None:
    gc.collect()
    remove_folder(folder, last=[_mark()])


def kept_in(folder: Path, array: np.ndarray) -> dict[str, Any]:
    """A file is named by its content, so sharing again replaces none that a job may be reading."""
    digest = _digest(array)
    path = folder / f"{digest}.npy"
    if not _holds(path, digest):
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft, open(draft, "wb") as file:
            np.save(file, array)
    return reference_to(path)


def _digest(array: np.ndarray) -> str:
    digest = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]


def _holds(path: Path, digest: str) -> bool:
    try:
        with mapping_files():
            return _digest(np.load(path, mmap_mode="r")) == digest
    except (FileNotFoundError, EOFError, ValueError):
        return False
