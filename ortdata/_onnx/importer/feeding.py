"""Takes out of a model the inputs that a batch of numbers cannot hold: constants and text."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, shape_inference

from ortdata._autodiff import Mode
from ortdata._ir import Graph
from ortdata._onnx.model import (
    Model,
    Port,
    TextEncoder,
    attribute,
    constant_node,
    names_read,
    standard_op,
    walk_back,
)
from ortdata._onnx.parameters import some_of
from ortdata._onnx.tracing import trace


def with_constants(model: Model, constants: Mapping[str, Any]) -> Model:
    """The model with these inputs fixed, and each If that they decide replaced by its branch."""
    if not constants:
        return model
    if unknown := [name for name in constants if name not in model.inputs]:
        raise ValueError(
            f"constants has {some_of(unknown)}, but the model's inputs are "
            f"{some_of(list(model.inputs))}."
        )
    inputs = {name: port for name, port in model.inputs.items() if name not in constants}
    if not inputs:
        raise ValueError(
            "constants fixes every input of the model, which leaves none for the data."
        )
    arrays = {name: _as_input(name, value, model.inputs[name]) for name, value in constants.items()}
    nodes = [constant_node(name, array) for name, array in arrays.items()]
    file = model.original and replace(model.original, weights=model.original.weights | arrays)
    result = replace(model, nodes=nodes, inputs=inputs, original=file)
    _extend(result, model.nodes)
    return result


def _as_input(name: str, value: Any, port: Port) -> np.ndarray:
    given = np.asarray(value)
    is_text = given.dtype.kind in "OU"
    if is_text == (port.dtype == object):
        array = given.astype(port.dtype)
        if port.shape is not None and array.size == 1:
            array = array.reshape([1] * len(port.shape))
        wanted = array.shape if port.shape is None else port.shape
        is_kept = (
            is_text or (np.isfinite(array) if array.dtype.kind == "f" else array == given).all()
        )
        pairs = zip(wanted, array.shape, strict=False)
        if is_kept and len(wanted) == array.ndim and all(n in (None, m) for n, m in pairs):
            return array
    takes = "text" if port.dtype == object else f"finite {port.dtype}"
    raise ValueError(
        f"constants gives {name!r} the value {value!r:.80}, but that input takes {takes} of shape "
        f"{port.shape}."
    )


def _extend(model: Model, nodes: Iterable[onnx.NodeProto]) -> None:
    for node in nodes:
        is_true = _decided(model, node.input[0]) if standard_op(node) == "If" else None
        if is_true is None:
            model.nodes.append(node)
        else:
            branch = attribute(node, "then_branch" if is_true else "else_branch")
            _extend(model, _spliced(node, branch))


def _decided(model: Model, condition: str) -> bool | None:
    reached = walk_back(model.nodes, [condition], names_read)[1]
    floats = (name for name, weight in model.weights.items() if weight.dtype.kind == "f")
    if reached.intersection([*model.inputs, *floats]):
        return None
    return trace(model, [condition], {"ortdata:graph": Graph().constant(0)}, Mode())[0].scalar


def _spliced(node: onnx.NodeProto, branch: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for each in branch.initializer:
        yield constant_node(each.name, numpy_helper.to_array(each))
    yield from branch.node
    for port, name in zip(branch.output, node.output, strict=True):
        yield helper.make_node("Identity", [port.name], [name])


def with_text_encoded(model: Model) -> Model:
    """The model from where its text has become numbers, which are then inputs."""
    text = {name: port for name, port in model.inputs.items() if port.dtype == object}
    if not text:
        return model
    file = shape_inference.infer_shapes(model.skeleton)
    described = {each.name: each for each in (*file.graph.value_info, *file.graph.output)}
    is_text, encoded = set(text), {}
    for node in file.graph.node:
        for name in filter(None, node.output) if is_text.intersection(names_read(node)) else ():
            element = described[name].type.tensor_type.elem_type if name in described else 0
            if element in (TensorProto.UNDEFINED, TensorProto.STRING):
                is_text.add(name)
            else:
                encoded[name] = Port(Port.of(described[name]).dtype, None)
    nodes = [node for node in model.nodes if encoded.keys().isdisjoint(node.output)]
    needed = walk_back(nodes, model.outputs, names_read)[1]
    encoded = {name: port for name, port in encoded.items() if name in needed}
    if not encoded:
        return model
    inputs = {name: port for name, port in model.inputs.items() if name not in text}
    return replace(model, nodes=nodes, inputs=inputs | encoded, text=_encoder(model, [*encoded]))


def _encoder(model: Model, outputs: list[str]) -> TextEncoder:
    file = model.skeleton
    ports = {port.name for port in file.graph.input}
    fixed = [node for node in model.nodes if node.output[0] in ports]
    nodes, read = walk_back([*fixed, *file.graph.node], outputs, names_read)
    inputs = {name: port for name, port in model.inputs.items() if name in read}
    graph = helper.make_graph(
        [node for _, node in nodes],
        "text",
        [port for port in file.graph.input if port.name in inputs],
        list(map(helper.make_empty_tensor_value_info, outputs)),
        [numpy_helper.from_array(x, name) for name, x in model.weights.items() if name in read],
    )
    proto = helper.make_model(
        graph, opset_imports=file.opset_import, ir_version=max(file.ir_version, 4)
    )
    return TextEncoder(proto.SerializeToString(), inputs, outputs)
