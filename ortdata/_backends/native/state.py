"""The state of the native back end, which a step updates where it lies."""

from collections import defaultdict
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from ortdata._backends.compilation import InPlace
from ortdata._backends.native.commit import BOUNDS, COUNTERS
from ortdata._backends.state import State
from ortdata._step import LOSS, StateLayout, next_name

_CACHE_LINE = 64


class InPlaceState(State):
    """One buffer for each array, which serves as both sides.

    The library writes a step and counts it within one call, which no interrupt can enter. It
    refuses a step whose results would not be finite.
    """

    _starts_at_zero = True

    def __init__(self, layout: StateLayout, weights: Mapping[str, np.ndarray]) -> None:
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

    def is_finite(self) -> bool:
        return bool(np.isfinite(self._bounds).all()) or super().is_finite()

    def _before_writing(self) -> None:
        self._bounds.fill(np.nan)

    def _new_sides(self) -> list[dict[str, Any]]:
        return [{name: _aligned(g.shape, g.dtype) for name, g, _ in self.layout.entries()}] * 2


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that starts on a cache line, so that no vector straddles two."""
    size = prod(shape) * dtype.itemsize
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)
