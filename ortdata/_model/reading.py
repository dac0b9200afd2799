"""Reads a model, and takes its weights out of it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper, helper, numpy_helper

from ortdata._model.protos import dense

ModelSource = onnx.ModelProto | bytes | str | os.PathLike[str]


def read(source: ModelSource) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """A private copy whose initializers are stubs, and their arrays."""
    name = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "The model"
    model = _parse(source, name)
    if not model.graph.output or not model.opset_import:
        raise ValueError(f"{name} is not an ONNX model: it has no outputs, or names no opset.")
    for tensor in filter(external_data_helper.uses_external_data, _tensors(model)):
        raise ValueError(
            f"The model keeps {tensor.name!r} in another file, which is not loaded. Give the "
            "model's path, or load it with onnx.load(path)."
        )
    skeleton = onnx.ModelProto(**_fields(model, "graph"))
    skeleton.graph.MergeFrom(
        onnx.GraphProto(**_fields(model.graph, "initializer", "sparse_initializer"))
    )
    weights = {tensor.name: _array(tensor) for tensor in model.graph.initializer}
    skeleton.graph.initializer.extend(
        onnx.TensorProto(
            name=tensor.name,
            data_type=tensor.data_type,
            dims=tensor.dims,
            doc_string=tensor.doc_string or None,
            metadata_props=tensor.metadata_props,
        )
        for tensor in model.graph.initializer
    )
    for sparse in model.graph.sparse_initializer:
        add_weight(skeleton.graph, weights, sparse.values.name, dense(sparse))
    return skeleton, weights


def add_weight(
    graph: onnx.GraphProto, weights: dict[str, np.ndarray], name: str, value: np.ndarray
) -> None:
    weights[name] = value
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    graph.initializer.add(name=name, data_type=element, dims=value.shape)


def _parse(source: ModelSource, name: str) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        return source
    if not isinstance(source, bytes | str | os.PathLike):
        raise TypeError(
            f"model is a {type(source).__name__}, but must be an onnx.ModelProto, its bytes or a "
            "path."
        )
    try:
        if isinstance(source, bytes):
            return onnx.load_from_string(source)
        return onnx.load(Path(source), format="protobuf")
    except DecodeError as error:
        raise ValueError(f"{name} is not an ONNX model, or is cut short: {error}") from error
    except (onnx.checker.ValidationError, ValueError) as error:
        raise ValueError(f"The external data of {name} cannot be read: {error}") from error


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Every tensor, wherever it lies: in attributes, sparse tensors and functions too."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for each in [value] if isinstance(value, Message) else value:
                    yield from _tensors(each)


def _fields(message: Any, *left_out: str) -> dict[str, Any]:
    return {
        field.name: value for field, value in message.ListFields() if field.name not in left_out
    }


def _array(tensor: onnx.TensorProto) -> np.ndarray:
    try:
        return numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The model's initializer {tensor.name!r} is damaged: {error}") from error
