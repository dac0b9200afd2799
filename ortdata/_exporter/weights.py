"""Writes trained weights back into the user's model."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ortdata._exporter.vector_products import as_matrix_products, vector_operands
from ortdata._model import (
    Model,
    Notes,
    all_graphs,
    copy_of,
    drop_unread,
    names_used,
    narrowed,
    pop_attribute,
    standard_op,
    write_coefficients,
)

Weights = Mapping[str, np.ndarray]


def with_weights(model: Model, weights: Weights) -> onnx.ModelProto:
    """The model as it trains, to be stored. Importing it gives the same parameters and nodes.

    Half-precision weights keep every bit of their float32 values, so it may not run as it is.
    """
    proto, current = copy_of(model.skeleton), {**model.weights, **weights}
    file_types = {}
    for stub in proto.graph.initializer:
        declared = stub.data_type
        _fill(stub, current[stub.name])
        if stub.data_type != declared:
            file_types[stub.name] = declared
    mirrored = write_coefficients(proto.graph, current)
    _declare_initializers(proto)
    constants, frozen = sorted(model.constants), sorted(model.frozen)
    Notes(constants, mirrored, file_types, frozen, model.guesses).attach(proto)
    return proto


def as_exported(model: Model, weights: Weights) -> onnx.ModelProto:
    """The model in the file's own types and mode."""
    proto, current = copy_of(model.skeleton), {**model.weights, **weights}
    for stub in proto.graph.initializer:
        _fill(stub, narrowed(stub.name, current[stub.name], stub.data_type))
    write_coefficients(proto.graph, current)
    _declare_initializers(proto)
    return proto


def for_inference(model: Model, weights: Weights) -> onnx.ModelProto:
    proto = as_exported(model, weights)
    for graph in reversed(list(all_graphs(proto.graph))):
        _leave_training_mode(graph)
    as_matrix_products(proto, vector_operands(model))
    return proto


def _fill(stub: onnx.TensorProto, value: np.ndarray) -> None:
    stub.ClearField("dims")
    stub.MergeFrom(numpy_helper.from_array(value))


def _declare_initializers(model: onnx.ModelProto) -> None:
    """Before IR version 4, every initializer is also an input."""
    declared = {port.name for port in model.graph.input}
    model.graph.input.extend(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in model.graph.initializer
        if model.ir_version < 4 and tensor.name not in declared
    )


def _leave_training_mode(graph: onnx.GraphProto) -> None:
    used, switches = names_used(graph), []
    for index, node in reversed(list(enumerate(graph.node))):
        if standard_op(node) == "Dropout":
            switches += node.input[2:]
            del node.input[2:]
        elif standard_op(node) == "BatchNormalization":
            pop_attribute(node, "training_mode")
            for statistic, name in zip(node.input[3:] * 2, node.output[1:], strict=False):
                if name in used:
                    graph.node.insert(index + 1, helper.make_node("Identity", [statistic], [name]))
            del node.output[1:]
    drop_unread(graph, switches)
