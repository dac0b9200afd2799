"""Bind training data into ONNX Runtime with no copy, and train ONNX models from it."""

import os as _os
import sys as _sys
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from ortdata import callbacks, data, layers, losses, metrics, optim, tabular
    from ortdata._autodiff import UnsupportedOperatorError
    from ortdata._ort_training import fit_artifacts
    from ortdata._passes.adapters import LoRA
    from ortdata._pretrained import (
        OrtChatModel,
        OrtImageClassifier,
        OrtTextClassifier,
        OrtTextEmbedder,
    )
    from ortdata.estimators import OrtClassifier, OrtMLPClassifier, OrtMLPRegressor, OrtRegressor
    from ortdata.loader import OrtDataLoader
    from ortdata.tabular import OrtTableClassifier, OrtTableRegressor
    from ortdata.training import DivergenceError, History, Trainer

__version__ = "0.2.0"

__all__ = [
    "DivergenceError",
    "History",
    "LoRA",
    "OrtChatModel",
    "OrtClassifier",
    "OrtDataLoader",
    "OrtImageClassifier",
    "OrtMLPClassifier",
    "OrtMLPRegressor",
    "OrtRegressor",
    "OrtTableClassifier",
    "OrtTableRegressor",
    "OrtTextClassifier",
    "OrtTextEmbedder",
    "Trainer",
    "UnsupportedOperatorError",
    "callbacks",
    "data",
    "fit_artifacts",
    "layers",
    "losses",
    "metrics",
    "optim",
    "tabular",
]

# Names load on first use, so that the loader does not pay for onnx, scikit-learn or pandas.
_PACKAGE_OF = {
    "DivergenceError": "training",
    "History": "training",
    "LoRA": "_passes.adapters",
    "OrtChatModel": "_pretrained",
    "OrtClassifier": "estimators",
    "OrtDataLoader": "loader",
    "OrtImageClassifier": "_pretrained",
    "OrtMLPClassifier": "estimators",
    "OrtMLPRegressor": "estimators",
    "OrtRegressor": "estimators",
    "OrtTableClassifier": "tabular",
    "OrtTableRegressor": "tabular",
    "OrtTextClassifier": "_pretrained",
    "OrtTextEmbedder": "_pretrained",
    "Trainer": "training",
    "UnsupportedOperatorError": "_autodiff",
    "fit_artifacts": "_ort_training",
}

# The runtime reads this as it is imported. If that is past, its own switch stops further events.
_os.environ["ORT_DISABLE_TELEMETRY"] = _os.environ.get("ORT_DISABLE_TELEMETRY") or "1"
if _os.environ["ORT_DISABLE_TELEMETRY"] == "1" and "onnxruntime" in _sys.modules:
    getattr(_sys.modules["onnxruntime"], "disable_telemetry_events", lambda: None)()


def __getattr__(name: str) -> object:
    if name in _PACKAGE_OF:
        return getattr(_import_module(f"ortdata.{_PACKAGE_OF[name]}"), name)
    if name in __all__:
        return _import_module(f"ortdata.{name}")
    raise AttributeError(f"module 'ortdata' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
