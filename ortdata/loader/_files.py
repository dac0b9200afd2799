"""Arrays that lie in memory-mapped `.npy` files, and references by which others can map them."""

import hashlib
import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ortdata._system import mapping_files

T = TypeVar("T")

_SAMPLES = 64
_SAMPLE_BYTES = 256


class MappedFiles:
    """The files behind some arrays, as they were when those arrays were taken in."""

    def __init__(self, arrays: Iterable[np.ndarray]) -> None:
        self._maps = [whole for array in arrays if (whole := _whole_map(array)) is not None]
        self._identities = {whole.filename: _identity(whole.filename) for whole in self._maps}

    def check_whole(self) -> None:
        """Refuse a file that was cut short: reading a map past its end kills the process."""
        for whole in self._maps:
            size, needed = whole.base.size(), whole.offset + whole.nbytes
            if size < needed:
                raise ValueError(
                    f"{whole.filename} has changed since it was mapped: it holds {size} bytes, and "
                    f"held at least {needed}. Load it again, and make a new loader or Dataset."
                )

    def checking(self, items: Iterator[T]) -> Iterator[T]:
        """The items, with `check_whole` before each is made."""
        return self._checked(items) if self._maps else items

    def _checked(self, items: Iterator[T]) -> Iterator[T]:
        self.check_whole()
        for item in items:
            yield item
            self.check_whole()

    def reference(self, array: np.ndarray) -> dict[str, Any] | None:
        """Plain values from which `open_reference` maps the array, if its file still holds it."""
        whole = _whole_map(array)
        # Edits to a copy-on-write map never reach the file. Maps of other formats may be
        # temporary, as those are in which joblib hands arrays to its workers.
        if whole is None or whole.mode == "c" or not str(whole.filename).endswith(".npy"):
            return None
        identity = _identity(whole.filename)
        if identity is None or identity != self._identities.get(whole.filename):
            return None
        return _describe(array, whole)


def reference_to(path: Path) -> dict[str, Any]:
    """A reference to the whole of a `.npy` file."""
    whole = np.load(path, mmap_mode="r")
    return _describe(whole, whole)


def open_reference(reference: dict[str, Any]) -> np.ndarray:
    """Map the array again, read-only, unless its file has changed or gone."""
    path = reference["path"]
    try:
        status = os.stat(path)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"This loader was pickled as a reference to {path}, which is gone. The temporary files "
            "of share() last until close() or their creator's exit; share(folder) keeps them."
        ) from None
    if (status.st_size, status.st_mtime_ns) == (reference["size"], reference["modified"]):
        with mapping_files():
            array = np.memmap(
                path, reference["dtype"], "r", reference["offset"], reference["shape"]
            )
        if _fingerprint(array) == reference["fingerprint"]:
            return array
    raise ValueError(
        f"This loader was pickled as a reference to {path}, which has changed since. Make a new "
        "loader from the file as it is now."
    )


def _describe(array: np.ndarray, whole: Any) -> dict[str, Any]:
    status = os.stat(whole.filename)
    return {
        "path": str(whole.filename),
        "offset": whole.offset + array.ctypes.data - whole.ctypes.data,
        "dtype": array.dtype.str,
        "shape": array.shape,
        "size": status.st_size,
        "modified": status.st_mtime_ns,
        "fingerprint": _fingerprint(array),
    }


def _fingerprint(array: np.ndarray) -> str:
    """A digest of evenly spread samples, for rewrites that the file's coarse clock misses."""
    content = array.reshape(-1).view(np.uint8)
    digest = hashlib.sha256(content[-_SAMPLE_BYTES:].data)
    for start in range(0, len(content), max(_SAMPLE_BYTES, len(content) // _SAMPLES)):
        digest.update(content[start : start + _SAMPLE_BYTES].data)
    return digest.hexdigest()


def _whole_map(array: np.ndarray) -> Any:
    """The np.memmap of which this is a view, or None. A slice's own `offset` is not updated."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) else None


def _identity(path: Any) -> tuple[int, int] | None:
    if path is None or not os.path.exists(path):
        return None
    status = os.stat(path)
    return status.st_dev, status.st_ino
