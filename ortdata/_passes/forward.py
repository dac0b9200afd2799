"""What a pass takes and gives."""

from collections.abc import Sequence
from dataclasses import dataclass

from ortdata._ir import Tensor

# The composite that marks what a frozen front gives.
KEPT = "Kept"


@dataclass(frozen=True)
class Precision:
    name: str
    # Without 16-bit kernels, float32 ones run on rounded inputs and their results are rounded.
    # That is what a GPU computes, since it accumulates in float32.
    has_kernels: bool


@dataclass(frozen=True)
class Forward:
    """A traced model and its loss, before they are differentiated."""

    outputs: Sequence[Tensor]
    # The weights that train. Frozen ones are constants.
    weights: Sequence[Tensor] = ()
    precision: Precision | None = None
    recomputes: bool = False
    # Whether the back end gains from shapes that depend on the batch's values.
    skips_work: bool = False
    # The inputs that hold the rows, if those may come again.
    batch: Sequence[Tensor] = ()
