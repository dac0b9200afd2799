"""All that differs between Linux, macOS and Windows."""

import ctypes
import gc
import os
import platform
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Windows' usual limit of 260 characters, less room for the names of drafts and of a cache's files.
_LONGEST_PLAIN_PATH = 180
_NOT_ENOUGH_MEMORY = 8
# The most that every macOS grants.
_OPEN_FILES = 10_240
_RETRY_DELAYS = (0, 0.02, 0.1, 0.5)


class PortablePath(type(Path())):  # type: ignore[misc]
    """Its pickle opens on any system. A Path's names the class of one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Path, (self.as_posix(),)


def extensible(path: Path) -> Path:
    """An absolute path, spelt so that it may grow past Windows' limit on the length."""
    if sys.platform == "win32" and len(text := os.path.abspath(path)) > _LONGEST_PLAIN_PATH:
        if not text.startswith("\\\\"):
            return Path(f"\\\\?\\{text}")
        if not text.startswith("\\\\?"):
            return Path(f"\\\\?\\UNC{text[1:]}")
    return path


def comparable(path: Path) -> Path:
    """The same for all spellings of a path, and only for comparing. macOS's names ignore case."""
    real = os.path.normcase(os.path.realpath(path))
    return Path(real.lower() if sys.platform == "darwin" else real)


def is_litter(name: str) -> bool:
    """What file browsers leave in a folder, and macOS beside each file on a foreign disk."""
    return name in (".DS_Store", "Thumbs.db", "desktop.ini") or name.startswith("._")


def move(source: Path, target: Path) -> None:
    """`os.replace`. Windows refuses while either is open, or a file in it, as in a virus scan."""
    if sys.platform == "win32":
        for delay in _RETRY_DELAYS:
            with suppress(PermissionError):
                os.replace(source, target)
                return
            # What holds a map may be garbage already.
            gc.collect()
            time.sleep(delay)
    os.replace(source, target)


@contextmanager
def mapping_files() -> Iterator[None]:
    """Mapping more than a file holds raises ValueError, where Windows would blame the memory.

    Each map keeps its file open, and macOS starts a process with room for only 256.
    """
    if sys.platform != "win32":
        import resource

        now, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if most == resource.RLIM_INFINITY else min(most, _OPEN_FILES)
        if 0 <= now < wanted:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
    try:
        yield
    except OSError as error:
        if getattr(error, "winerror", None) != _NOT_ENOUGH_MEMORY:
            raise
        raise ValueError("mmap length is greater than file size") from error


def change_time(path: Path, status: os.stat_result) -> int:
    """When the file's content or attributes last changed. `status` is its own."""
    if sys.platform == "win32":
        import msvcrt

        # st_ctime is its creation there. This is FILE_BASIC_INFO.
        times, read = (ctypes.c_int64 * 5)(), ctypes.windll.kernel32.GetFileInformationByHandleEx
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            read(ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), 0, times, 40)
        return times[3]
    return status.st_ctime_ns


def is_locked_by_hdf5(descriptor: int) -> bool:
    """If not, lock it as HDF5 does, until it is closed. On Windows, `move` refuses an open file."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False


def close_for_move(file: IO[bytes]) -> None:
    """Close it only where an open file cannot be replaced. Elsewhere it keeps its lock."""
    if sys.platform == "win32":
        file.close()


@cache
def memory_bytes() -> int:
    """What the machine has, or its container."""
    if sys.platform == "win32":
        # MEMORYSTATUSEX, which starts with its own size.
        status = (ctypes.c_uint64 * 8)(64)
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1]
    found = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            found = min(found, int(Path(path).read_text(encoding="ascii")))
    return found


if sys.platform == "win32":
    _control = ctypes.cdll.ucrtbase._controlfp
    _DENORMAL_CONTROL, _FLUSH = 0x03000000, 0x01000000

    @contextmanager
    def x86_flushing_denormals() -> Iterator[None]:
        saved = _control(0, 0)
        try:
            _control(_FLUSH, _DENORMAL_CONTROL)
            yield
        finally:
            _control(saved, _DENORMAL_CONTROL)

else:
    _libc = ctypes.CDLL(None)
    # C's fenv_t, and the word of it that is the MXCSR register.
    _Environment, _MXCSR = ctypes.c_uint32 * 8, 1 if sys.platform == "darwin" else 7
    # Flush-to-zero for results, and denormals-are-zero for operands.
    _FLUSH = 0x8000 | 0x0040

    @contextmanager
    def x86_flushing_denormals() -> Iterator[None]:
        saved = _Environment()
        _libc.fegetenv(saved)
        flushing = _Environment.from_buffer_copy(saved)
        flushing[_MXCSR] |= _FLUSH
        try:
            _libc.fesetenv(flushing)
            yield
        finally:
            _libc.fesetenv(saved)


def cuda_libraries(major: str) -> tuple[str, str]:
    """The names of the driver's library, and of NVRTC's for that version of CUDA."""
    if sys.platform == "win32":
        return "nvcuda.dll", f"nvrtc64_{major}0_0.dll"
    return "libcuda.so.1", f"libnvrtc.so.{major}"


def release_freed_memory() -> None:
    """glibc keeps the blocks that were freed between others, unless it is told to let them go."""
    if sys.platform == "linux" and hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def is_x86() -> bool:
    """Whether this interpreter is, which on Windows the machine need not be."""
    return "AMD64" in sys.version if sys.platform == "win32" else platform.machine() == "x86_64"
