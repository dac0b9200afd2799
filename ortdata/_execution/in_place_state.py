"""The state of the native target, which a step updates where it lies."""

from collections import defaultdict
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from ortdata._backends import BOUNDS, COUNTERS, InPlace
from ortdata._execution.state import Snapshot, State
from ortdata._step import LOSS, Layout, next_name

_CACHE_LINE = 64


class InPlaceState(State):
    """One buffer for each array, which serves as both sides.

    The library writes a step and counts it within one call, which no interrupt can enter. It
    refuses a step whose results would not be finite.
    """

    def __init__(self, layout: Layout, weights: Mapping[str, np.ndarray]) -> None:
        groups: dict[Any, dict[str, str]] = defaultdict(dict)
        for name, group, _ in layout.entries():
            groups[group.name][name] = next_name(name)
        self.update = InPlace(LOSS, list(groups.values()))
        self._bounds = np.empty((len(self.update.arrays), 2))
        self._counters = np.zeros(2, np.int64).data
        # What the update reads and writes besides the arrays.
        self.bookkeeping = {COUNTERS: np.asarray(self._counters), BOUNDS: self._bounds}
        super().__init__(layout, weights)

    @property
    def steps(self) -> int:
        return self._counters[0]

    @steps.setter
    def steps(self, steps: int) -> None:
        self._counters[0] = steps

    @property
    def has_refused(self) -> bool:  # type: ignore[override]
        return self._counters[1] > 0

    def commit(self) -> bool:
        return not self._counters[1]

    def forget_refusal(self) -> None:
        self._counters[1] = 0

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._bounds.fill(np.nan)
        super().write(arrays)

    def restore(self, snapshot: Snapshot) -> None:
        self._bounds.fill(np.nan)
        super().restore(snapshot)

    def is_finite(self) -> bool:
        return bool(np.isfinite(self._bounds).all()) or super().is_finite()

    def _new_sides(self) -> list[dict[str, Any]]:
        arrays = {}
        for name, group, slot in self.layout.entries():
            arrays[name] = _aligned(group.shape, group.dtype)
            if slot is not None and group.slots[slot]:
                arrays[name].fill(group.slots[slot])
        return [arrays, arrays]


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    size = prod(shape) * dtype.itemsize
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)
