"""Writes trained weights back into the user's model."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ortdata._onnx.exporter.workarounds import work_around_runtime
from ortdata._onnx.model import (
    Model,
    Notes,
    copy_of,
    is_plain,
    leave_training_mode,
    narrowed,
    trim,
    write_coefficients,
)

Weights = Mapping[str, np.ndarray]
Store = Callable[[onnx.TensorProto, np.ndarray], None]


def with_weights(model: Model, weights: Weights) -> onnx.ModelProto:
    """The model as it trains, to be stored. Importing it gives the same parameters and nodes.

    Half-precision weights keep every bit of their float32 values, so it may not run as it is.
    """
    proto, current = copy_of(model.skeleton), {**model.weights, **weights}
    file_types = {}
    for stub in proto.graph.initializer:
        declared = stub.data_type
        embed(stub, current[stub.name])
        if stub.data_type != declared:
            file_types[stub.name] = declared
    mirrored = write_coefficients(proto.graph, current)
    _declare_initializers(proto)
    Notes.of(model, mirrored, file_types).attach(proto)
    if model.folder.files:
        model.folder.attach(proto)
    return proto


def as_exported(model: Model, weights: Weights, store: Store | None = None) -> onnx.ModelProto:
    """The model in the file's own types and mode. `store` takes the place of `embed`."""
    # Not copied into one dict, as a weight may be computed only when it is read.
    proto, current = copy_of(model.skeleton), ChainMap(cast(Any, weights), model.weights)
    for stub in proto.graph.initializer:
        (store or embed)(stub, narrowed(stub.name, current[stub.name], stub.data_type))
    write_coefficients(proto.graph, current)
    _declare_initializers(proto)
    return proto


def for_inference(model: Model, weights: Weights, store: Store | None = None) -> onnx.ModelProto:
    if model.folder.graft:
        # It may hold parts of its base that only a saved folder needs.
        trim((model := replace(model, skeleton=copy_of(model.skeleton))).skeleton.graph)
    proto = as_exported(model, weights, store)
    leave_training_mode(proto.graph)
    work_around_runtime(proto, model)
    return proto


def embed(stub: onnx.TensorProto, value: np.ndarray) -> None:
    """Make the initializer hold the array."""
    stub.ClearField("dims")
    if is_plain(value):
        # Not by merging, which serializes, and so fails past 2 GB.
        stub.dims.extend(value.shape)
        stub.data_type = helper.np_dtype_to_tensor_dtype(value.dtype)
        stub.raw_data = value.tobytes()
    else:
        stub.MergeFrom(numpy_helper.from_array(value))


def _declare_initializers(model: onnx.ModelProto) -> None:
    """Before IR version 4, every initializer is also an input."""
    declared = {port.name for port in model.graph.input}
    model.graph.input.extend(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in model.graph.initializer
        if model.ir_version < 4 and tensor.name not in declared
    )
