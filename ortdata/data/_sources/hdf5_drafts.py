"""Edits a copy of a file, which then takes its place. HDF5 has no journal to survive a kill."""

import io
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, NamedTuple

from ortdata._disk import Stamp, replacing, stamps
from ortdata._system import close_for_move, is_locked_by_hdf5

# A smaller file is copied about as fast as it is opened.
_SMALLEST_SPARE = 2**20
_SPARE_SECONDS = 60


class DraftFile(io.FileIO):
    """What h5py writes to. HDF5 crashes after a failed write, so it is never told of one."""

    def __init__(self, path: Path) -> None:
        path.touch()
        super().__init__(path, "r+")
        self.spans: list[tuple[int, int]] = []
        self._error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []
        self._signals: list[Callable[[], object]] = []

    def write(self, buffer: Any) -> int:
        start, data = self.tell(), memoryview(buffer).cast("B")
        self.spans.append((start, len(data)))
        try:
            while not self._error and (done := self.tell() - start) < len(data):
                super().write(data[done:])
        except OSError as error:
            self._error = error
        if self._error:
            self._unwritten.append((start, bytes(data)))
        return len(data)

    def readinto(self, buffer: Any) -> int:
        start, found = self.tell(), memoryview(buffer).cast("B")
        found[:] = self.read(len(found)).ljust(len(found), b"\0")
        for offset, data in self._unwritten:
            low, high = max(start, offset), min(start + len(found), offset + len(data))
            if low < high:
                found[low - start : high - start] = data[low - offset : high - offset]
        return len(found)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = error
            return 0

    def check(self) -> None:
        """Raise what was held back: an interrupt, or the error that a write has met."""
        while self._signals:
            self._signals.pop(0)()
        if self._error:
            raise self._error

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Hold signals back until `check`, since Ctrl-C would fail a write too."""

        def hold(handler: Callable[..., object], *arguments: object) -> None:
            self._signals.append(partial(handler, *arguments))

        with ExitStack() as stack:
            is_main = threading.current_thread() is threading.main_thread()
            for number in signal.valid_signals() if is_main else ():
                if callable(handler := signal.getsignal(number)):
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, partial(hold, handler))
            yield
        self.check()


class _FileEdit(NamedTuple):
    """A file's last edit: when, the stamps that it left, and the bytes that its spare lacks."""

    time: float
    stamps: list[Stamp]
    spans: list[tuple[int, int]]
    remove_spare: Callable[[], object]


_last_edits: dict[Path, _FileEdit] = {}


@contextmanager
def edited_copy(path: Path) -> Iterator[DraftFile]:
    """A copy of the file, which replaces it if the block ends well.

    A copy for each of many appends would take quadratic time. So a file that is edited again and
    again keeps its previous version as a spare, which needs only the last edit to be the next copy.
    """
    spare = path.with_name(f".{path.name[:200]}.spare")
    with open(path, "r+b") as current:
        status = os.fstat(current.fileno())
        if is_locked_by_hdf5(current.fileno()) or not os.path.samestat(status, path.stat()):
            raise OSError("it is open in another Dataset or program. Close it there first.")
        last = _last_edits.pop(path, None)
        with replacing(path) as draft:
            if last and last.stamps == stamps([path, spare]) and _is_unused(spare):
                _catch_up(spare.rename(draft), current, last.spans)
            else:
                shutil.copyfile(path, draft)
            _remove_old_spares(last)
            spare.unlink(missing_ok=True)
            with DraftFile(draft) as file:
                yield file
            # Another program's write then changes the stamp, even within this tick of the clock.
            os.utime(draft, ns=(time.time_ns(), draft.stat().st_mtime_ns - 1))
            remove_spare = Finalize(None, spare.unlink, (True,), exitpriority=0)
            close_for_move(current)
            if last and status.st_size >= _SMALLEST_SPARE and not path.is_symlink():
                with suppress(OSError):
                    spare.hardlink_to(path)
        _last_edits[path] = _FileEdit(
            time.monotonic(), stamps([path, spare]), file.spans, remove_spare
        )


def _is_unused(spare: Path) -> bool:
    with suppress(FileNotFoundError), open(spare, "r+b") as file:
        return spare.stat().st_nlink == 1 and not is_locked_by_hdf5(file.fileno())
    return False


def _catch_up(draft: Path, current: io.BufferedRandom, spans: list[tuple[int, int]]) -> None:
    with open(draft, "r+b") as file:
        for start, size in spans:
            file.seek(current.seek(start))
            file.write(current.read(size))
        file.truncate(current.seek(0, os.SEEK_END))


def _remove_old_spares(last: _FileEdit | None) -> None:
    if last:
        last.remove_spare()
    for path, edit in [*_last_edits.items()]:
        if edit.time < time.monotonic() - _SPARE_SECONDS:
            edit.remove_spare()
            _last_edits.pop(path, None)
