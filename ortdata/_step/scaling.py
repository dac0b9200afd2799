"""Loss scaling, which keeps float16 gradients from vanishing. The numbers are PyTorch's."""

from collections.abc import Mapping, Sequence
from functools import reduce

from ortdata._ir import Tensor
from ortdata._step.layout import LOSS_GROUP, slot_name

# The factor on the loss, and how many steps in a row it has not overflowed.
SCALING_SLOTS = {"scale": 2.0**16, "streak": 0.0}
SCALE, _STREAK = (slot_name(LOSS_GROUP, slot) for slot in SCALING_SLOTS)

_STEPS_TO_GROW = 2000
_SMALLEST, _LARGEST = 2.0**-24, 2.0**32


def unless_overflowed(
    state: Mapping[str, Tensor], following: Mapping[str, Tensor], grads: Sequence[Tensor]
) -> dict[str, Tensor]:
    """The next state. A gradient that is not finite halves the scale, and changes nothing else."""
    scale, total = state[SCALE], reduce(Tensor.__add__, (grad.sum() for grad in grads))
    is_finite = (total - total).equals(0)
    # At the smallest scale it is no overflow. The update goes ahead, and is reported as diverged.
    is_skipped = ~is_finite & (scale > _SMALLEST)
    streak = (state[_STREAK] + 1).masked(is_finite)
    grows = streak >= _STEPS_TO_GROW
    return {name: is_skipped.where(state[name], x) for name, x in following.items()} | {
        SCALE: is_skipped.where(scale * 0.5, grows.where(scale * 2, scale).minimum(_LARGEST)),
        _STREAK: streak.masked(~grows),
    }
