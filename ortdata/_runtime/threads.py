"""How many threads a session or a step gets."""

import multiprocessing
import os
import threading
from functools import cache
from multiprocessing.dummy import DummyProcess
from numbers import Integral

# On tensors of so few elements, handing work to other threads takes longer than the work.
_ONE_THREAD_UP_TO = 16_384


def check_threads(threads: object) -> None:
    if threads is None:
        return
    if isinstance(threads, bool) or not isinstance(threads, Integral) or int(threads) < 1:
        raise ValueError(f"threads is {threads!r}, but must be a positive integer or None.")


def default_threads() -> int:
    """One in a pool's worker, else OMP_NUM_THREADS, else every core that this process may use.

    The runtime's own default ignores all three, and its idle threads spin: workers that each
    take every core run ten times slower than workers with one thread.
    """
    in_thread_pool = isinstance(threading.current_thread(), DummyProcess)
    if in_thread_pool or multiprocessing.parent_process() is not None:
        return 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdigit() and int(limit) > 0:
        return int(limit)
    return usable_cores()


def usable_cores() -> int:
    """How many cores this process's affinity and its container's quota allow."""
    # Reading the quota takes longer than a small `predict`, so it is read once for each affinity.
    return _cores(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None)


@cache
def _cores(affinity: int | None) -> int:
    import joblib

    return joblib.cpu_count()


def threads_for(largest: float, asked: int | None) -> int:
    """For a graph whose largest tensor has so many elements."""
    return asked or (1 if largest <= _ONE_THREAD_UP_TO else default_threads())
