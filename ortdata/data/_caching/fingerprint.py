"""Hashes of what decides a pipeline's elements, which are the same in every process."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from datetime import date, time, timedelta
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from ortdata.data._stage import CHUNK_BYTES

_SAMPLED_FILES, _SAMPLED_BYTES, _SAMPLES_PER_FILE = 2**10, 2**28, 64


class Fingerprint:
    """The `digest` of some values, and the `files` that they name, whose content it leaves out.

    It is not `complete` if it met a function or another object, since what such a thing reads
    cannot be known.
    """

    def __init__(self, *values: object) -> None:
        self.files: list[Path] = []
        self.complete = True
        self.digest = _digest(values, self._as_json)

    def _as_json(self, value: Any) -> object:
        if isinstance(value, np.ndarray | np.generic):
            return {"array": [str(value.dtype), value.shape, *self._blocks(np.atleast_1d(value))]}
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, Iterator):
            return [_digest(item, self._as_json) for item in value]
        if isinstance(value, Path):
            self.files.append(value.absolute())
        elif isinstance(value, bytes | Number | date | time | timedelta):
            return {"value": repr(value)}
        else:
            self.complete = False
        return {"object": None}

    def _blocks(self, rows: np.ndarray) -> Iterator[str]:
        step = max(1, CHUNK_BYTES * len(rows) // max(rows.nbytes, 1))
        for block in (rows[start : start + step] for start in range(0, len(rows), step)):
            if block.dtype.hasobject:
                yield _digest(block.tolist(), self._cell_as_json)
            else:
                yield hashlib.sha256(block.tobytes()).hexdigest()

    def _cell_as_json(self, cell: Any) -> object:
        """A path in an array is a value, which no source opens."""
        return {"path": str(cell)} if isinstance(cell, Path) else self._as_json(cell)


def _digest(value: object, as_json: Callable[[Any], object]) -> str:
    text = json.dumps(value, default=as_json, skipkeys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    """Of every byte, since a write through a memory map may change no size or time."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sampled_checksum(values: object) -> int:
    """Of the values, and of up to 256 MB of the files that they name. Checkpoints store it."""
    found = Fingerprint(values)
    digest = hashlib.sha256(found.digest.encode())
    paths = found.files[:: 1 + len(found.files) // _SAMPLED_FILES]
    for path in paths:
        stretch = _SAMPLED_BYTES // len(paths) // _SAMPLES_PER_FILE
        with open(path, "rb") as file:
            size = path.stat().st_size
            for start in range(0, size, max(stretch, size // _SAMPLES_PER_FILE)):
                file.seek(start)
                digest.update(file.read(stretch))
    return int.from_bytes(digest.digest()[:4])
