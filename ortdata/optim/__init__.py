"""Optimizers, with PyTorch's formulas and defaults, and schedules for their learning rate."""

from ortdata.optim._base import Optimizer, Tensors, Update, check_optimizer
from ortdata.optim._optimizers import (
    SGD,
    Adagrad,
    Adam,
    AdamW,
    CheckedOptimizer,
    RMSprop,
    SparseAdam,
)
from ortdata.optim._plan import Cohort, UpdatePlan
from ortdata.optim._schedules import (
    Constant,
    Cosine,
    InverseScaling,
    LinearDecay,
    Schedule,
    StepDecay,
    WarmUp,
    computed,
)
from ortdata.optim._wrappers import ClipByGlobalNorm, Groups

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "ClipByGlobalNorm",
    "Constant",
    "Cosine",
    "Groups",
    "InverseScaling",
    "LinearDecay",
    "Optimizer",
    "RMSprop",
    "Schedule",
    "SparseAdam",
    "StepDecay",
    "WarmUp",
]

# Pickles name a class by its public path.
for _name in __all__:
    globals()[_name].__module__ = __name__
