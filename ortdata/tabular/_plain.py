"""Ties a model that `ortdata train` did not build to a table. It gets the columns unscaled."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from ortdata._importer import import_model
from ortdata._model import Port
from ortdata._step import resolve, some_of
from ortdata.data import Header
from ortdata.tabular._card import Card, input_ports, unused_name
from ortdata.tabular._network import labels_of

_PASSES_ON = frozenset({"Cast", "Flatten", "Identity", "Reshape", "Squeeze"})


def plain_card(model: onnx.ModelProto, header: Header, left_out: set[str]) -> Card:
    """Inputs take the columns of their names. A model's only input may take all, in order."""
    ports = input_ports(model)
    columns = [name for name in header.data_names_without(left_out) if name not in header.unnamed]
    inputs = {name: [name] for name in ports}
    if absent := [name for name in ports if name not in header]:
        if len(ports) > 1:
            raise ValueError(
                f"{header.path} has no column for the model's input {some_of(absent)}."
            )
        inputs = {absent[0]: columns}
        _check_width(absent[0], ports[absent[0]], header, columns)
    types = {
        column: "text" if ports[name].dtype.kind == "O" else "number"
        for name, own in inputs.items()
        for column in own
    }
    outputs = [port.name for port in model.graph.output]
    others = (name for name in outputs[1:] if "prob" in name.lower())
    return Card(inputs, types, prediction=outputs[0], probabilities=next(others, None))


def _check_width(name: str, port: Port, header: Header, columns: Sequence[str]) -> None:
    row = (None,) if port.shape is None else port.shape[1:]
    found = sum(len(header.find(column).positions) for column in columns)
    if len(columns) != 1 and None not in row and found != (wanted := math.prod(filter(None, row))):
        raise ValueError(
            f"The model's input {name!r} takes {wanted} values a row, but {header.path} gives "
            f"{found}: {some_of(columns) or 'no column'}. Leave columns out with --ignore, or name "
            f"them {name}__0 to {name}__{wanted - 1}."
        )


def scored_output(model: onnx.ModelProto) -> str:
    """The one that a Trainer takes by default."""
    return resolve(import_model(model), "squared_error", None, None, None).output


def loss_of(model: onnx.ModelProto, card: Card) -> str:
    if card.classes is None:
        return "squared_error"
    return "cross_entropy" if output_width(model, card) > 1 else "binary_cross_entropy"


def output_width(model: onnx.ModelProto, card: Card) -> int:
    """How many scores the model gives a row."""
    for is_inferred in (False, True):
        graph = (shape_inference.infer_shapes(model) if is_inferred else model).graph
        for port in (*graph.output, *graph.value_info):
            dims = port.type.tensor_type.shape.dim if port.name == card.scores else []
            if dims and (width := math.prod(dim.dim_value for dim in dims[1:])):
                return width
    raise ValueError(f"The model does not state the width of its output {card.scores!r}.")


def fit_classes(found: list[Any], width: int) -> list[Any]:
    """A class for each of the model's scores, or two for its only one."""
    count = max(width, 2)
    if len(found) == count:
        return found
    if all(type(label) is int and 0 <= label < count for label in found):
        return list(range(count))
    raise ValueError(
        f"The target has {len(found)} classes, {some_of(found)}, but the model scores {count}."
    )


def add_decoding(model: onnx.ModelProto, card: Card, width: int) -> None:
    """Add outputs for the label and the probabilities, with operators that every opset has."""
    graph = model.graph
    taken = {name for node in graph.node for name in (*node.input, *node.output, node.name)}

    def add(op: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        taken.add(name := unused_name(name or f"ortdata:decode_{op}", taken))
        graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(value: Any) -> str:
        return add("Constant", value=numpy_helper.from_array(value))

    link = last_operator(graph, card.scores)
    x = add("Flatten", add("Cast", card.scores, to=onnx.TensorProto.FLOAT), axis=1)
    if width == 1:
        x = x if link == "Sigmoid" else add("Sigmoid", x)
        x = add("Concat", add("Sub", constant(np.ones(1, np.float32)), x), x, axis=1)
    elif link not in ("Softmax", "Normalizer"):
        x = add("Softmax", x, axis=1)
    labels = labels_of(card)
    card.probabilities = add("Identity", x, name="probabilities")
    best = add("ArgMax", x, axis=1, keepdims=0)
    card.prediction = add("Gather", constant(labels), best, name="prediction")
    port, label_type = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype(labels.dtype)
    graph.output.append(port(card.prediction, label_type, [None]))
    graph.output.append(port(card.probabilities, onnx.TensorProto.FLOAT, [None, len(labels)]))


def last_operator(graph: onnx.GraphProto, name: str | None) -> str:
    """The last operator that changes the values of a tensor."""
    for node in reversed(graph.node):
        if name in node.output:
            if node.op_type not in _PASSES_ON:
                return node.op_type
            name = node.input[0]
    return ""
