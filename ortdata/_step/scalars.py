"""The numbers that change from step to step, such as the learning rate and Adam's corrections.

They are inputs of the step, because a dozen scalar nodes cost as much as a small layer. The
optimizer's own formulas give them, folded by the builder for a stretch of steps at once.
"""

import numpy as np

from ortdata._ir import Graph
from ortdata._step.layout import Layout
from ortdata._step.update import factors
from ortdata.optim import UpdatePlan, computed

DRAW = "ortdata:draw"
# Stretches start at multiples of this, so that a step's numbers never depend on where a run began.
STRETCH = 4096


def scalar_name(factor: str) -> str:
    return f"ortdata:{factor}"


def scalar_table(
    optimizer: UpdatePlan, layout: Layout, stretch: int, rate_scale: float
) -> np.ndarray:
    """A record for each step of a stretch, with a field for each scalar input."""
    steps = np.arange(stretch * STRETCH, (stretch + 1) * STRETCH, dtype=np.float64)
    found = factors(optimizer, Graph().constant(steps), rate_scale)
    fields = [(DRAW, steps.dtype), *((scalar_name(name), layout.dtype) for name in found)]
    table = np.zeros(STRETCH, np.dtype(fields, align=True))
    table[DRAW] = steps
    with np.errstate(over="ignore"):
        for name, tensor in found.items():
            table[scalar_name(name)] = computed(tensor)
    return table
