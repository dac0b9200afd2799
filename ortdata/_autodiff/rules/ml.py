"""The linear models and the preprocessing of ai.onnx.ml, as skl2onnx writes them."""

import numpy as np

from ortdata._autodiff.rules.table import Call, lowering
from ortdata._ir import ML_DOMAIN, Tensor

_LINKS = {"NONE": "Identity", "LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}


@lowering("LinearRegressor", domain=ML_DOMAIN)
def _linear_regressor(call: Call) -> list[Tensor]:
    return [_linked(call, _scores(call))]


@lowering("LinearClassifier", domain=ML_DOMAIN)
def _linear_classifier(call: Call) -> list[Tensor]:
    scores, labels = _scores(call), call["classlabels_ints"] or call["classlabels_strings"]
    if scores.shape[1] == 1 and len(labels) == 2:
        scores = call.graph.concat([-scores, scores], 1)
    table = call.graph.constant(labels, np.int64 if call["classlabels_ints"] else object)
    best = scores.op("ArgMax", axis=1, keepdims=0)
    return [call.graph.add_node("Gather", [table, best], {})[0], _linked(call, scores)]


@lowering("Scaler", domain=ML_DOMAIN)
def _scaler(call: Call) -> list[Tensor]:
    return [(_floats(call) - np.array(call["offset"] or 0)) * np.array(call["scale"] or 1)]


@lowering("Normalizer", domain=ML_DOMAIN)
def _normalizer(call: Call) -> list[Tensor]:
    x = _floats(call)
    if call["norm"] == "L1" and x.made_by("Softmax") and x.node and x.node["axis"] == -1:
        return [x]
    reduction = {"L1": "ReduceL1", "L2": "ReduceSumSquare", "MAX": "ReduceMax"}[call["norm"]]
    size = x.reduce(reduction, -1, keepdims=True)
    # A row of zeros is left as it is.
    size = size + size.equals(0).cast(x.dtype)
    return [x / (size.sqrt() if call["norm"] == "L2" else size)]


@lowering("Imputer", domain=ML_DOMAIN)
def _imputer(call: Call) -> list[Tensor] | None:
    x, missing = call.inputs[0], call["replaced_value_float"]
    if not x.is_float:
        return None
    is_missing = x.op("IsNaN") if np.isnan(missing) else x.equals(missing)
    return [is_missing.where(call.graph.constant(call["imputed_value_floats"], x.dtype), x)]


@lowering("ArrayFeatureExtractor", domain=ML_DOMAIN)
def _columns(call: Call) -> list[Tensor]:
    x, indices = call.inputs
    rows = x.unsqueeze(0) if x.rank == 1 else x
    return [rows.op("Gather", indices.reshape([indices.size]), axis=-1)]


def _floats(call: Call) -> Tensor:
    return call.inputs[0].cast(np.float32)


def _scores(call: Call) -> Tensor:
    """The importer has made inputs of the coefficients and the intercepts."""
    x = _floats(call)
    return (x.unsqueeze(0) if x.rank == 1 else x).op("Gemm", *call.inputs[1:], transB=1)


def _linked(call: Call, scores: Tensor) -> Tensor:
    if (link := call["post_transform"]) not in _LINKS:
        raise ValueError(
            f"The model's {call.op} has post_transform={link!r}, but only {', '.join(_LINKS)} "
            "can be trained."
        )
    return scores.op(_LINKS[link])
