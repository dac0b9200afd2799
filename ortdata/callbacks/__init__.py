"""Callbacks watch and steer `Trainer.fit`."""

from ortdata.callbacks._base import Callback, Run
from ortdata.callbacks._checkpoint import Checkpoint
from ortdata.callbacks._progress import ProgressBar
from ortdata.callbacks._tensorboard import TensorBoard
from ortdata.callbacks._watchers import EarlyStopping, ReduceOnPlateau

__all__ = [
    "Callback",
    "Checkpoint",
    "EarlyStopping",
    "ProgressBar",
    "ReduceOnPlateau",
    "Run",
    "TensorBoard",
]

# Pickles name a class by its public path.
for _name in __all__:
    globals()[_name].__module__ = __name__
