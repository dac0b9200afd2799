"""Rewrites of the forward graph and its loss, before they are differentiated."""

from collections.abc import Callable, Sequence

from ortdata._ir import Tensor
from ortdata._passes.compaction import compact
from ortdata._passes.forward import Forward, Precision
from ortdata._passes.fronts import Front, mark_front, marked_front
from ortdata._passes.linear_cross_entropy import fuse_cross_entropy
from ortdata._passes.links import binary_logits, class_logits
from ortdata._passes.precision import autocast
from ortdata._passes.recompute import recompute

PASSES: Sequence[Callable[[Forward], Forward]] = (
    mark_front,
    compact,
    fuse_cross_entropy,
    autocast,
    recompute,
)


def run_passes(forward: Forward) -> Sequence[Tensor]:
    """What stands for the outputs after every pass."""
    for run in PASSES:
        forward = run(forward)
    return forward.outputs
