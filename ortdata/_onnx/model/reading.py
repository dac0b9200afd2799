"""Reads a model, and takes its weights out of it."""

import os
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper, helper, numpy_helper

from ortdata._onnx.model.protos import copy_of, dense

ModelSource = onnx.ModelProto | bytes | str | os.PathLike[str]
_PLAIN_FLOATS: dict[int, np.dtype] = {
    onnx.TensorProto.DOUBLE: np.dtype("<f8"),
    onnx.TensorProto.FLOAT: np.dtype("<f4"),
    onnx.TensorProto.FLOAT16: np.dtype("<f2"),
}


def read(source: ModelSource) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """A private copy whose initializers are stubs, and their arrays."""
    name = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "The model"
    model = _parse(source, name)
    if not model.graph.output or not model.opset_import:
        raise ValueError(f"{name} is not an ONNX model: it has no outputs, or names no opset.")
    weights = {tensor.name: _weight(tensor, source) for tensor in model.graph.initializer}
    initializers = list(model.graph.initializer)
    done = set(map(id, initializers))
    for tensor in _tensors(model):
        if id(tensor) not in done:
            _load(tensor, source)
    skeleton = onnx.ModelProto(**_fields(model, "graph"))
    skeleton.graph.MergeFrom(
        onnx.GraphProto(**_fields(model.graph, "initializer", "sparse_initializer"))
    )
    skeleton.graph.initializer.extend(
        onnx.TensorProto(
            name=tensor.name,
            data_type=tensor.data_type,
            dims=tensor.dims,
            doc_string=tensor.doc_string or None,
            metadata_props=tensor.metadata_props,
        )
        for tensor in initializers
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
        return onnx.load(Path(source), format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise ValueError(f"{name} is not an ONNX model, or is cut short: {error}") from error


def _weight(tensor: onnx.TensorProto, source: ModelSource) -> np.ndarray:
    """External floats go straight into their array, where onnx would copy them three times."""
    if not external_data_helper.uses_external_data(tensor):
        return _array(tensor)
    # A message frees its memory only as a whole, so each weight is loaded into a copy of its own.
    own, dtype = copy_of(tensor), _PLAIN_FLOATS.get(tensor.data_type)
    place = external_data_helper.ExternalDataInfo(tensor)
    start, size = place.offset or 0, prod(tensor.dims) * dtype.itemsize if dtype else 0
    if not (size > 0 and place.length == size and isinstance(source, str | os.PathLike)):
        _load(own, source)
        return _array(own)
    # Reading one byte has onnx check where the file lies.
    own.ClearField("external_data")
    for key, value in {"location": place.location, "offset": start, "length": 1}.items():
        own.external_data.add(key=key, value=str(value))
    _load(own, source)
    file = Path(source).parent / place.location
    values = np.fromfile(file, dtype, prod(tensor.dims), offset=start)
    if values.nbytes < size:
        raise ValueError(f"The external data of {os.fspath(source)!r} is cut short.")
    return values.reshape(tensor.dims)


def _load(tensor: onnx.TensorProto, source: ModelSource) -> None:
    """Give the tensor its data, if that lies in a file beside the model's."""
    if not external_data_helper.uses_external_data(tensor):
        return
    if not isinstance(source, str | os.PathLike):
        raise ValueError(
            f"The model keeps {tensor.name!r:.200} in another file, which is not loaded. Give the "
            "model's path, or load it with onnx.load(path)."
        )
    path = Path(source).absolute()
    try:
        external_data_helper.load_external_data_for_tensor(tensor, _data_folder(tensor, path))
    except (onnx.checker.ValidationError, ValueError) as error:
        name = repr(os.fspath(source))
        raise ValueError(f"The external data of {name} cannot be read: {error}") from error
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def _data_folder(tensor: onnx.TensorProto, model: Path) -> str:
    """onnx refuses links. One that leads beside the model's own target is followed here.

    Hugging Face's cache holds every file so.
    """
    for entry in tensor.external_data:
        if entry.key == "location" and model.is_symlink():
            target = Path(os.path.realpath(model.parent / entry.value))
            if target.parent == model.resolve().parent:
                entry.value = target.name
                return str(target.parent)
    return str(model.parent)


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
        raise ValueError(
            f"The model's initializer {tensor.name!r:.200} is damaged: {error}"
        ) from error
