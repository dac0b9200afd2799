"""Keeps other threads off CUDA while a graph is captured, and forked processes off it for good."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from ortdata._runtime.cuda.faults import FORKED, RUNTIME_ERRORS, DeviceError, explain

# The process in which each GPU was started.
started: dict[int, int] = {}
_gate = threading.Condition()
_users: set[object] = set()
_thread, _serials = threading.local(), count()


def thread_serial() -> int:
    """A number for this thread. Unlike its ident, no later thread gets the same."""
    if not hasattr(_thread, "serial"):
        _thread.serial = next(_serials)
    return _thread.serial


def refuse_fork() -> None:
    if any(pid != os.getpid() for pid in started.values()):
        raise DeviceError(FORKED)


@contextmanager
def using() -> Iterator[None]:
    """Around any call that reaches the device. Many threads may be inside at once."""
    refuse_fork()
    user = object()
    try:
        with _gate:
            _users.add(user)
        yield
    except RUNTIME_ERRORS as error:
        explain(error)
        raise
    finally:
        with _gate:
            _users.discard(user)
            _gate.notify_all()


@contextmanager
def alone() -> Iterator[None]:
    """Like `using`, for a capture: an allocation or a copy in any other thread would spoil it."""
    refuse_fork()
    with _gate:
        _gate.wait_for(lambda: not _users)
        with using():
            yield
