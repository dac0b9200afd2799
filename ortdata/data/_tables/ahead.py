"""Maps a function over items on a few threads, in order and with bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from typing import TypeVar

from ortdata._runtime import default_threads

T = TypeVar("T")
U = TypeVar("U")

# Each thread holds a result, and more would only wait for the interpreter's lock.
_MAX_THREADS = 4


def map_ahead(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Like `map`. It pays for functions that release the GIL; a single item starts no thread."""
    rest = iter(items)
    first = list(islice(rest, 2))
    items, count = chain(first, rest), min(default_threads(), _MAX_THREADS) if first[1:] else 1
    if count == 1:
        yield from map(function, items)
        return
    threads = ThreadPoolExecutor(count, "ortdata-read")
    futures = (threads.submit(function, item) for item in items)
    try:
        pending = deque(islice(futures, count))
        while pending:
            pending.extend(islice(futures, 1))
            yield pending.popleft().result()
    finally:
        # The garbage collector may close this generator on one of these very threads.
        with suppress(RuntimeError):
            threads.shutdown(cancel_futures=True)
