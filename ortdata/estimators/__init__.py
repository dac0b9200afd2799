"""scikit-learn estimators that train on ONNX Runtime."""

from ortdata.estimators._any_model import OrtClassifier, OrtRegressor
from ortdata.estimators._mlp import OrtMLPClassifier, OrtMLPRegressor
from ortdata.estimators._pretrained import (
    OrtChatModel,
    OrtImageClassifier,
    OrtTextClassifier,
    OrtTextEmbedder,
    PretrainedEstimator,
    RowError,
    save_with_notes,
)
from ortdata.estimators._skl2onnx import register_with_skl2onnx

__all__ = [
    "OrtChatModel",
    "OrtClassifier",
    "OrtImageClassifier",
    "OrtMLPClassifier",
    "OrtMLPRegressor",
    "OrtRegressor",
    "OrtTextClassifier",
    "OrtTextEmbedder",
]

register_with_skl2onnx([OrtClassifier, OrtMLPClassifier, OrtMLPRegressor, OrtRegressor])
