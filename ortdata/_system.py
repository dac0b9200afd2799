"""All that differs between Linux, macOS and Windows."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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
