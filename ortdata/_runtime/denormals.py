"""Treats denormal numbers as zero while the runtime works, and only then.

Moments and weights that get no gradient decay into denormals, which x86 processors take some
hundred times as long over.
"""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_libc = ctypes.CDLL(None) if (sys.platform, platform.machine()) == ("linux", "x86_64") else None
# C's fenv_t, whose last word is the MXCSR register.
_Environment = ctypes.c_uint32 * 8
# Flush-to-zero for results, and denormals-are-zero for operands, as the pool's threads have.
_FLUSH_TO_ZERO = 0x8000 | 0x0040


def flush_in_pool(options: Any) -> None:
    """Make the pool's threads flush denormals, so that a result does not depend on the thread.

    The option may also change the thread that makes the session, for good. So make the session
    inside `flushing_denormals`.
    """
    if _libc is not None:
        options.add_session_config_entry("session.set_denormal_as_zero", "1")


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Flush denormals in this thread, and put its mode back afterwards, whoever changed it."""
    if _libc is None:
        yield
        return
    saved = _Environment()
    _libc.fegetenv(saved)
    flushing = _Environment.from_buffer_copy(saved)
    flushing[-1] |= _FLUSH_TO_ZERO
    try:
        _libc.fesetenv(flushing)
        yield
    finally:
        _libc.fesetenv(saved)
