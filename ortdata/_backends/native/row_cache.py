"""Keeps what frozen fronts give for each row, within a share of the machine's memory."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakSet

import numpy as np

from ortdata._system import memory_bytes

Entry = Sequence[np.ndarray]

# For all the trainers of a process.
MEMORY_SHARE = 1 / 8
# What Python spends on an entry, besides its elements.
_ENTRY_BYTES = 400
_MAX_REMEMBERED = 2**18


@dataclass
class Outlook:
    """What a fit knows of the batches to come."""

    # Whether another epoch follows this one.
    repeats: bool = False
    # The processes that may share the machine's memory.
    ranks: int = 1


class RowCache:
    """Keeps a row at once if another epoch follows, and otherwise when it comes a second time.

    After an epoch in which no row came again, it is emptied and always waits for the second time.
    A full cache replaces nothing: under shuffling, any row is as likely to come next as another.
    """

    def __init__(self, outlook: Outlook) -> None:
        self.size = 0
        self._outlook, self._entries = outlook, dict[Hashable, Entry]()
        self._seen, self._is_hopeful = set[int](), True
        self._epoch, self._is_useless = -1, False
        _caches.add(self)

    def find(self, keys: Sequence[Hashable], epoch: int) -> dict[Hashable, Entry]:
        if epoch != self._epoch:
            if self._is_useless:
                self._entries, self.size, self._is_hopeful = {}, 0, False
            self._epoch, self._is_useless = epoch, bool(self._entries)
        found = {key: self._entries[key] for key in keys if key in self._entries}
        if found or not self._seen.isdisjoint(map(hash, keys)):
            self._is_useless = False
        return found

    def offer(self, entries: Mapping[Hashable, Entry]) -> None:
        room = MEMORY_SHARE * memory_bytes() / self._outlook.ranks - sum(
            each.size for each in _caches
        )
        is_eager = self._is_hopeful and self._outlook.repeats
        for key, entry in entries.items():
            size = _ENTRY_BYTES + sum(x.nbytes for x in entry)
            if size <= room and (is_eager or hash(key) in self._seen):
                self._entries[key] = entry
                self._seen.discard(hash(key))
                self.size, room = self.size + size, room - size
            elif len(self._seen) < _MAX_REMEMBERED:
                self._seen.add(hash(key))


_caches: WeakSet[RowCache] = WeakSet()
