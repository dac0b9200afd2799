"""scikit-learn estimators that train on ONNX Runtime."""

from ortdata.estimators._any_model import OrtClassifier, OrtRegressor
from ortdata.estimators._mlp import OrtMLPClassifier, OrtMLPRegressor
from ortdata.estimators._skl2onnx import register_with_skl2onnx

__all__ = ["OrtClassifier", "OrtMLPClassifier", "OrtMLPRegressor", "OrtRegressor"]

register_with_skl2onnx([OrtClassifier, OrtMLPClassifier, OrtMLPRegressor, OrtRegressor])
