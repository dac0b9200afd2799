"""Optimizers, with PyTorch's formulas and defaults, and schedules for their learning rate."""

from ortdata.optim._optimizers import (
    SGD,
    Adagrad,
    Adam,
    AdamW,
    ClipByGlobalNorm,
    Elementwise,
    Optimizer,
    RMSprop,
    Tensors,
    Update,
    check_optimizer,
)
from ortdata.optim._schedules import Constant, Cosine, InverseScaling, StepDecay, WarmUp

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "ClipByGlobalNorm",
    "Constant",
    "Cosine",
    "InverseScaling",
    "RMSprop",
    "StepDecay",
    "WarmUp",
]

# Pickles name a class by its public path.
for _name in __all__:
    globals()[_name].__module__ = __name__
