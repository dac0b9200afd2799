"""The numbers that change from step to step, such as the learning rate and Adam's corrections.

They are inputs of the step, because a dozen scalar nodes cost as much as a small layer. The
optimizer's own formulas give them, folded by the builder for a stretch of steps at once.
"""

from functools import lru_cache, partial

import numpy as np

from ortdata._ir import Graph
from ortdata._step.layout import StateLayout
from ortdata.optim import UpdatePlan, computed

# With the seed, it decides what random operators sample, such as dropout masks.
RNG_COUNTER = "ortdata:rng_counter"
# Stretches start at multiples of this, so that a step's numbers never depend on where a run began.
_STRETCH = 4096


def scalar_name(factor: str) -> str:
    return f"ortdata:{factor}"


class ScalarTable:
    """The scalar inputs of any steps, from a table of the latest stretch."""

    def __init__(self, optimizer: UpdatePlan, layout: StateLayout) -> None:
        self._stretch = lru_cache(1)(partial(scalar_table, optimizer, layout))

    def records(self, first: int, count: int, rate_scale: float) -> np.ndarray:
        """A structured array, with a record for each step."""
        stretch, offset = divmod(first, _STRETCH)
        records = self._stretch(stretch, rate_scale)[offset : offset + count]
        if (done := len(records)) == count:
            return records
        rest = self.records(first + done, count - done, rate_scale)
        return np.concatenate([records, rest], dtype=records.dtype)


def scalar_table(
    optimizer: UpdatePlan, layout: StateLayout, stretch: int, rate_scale: float
) -> np.ndarray:
    """A record for each step of a stretch, with a field for each scalar input."""
    steps = np.arange(stretch * _STRETCH, (stretch + 1) * _STRETCH, dtype=np.float64)
    found = optimizer.factors(Graph().constant(steps), rate_scale)
    fields = [(RNG_COUNTER, steps.dtype), *((scalar_name(name), layout.dtype) for name in found)]
    table = np.zeros(_STRETCH, np.dtype(fields, align=True))
    table[RNG_COUNTER] = steps
    with np.errstate(over="ignore"):
        for name, tensor in found.items():
            table[scalar_name(name)] = computed(tensor)
    return table
