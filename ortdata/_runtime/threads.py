"""How many threads a session gets."""

import multiprocessing
import os
import threading
from multiprocessing.dummy import DummyProcess
from numbers import Integral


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
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
