"""Changes a file wholly or not at all, through a file object that h5py writes to.

The HDF5 library does not survive a failed write: it crashes, or leaves the file unreadable. So it
is never told of one.
"""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ortdata._disk import is_locked_by_another


class Transaction(io.RawIOBase):
    """Writes below `protected`, and all after one has failed, are held in memory until `commit`."""

    def __init__(self, file: io.FileIO, protected: int) -> None:
        self._file, self._protected = file, protected
        self._first_size = self._size = file.seek(0, os.SEEK_END)
        self._place = 0
        self._held: list[tuple[int, bytes]] = []
        self._replaced: list[tuple[int, bytes]] = []
        self._error: OSError | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def truncate(self, size: int | None = None) -> int:
        self._size = self._place if size is None else size
        return self._size

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        start, found = self._place, bytearray(self._read(self._place, len(buffer)))
        for offset, data in self._held:
            low, high = max(start, offset), min(start + len(found), offset + len(data))
            if low < high:
                found[low - start : high - start] = data[low - offset : high - offset]
        memoryview(buffer).cast("B")[:] = found
        self._place += len(found)
        return len(found)

    def write(self, buffer: memoryview) -> int:  # type: ignore[override]
        start, data = self._place, bytes(buffer)
        self._place += len(data)
        self._size = max(self._size, self._place)
        old = len(data) if self._error else min(max(self._protected - start, 0), len(data))
        if old:
            self._held.append((start, data[:old]))
        try:
            self._write(start + old, data[old:])
        except OSError as error:
            self._error = error
            self._held.append((start, data))
        return len(data)

    def check(self) -> None:
        """Raise the error that a write has met, if any."""
        if self._error:
            raise self._error

    def commit(self) -> None:
        self.check()
        self._file.truncate(max(self._size, self._first_size))
        # A file system may report a full disk only now.
        os.fsync(self._file.fileno())
        for offset, data in self._held:
            self._replaced.append((offset, self._read(offset, len(data))))
            self._write(offset, data)

    def roll_back(self) -> None:
        for offset, data in reversed(self._replaced):
            # The write that failed may have changed a part, or nothing.
            now = self._read(offset, len(data))
            end = next((n for n in range(len(data), 0, -1) if now[n - 1] != data[n - 1]), 0)
            self._write(offset, data[:end])
        self._file.truncate(self._first_size)

    def _read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size).ljust(size, b"\0")

    def _write(self, offset: int, data: bytes) -> None:
        self._file.seek(offset)
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]


@contextmanager
def transaction(path: Path, *, is_draft: bool) -> Iterator[Transaction]:
    """A draft is made if it is missing, and is not worth protecting."""
    if is_draft:
        path.touch()
    with open(path, "r+b", buffering=0) as file:
        if is_locked_by_another(file.fileno()):
            raise OSError("it is open in another Dataset or program. Close it there first.")
        changes = Transaction(file, 0 if is_draft else path.stat().st_size)
        try:
            yield changes
            changes.commit()
        except BaseException:
            changes.roll_back()
            raise
