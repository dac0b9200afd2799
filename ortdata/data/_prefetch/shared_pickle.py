"""Pickles whose arrays lie in one file, which every process that opens them maps."""

import io
import mmap
from functools import cache
from pathlib import Path
from typing import IO, Any

import cloudpickle
import numpy as np

from ortdata.data._stage import CHUNK_BYTES

# A smaller array takes no more room than the object that would stand for it.
_SMALLEST_SHARED = 256
_ALIGNMENT = 64


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: IO[bytes], arrays: IO[bytes]) -> None:
        super().__init__(stream)
        self._arrays = arrays

    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject
        if not is_plain or not value.ndim or value.nbytes < _SMALLEST_SHARED:
            return super().reducer_override(value)
        self._arrays.write(bytes(-self._arrays.tell() % _ALIGNMENT))
        offset, step = self._arrays.tell(), max(1, CHUNK_BYTES * len(value) // value.nbytes)
        for start in range(0, len(value), step):
            self._arrays.write(value[start : start + step].tobytes())
        return _view, (self._arrays.name, offset, value.dtype, value.shape)


def dumps(value: object, arrays: Path) -> bytes:
    """A pickle that opens for as long as the file `arrays`, which this writes, is there."""
    with io.BytesIO() as stream, open(str(arrays), "wb") as file:
        _Pickler(stream, file).dump(value)
        return stream.getvalue()


def _view(path: str, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(shape, dtype, _map(path), offset)


@cache
def _map(path: str) -> mmap.mmap:
    """Copy-on-write, since a mapped function may write to an array that it has captured."""
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
