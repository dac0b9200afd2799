"""Losses and penalties.

A loss gives a value for each row, the mean over that row's elements. A batch's loss is the
mean of those, by the sample weights. A target is never broadcast.
"""

from ortdata._autodiff import UserTensor as Tensor
from ortdata.losses._base import FunctionLoss, Loss, ModelOutput, TargetUse
from ortdata.losses._ctc import CTC
from ortdata.losses._losses import (
    AbsoluteError,
    BinaryCrossEntropy,
    CrossEntropy,
    Hinge,
    Huber,
    NextToken,
    Poisson,
    Quantile,
    SquaredError,
)
from ortdata.losses._penalties import L1, L2, Penalty
from ortdata.losses._representation import InfoNCE, KLDivergence
from ortdata.losses._targets import ANY_NUMBER, Domain, without_trailing_ones

__all__ = [
    "CTC",
    "L1",
    "L2",
    "AbsoluteError",
    "BinaryCrossEntropy",
    "CrossEntropy",
    "Hinge",
    "Huber",
    "InfoNCE",
    "KLDivergence",
    "Loss",
    "ModelOutput",
    "NextToken",
    "Poisson",
    "Quantile",
    "SquaredError",
    "Tensor",
]

# Pickles name a class by its public path.
for _name in __all__:
    globals()[_name].__module__ = __name__

_BY_NAME: dict[str, type[Loss]] = {
    kind._name: kind for kind in map(globals().__getitem__, __all__) if hasattr(kind, "_name")
}
