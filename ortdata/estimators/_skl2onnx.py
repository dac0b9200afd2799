"""Lets `skl2onnx.to_onnx` convert the estimators, alone or inside a Pipeline.

skl2onnx knows a class only once it is registered. Importing it takes long, so that waits until the
program does.
"""

import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, defs, numpy_helper, version_converter
from sklearn.base import is_classifier

from ortdata._onnx.model import all_nodes, rename_values, standard_op

_CLASSIFIER_OPTIONS = {
    "zipmap": [True, False, "columns"],
    "nocl": [True, False],
    "output_class_labels": [False, True],
    "raw_scores": [False],
}
_TIMELESS = frozenset({"Add", "Identity", "MatMul", "Relu", "Sigmoid", "Tanh"})


def register_with_skl2onnx(classes: Sequence[type]) -> None:
    if "skl2onnx" in sys.modules:
        _register(classes)
    else:
        sys.meta_path.insert(0, _AfterImport(classes))


class _AfterImport:
    """An import hook that lets the usual loader load skl2onnx, and then registers the classes."""

    def __init__(self, classes: Sequence[type]) -> None:
        self._classes, self._is_finding = classes, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "skl2onnx" or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:
                    _register(self._classes)

            spec.loader.exec_module = exec_module
        return spec


def _register(classes: Sequence[type]) -> None:
    from skl2onnx import update_registered_converter

    for each in classes:
        options = _CLASSIFIER_OPTIONS if hasattr(each, "predict_proba") else None
        update_registered_converter(each, each.__name__, _state_outputs, _convert, options=options)


def _state_outputs(operator: Any) -> None:
    """The types and shapes that skl2onnx gives scikit-learn's own estimators."""
    from skl2onnx.common.data_types import Int64TensorType, StringTensorType

    rows, (*label, values) = operator.inputs[0].get_first_dimension(), _file(operator).graph.output
    operator.outputs[-1].type.shape = [rows, *(_row_shape(values) or [1])]
    for port in label:
        is_text = port.type.tensor_type.elem_type == TensorProto.STRING
        kind = StringTensorType if is_text else Int64TensorType
        operator.outputs[0].type = kind([rows, *_row_shape(port)])


def _convert(scope: Any, operator: Any, container: Any) -> None:
    opset = container.target_opset
    model = _at_opset(_file(operator), opset)
    graph, new_name = model.graph, cache(scope.get_unique_variable_name)

    def add(op: str, inputs: list[str], output: str | None = None, **attributes: Any) -> str:
        output = output or scope.get_unique_variable_name(op)
        container.add_node(
            op, inputs, output, name=scope.get_unique_operator_name(op), **attributes
        )
        return output

    def reshaped(value: str, shape: list[int]) -> str:
        name = scope.get_unique_variable_name("shape")
        container.initializers.append(numpy_helper.from_array(np.array(shape, np.int64), name))
        return add("Reshape", [value, name])

    stored = {tensor.name for tensor in graph.initializer}
    (port,) = (each for each in graph.input if each.name not in stored)
    X = operator.inputs[0].full_name
    if len(operator.inputs) > 1:
        X = add("Concat", operator.input_full_names, axis=1)
    if len(operator.inputs[0].type.shape or ()) == 1 and _row_shape(port):
        X = reshaped(X, [-1, *[1] * len(_row_shape(port))])
    add("Cast", [X], new_name(port.name), to=port.type.tensor_type.elem_type)
    for tensor in graph.initializer:
        tensor.name = new_name(tensor.name)
        container.initializers.append(tensor)
    for node in graph.node:
        rename_values(node, new_name)
        node.name = scope.get_unique_operator_name(node.name or node.op_type)
        container.nodes.append(node)
    container.node_domain_version_pair_sets.update(_versions_needed(model, opset))
    for port, output in zip(graph.output, operator.outputs, strict=True):
        value, element = new_name(port.name), output.type.to_onnx_type().tensor_type.elem_type
        if not (_row_shape(port) or is_classifier(operator.raw_operator)):
            value = reshaped(value, [-1, 1])
        if element == port.type.tensor_type.elem_type:
            add("Identity", [value], output.full_name)
        else:
            add("Cast", [value], output.full_name, to=element)


def _file(operator: Any) -> onnx.ModelProto:
    element = operator.outputs[-1].type.to_onnx_type().tensor_type.elem_type
    dtype = np.dtype(np.float64 if element == TensorProto.DOUBLE else np.float32)
    return operator.raw_operator._to_onnx(dtype)


def _row_shape(port: onnx.ValueInfoProto) -> list[int | None]:
    return [dim.dim_value or None for dim in port.type.tensor_type.shape.dim[1:]]


def _at_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    # onnx's converter fails on Identity below opset 16, and on Softmax below 13.
    if opset >= 9 and all(map(_is_timeless, model.graph.node)):
        return model
    try:
        return version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        own = max(each.version for each in model.opset_import if not each.domain)
        raise ValueError(
            f"The estimator's model cannot be written at opset {opset}. Give target_opset={own}, "
            f"which is its own. {error!s:.300}"
        ) from error


def _is_timeless(node: onnx.NodeProto) -> bool:
    """Whether the node means the same at every opset from 9 on, as the head's all do."""
    is_whole_gemm = standard_op(node) == "Gemm" and len(node.input) == 3
    return node.name.startswith("ortdata:") or is_whole_gemm or standard_op(node) in _TIMELESS


def _versions_needed(model: onnx.ModelProto, opset: int) -> set[tuple[str, int]]:
    """skl2onnx states the lowest opset that has every node's version."""
    stated = {each.domain: each.version for each in model.opset_import}
    return {
        ("", defs.get_schema(node.op_type, opset).since_version)
        if not node.domain and defs.has(node.op_type, opset)
        else (node.domain, stated.get(node.domain, 1))
        for node in all_nodes(model.graph.node)
    }
