"""The trainer and its one loop."""

import ortdata as _ortdata
from ortdata.training._history import History
from ortdata.training._loop import DivergenceError
from ortdata.training._trainer import Trainer

__all__ = ["History", "Trainer", "fit_artifacts"]


def __getattr__(name: str) -> object:
    # A released import path, for a function whose package imports this one.
    if name == "fit_artifacts":
        return getattr(_ortdata, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
