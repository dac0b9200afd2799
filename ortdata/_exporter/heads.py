"""Ends a model in the outputs that an estimator gives.

The nodes here mean the same at every opset from 9 on, so the model keeps its own.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter

from ortdata._model import Port

_MIN_OPSET = 9
_OPS = {"identity": "Identity", "exp": "Exp", "logistic": "Sigmoid", "softmax": "Softmax"}


class Scoring(NamedTuple):
    """A fitted model, with the name and type of its output of scores."""

    model: onnx.ModelProto
    output: str
    port: Port


def with_labels(
    scoring: Scoring, link: str, width: int, classes: np.ndarray | None
) -> onnx.ModelProto:
    """`classes` is None for multilabel data."""
    head = _Head(scoring, ["label", "probabilities"])
    scores = head.add("Flatten", head.scores, axis=1)
    found = head.add(_OPS[link], scores)
    if classes is not None and width > 1:
        chosen = head.add("ArgMax", scores, axis=1, keepdims=0)
    else:
        threshold = head.constant(0 if link == "logistic" else 0.5, head.dtype)
        chosen = head.add("Cast", head.add("Greater", scores, threshold), to=TensorProto.INT64)
    if width == 1:
        others = head.add("Sub", head.constant(1, head.dtype), found)
        found, chosen = head.add("Concat", others, found, axis=1), head.flat(chosen)
    if classes is None:
        head.give("label", chosen, np.dtype(np.int64), ["rows", width])
    else:
        # A lone class is predicted whatever the score.
        labels = _storable(np.resize(classes, max(2, len(classes))))
        head.give(
            "label", head.add("Gather", head.constant(labels), chosen), labels.dtype, ["rows"]
        )
    head.give("probabilities", found, head.dtype, ["rows", max(2, width)])
    return head.finish()


def with_prediction(scoring: Scoring, link: str, flat: bool) -> onnx.ModelProto:
    head = _Head(scoring, ["prediction"])
    found = head.scores if link == "identity" else head.add(_OPS[link], head.scores)
    if flat:
        head.give("prediction", head.flat(found), head.dtype, ["rows"])
    else:
        head.give("prediction", found, head.dtype, head.shape)
    return head.finish()


def _storable(classes: np.ndarray) -> np.ndarray:
    labels = np.array(classes.tolist()) if classes.dtype == object else classes
    return labels if labels.dtype.kind in "biuf" else labels.astype(str).astype(object)


class _Head:
    """Replaces a model's outputs, in place."""

    def __init__(self, scoring: Scoring, names: list[str]) -> None:
        model, output, port = scoring
        self._model = _with_standard_operators(model)
        self._graph, self.dtype = self._model.graph, port.dtype
        self.shape = None if port.shape is None else ["rows", *port.shape[1:]]
        zipped = {n.output[0]: n.input[0] for n in self._graph.node if n.op_type == "ZipMap"}
        output = zipped.get(output, output)
        self._taken = {name for node in _all_nodes(self._graph) for name in node.output}
        renamed = {name: self._fresh(name) for name in names}
        _rename(self._graph, renamed)
        self.scores = renamed.get(output, output)
        self._graph.ClearField("output")

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = self._fresh(op)
        self._graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Any, dtype: Any = None) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    def flat(self, value: str) -> str:
        return self.add("Reshape", value, self.constant([-1], np.int64))

    def give(self, name: str, value: str, dtype: np.dtype, shape: list[Any] | None) -> None:
        self.add("Identity", value)
        self._graph.node[-1].output[0] = name
        element = helper.np_dtype_to_tensor_dtype(dtype)
        self._graph.output.append(helper.make_tensor_value_info(name, element, shape))

    def finish(self) -> onnx.ModelProto:
        """Drop what only the earlier outputs needed."""
        graph, needed = self._graph, {port.name for port in self._graph.output}
        for index, node in reversed(list(enumerate(graph.node))):
            if needed.isdisjoint(node.output):
                del graph.node[index]
            else:
                needed.update(name for each in _within(node) for name in each.input if name)
        for field in (graph.initializer, graph.input):
            for index in reversed(range(len(field))):
                if field[index].name not in needed:
                    del field[index]
        return self._model

    def _fresh(self, stem: str) -> str:
        name = f"ortdata:{stem}"
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return name


def _with_standard_operators(model: onnx.ModelProto) -> onnx.ModelProto:
    standard = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    if not standard:
        model.opset_import.append(helper.make_opsetid("", _MIN_OPSET))
    elif max(standard) < _MIN_OPSET:
        return version_converter.convert_version(model, _MIN_OPSET)
    return model


def _rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    for node in _all_nodes(graph):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    for value in (*graph.value_info, *graph.input, *graph.initializer):
        value.name = names.get(value.name, value.name)


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (each for node in graph.node for each in _within(node))


def _within(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The node, and those of its subgraphs."""
    yield node
    for attribute in node.attribute:
        yield from _all_nodes(attribute.g)
