"""Losses and penalties.

A loss gives a value for each row, the mean over that row's elements. A batch's loss is the
mean of those, by the sample weights. A target is never broadcast.
"""

from ortdata.losses._losses import (
    _BY_NAME,
    L1,
    L2,
    AbsoluteError,
    BinaryCrossEntropy,
    CrossEntropy,
    Hinge,
    Huber,
    ModelOutput,
    Poisson,
    Quantile,
    SquaredError,
    _Function,
    _Loss,
    _Penalty,
)
from ortdata.losses._targets import ANY_NUMBER, Domain, without_trailing_ones

__all__ = [
    "L1",
    "L2",
    "AbsoluteError",
    "BinaryCrossEntropy",
    "CrossEntropy",
    "Hinge",
    "Huber",
    "ModelOutput",
    "Poisson",
    "Quantile",
    "SquaredError",
]

# Pickles name a class by its public path.
for _name in __all__:
    globals()[_name].__module__ = __name__
