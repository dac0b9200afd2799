"""Reads the library's record of what this thread's regions did, and when. See `core/trace.h`."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from itertools import islice

from ortdata._backends.native.library import Library


class Tracing(IntEnum):
    INSTRUCTIONS = 1
    TASKS = 2


class Event(IntEnum):
    MARK = 0
    TASKS = 1
    VIEWS = 2


@contextmanager
def traced(library: Library, level: Tracing) -> Iterator[list[tuple[Event, list[int]]]]:
    """Gives a list, which at the end holds each of the block's events with its values."""
    native, size = ctypes.CDLL(library.path), ctypes.c_int64()
    events: list[tuple[Event, list[int]]] = []
    native.ortdata_end_trace.restype = ctypes.POINTER(ctypes.c_int64)
    native.ortdata_start_trace(level)
    try:
        yield events
    finally:
        first = native.ortdata_end_trace(ctypes.byref(size))
    words = iter(first[: size.value])
    events += [(Event(event), [*islice(words, next(words))]) for event in words]


def barrier(library: Library) -> float:
    """The seconds that it takes, now, to hand an empty task to another thread and wait for it."""
    measure = ctypes.CDLL(library.path).ortdata_barrier
    measure.restype = ctypes.c_double
    return measure()


def peak(library: Library) -> float:
    """The most float32 multiplications that one core makes in a second, measured now."""
    measure = ctypes.CDLL(library.path).ortdata_peak
    measure.restype = ctypes.c_double
    return measure()
