"""Reads a model, and takes its weights out of it."""

import os
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from ortdata._excerpts import quote, quote_path, shorten
from ortdata._folders import located
from ortdata._onnx.model.protos import dense, is_plain

ModelSource = onnx.ModelProto | bytes | str | os.PathLike[str]


def read(source: ModelSource) -> tuple[onnx.ModelProto, dict[str, np.ndarray], tuple[Path, ...]]:
    """A private copy whose initializers are stubs, their arrays, and the files that were read."""
    model = _parse(source := located(source))
    if not model.graph.output or not model.opset_import:
        raise ValueError(
            f"{_title(source)} is not an ONNX model: it has no outputs, or names no opset."
        )
    data, initializers = _ExternalData(source), list(model.graph.initializer)
    weights = {tensor.name: data.array(tensor) for tensor in initializers}
    done = set(map(id, initializers))
    for tensor in _tensors(model):
        if id(tensor) not in done and uses_external_data(tensor):
            tensor.CopyFrom(numpy_helper.from_array(data.array(tensor), tensor.name))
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
    return skeleton, weights, data.files


def port_names(source: ModelSource) -> tuple[list[str], list[str]]:
    """The names of a model's inputs and of its outputs. No external data is read."""
    graph = _parse(source).graph
    return [port.name for port in graph.input], [port.name for port in graph.output]


def add_weight(
    graph: onnx.GraphProto, weights: dict[str, np.ndarray], name: str, value: np.ndarray
) -> None:
    weights[name] = value
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    graph.initializer.add(name=name, data_type=element, dims=value.shape)


def _title(source: ModelSource) -> str:
    return quote_path(source) if isinstance(source, str | os.PathLike) else "The model"


def _parse(source: ModelSource) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        return source
    if not isinstance(source, bytes | str | os.PathLike):
        raise TypeError(
            f"model is a {type(source).__name__}, but must be an onnx.ModelProto, its bytes or a "
            "path."
        )
    try:
        return onnx.load_from_string(
            source if isinstance(source, bytes) else Path(source).read_bytes()
        )
    except OSError as error:
        raise OSError(error.errno, error.strerror, shorten(error.filename)) from None
    except DecodeError as error:
        raise ValueError(
            f"{_title(source)} is not an ONNX model, or is cut short: {error}"
        ) from error


class _ExternalData:
    """Reads the tensors that a model keeps in other files. onnx's own reader refuses all links."""

    def __init__(self, source: ModelSource) -> None:
        self._model = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
        self._found: dict[str, Path] = {}

    @property
    def files(self) -> tuple[Path, ...]:
        return (self._model, *self._found.values()) if self._model else ()

    def array(self, tensor: onnx.TensorProto) -> np.ndarray:
        """The tensor's values, wherever they lie."""
        is_external = uses_external_data(tensor)
        if is_external and self._model is None:
            raise ValueError(
                f"The model keeps {quote(tensor.name)} in another file, which is not loaded. Give "
                "the model's path, or load it with onnx.load(path)."
            )
        try:
            return self._read(tensor) if is_external else numpy_helper.to_array(tensor)
        except (KeyError, OSError, TypeError, ValueError) as error:
            fault = f"The model's initializer {quote(tensor.name)} is damaged"
            if is_external and self._model:
                fault = f"The external data of {_title(self._model)} cannot be read"
            raise ValueError(f"{fault}: {shorten(error)}") from None

    def _read(self, tensor: onnx.TensorProto) -> np.ndarray:
        place = ExternalDataInfo(tensor)
        file, start = self._file(place.location), place.offset or 0
        dtype, left = helper.tensor_dtype_to_np_dtype(tensor.data_type), file.stat().st_size - start
        stated = prod(tensor.dims) * dtype.itemsize if is_plain(dtype) else left
        if not 0 <= (size := place.length or stated) <= left or start < 0:
            raise ValueError(
                f"{quote(tensor.name)} is stated as {size:,} bytes from offset {start:,}, but "
                f"{quote(place.location)} has {start + left:,}."
            )
        raw = np.fromfile(file, np.uint8, size, offset=start)
        if is_plain(dtype):
            return raw.view(dtype).reshape(tensor.dims)
        own = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=raw.tobytes())
        return numpy_helper.to_array(own)

    def _file(self, location: str) -> Path:
        """A model may read no file but those that came with it."""
        if location not in self._found:
            model: Any = self._model
            path, folder = model.parent / location, model.parent.resolve()
            homes = [folder, model.resolve().parent]
            if model.is_symlink():
                # Hugging Face's cache links each file to a blob of its repository, or of the cache.
                homes += [each / "blobs" for each in folder.parents]
            target = Path(os.path.realpath(path))
            is_relative = not Path(location).anchor and ".." not in Path(location).parts
            if not is_relative or not any(map(target.is_relative_to, homes)):
                raise ValueError(f"{quote(location)} leads out of the model's folder.")
            if not target.is_file():
                raise ValueError(f"there is no file {quote(location)} beside it.")
            self._found[location] = path
        return self._found[location]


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
