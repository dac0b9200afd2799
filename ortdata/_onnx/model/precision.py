"""Half-precision files train in float32: most updates are below a half's resolution."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ortdata._onnx.model.protos import all_nodes, subgraphs

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def traced_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype.name in ("float16", "bfloat16") else dtype


def widened(array: np.ndarray) -> np.ndarray:
    return array.astype(traced_type(array.dtype), copy=False)


def narrowed(name: str, array: np.ndarray, element: int) -> np.ndarray:
    if element not in _HALVES:
        return array
    with np.errstate(over="ignore"):
        result = array.astype(helper.tensor_dtype_to_np_dtype(element))
    if (np.isfinite(array) & ~np.isfinite(result)).any():
        raise ValueError(
            f"{name!r} has grown to {abs(array).max():g}, which the model's {result.dtype} "
            "cannot hold. Train with a lower learning rate or with weight decay."
        )
    return result


def widen_nodes(nodes: Iterable[onnx.NodeProto]) -> None:
    for node in all_nodes(nodes):
        for each in node.attribute:
            if each.name in ("to", "dtype", "output_dtype") and each.i in _HALVES:
                each.i = TensorProto.FLOAT
            _widen_tensor(each.t)
        for inner in subgraphs(node):
            for tensor in inner.initializer:
                _widen_tensor(tensor)
            for value in (*inner.input, *inner.output, *inner.value_info):
                if value.type.tensor_type.elem_type in _HALVES:
                    value.type.tensor_type.elem_type = TensorProto.FLOAT


def _widen_tensor(tensor: TensorProto) -> None:
    if tensor.data_type in _HALVES:
        wide = widened(numpy_helper.to_array(tensor))
        tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
