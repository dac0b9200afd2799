"""The output head: from a model's scores to predictions, in numpy and as nodes of its file.

The nodes here mean the same at every opset from 9 on, so the model keeps its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import onnx
import scipy
from onnx import TensorProto, helper, version_converter

from ortdata._autodiff import Mode
from ortdata._ir import OutputKind, Tensor, before_link, is_squashed, output_kind, product
from ortdata._onnx.model import (
    Model,
    NodeWriter,
    all_graphs,
    is_zip_map,
    names_defined,
    rename_graph,
    trim,
    unused_name,
)
from ortdata._onnx.tracing import graph_inputs, needed_inputs, trace

Link = Literal["identity", "exp", "logistic", "softmax", "normalize"]
Shapes = Mapping[str, Sequence[int]]

_MIN_OPSET = 9
_FEW_CLASSES = 16
_OPS = {"identity": "Identity", "exp": "Exp", "logistic": "Sigmoid", "softmax": "Softmax"}
_BINARY_LINKS: dict[OutputKind, Link] = {
    OutputKind.LOGITS: "logistic",
    OutputKind.PROBABILITIES: "identity",
    OutputKind.LOG_PROBABILITIES: "exp",
}


@dataclass(frozen=True)
class Head:
    """One output of a model, and the link that turns it into probabilities or predictions.

    Its probabilities are those that the cross-entropy losses score.
    """

    output: str
    link: Link
    dtype: np.dtype
    # The shape of one row's scores. None is a dynamic dimension.
    row_shape: tuple[int | None, ...]

    @classmethod
    def for_classes(
        cls, model: Model, output: str, *, multilabel: bool = False, shapes: Shapes | None = None
    ) -> Self:
        """A score for each class, one for two classes, or one for each of several labels.

        `shapes` gives those of the inputs, where the file has too many dynamic dimensions.
        """
        scores = _traced(model, output, shapes or {})
        kind = output_kind(scores)
        if multilabel or product(scores.shape[1:]) == 1:
            return cls._of(output, _BINARY_LINKS[kind], scores)
        if kind is not OutputKind.PROBABILITIES:
            return cls._of(output, "softmax", scores)
        return cls._of(output, "identity" if scores.made_by("Softmax") else "normalize", scores)

    @classmethod
    def for_values(
        cls, model: Model, output: str, *, rates: bool = False, shapes: Shapes | None = None
    ) -> Self:
        """With `rates`, the output is read as the Poisson loss reads it."""
        scores = _traced(model, output, shapes or {})
        gives_log = rates and before_link(scores, "Exp") is None
        return cls._of(output, "exp" if gives_log else "identity", scores)

    @classmethod
    def _of(cls, output: str, link: Link, scores: Tensor) -> Self:
        row_shape = tuple(dim if isinstance(dim, int) else None for dim in scores.shape[1:])
        return cls(output, link, scores.dtype, row_shape)

    @property
    def width(self) -> int:
        """How many scores a row has, or 0 if that varies."""
        return int(np.prod([dim or 0 for dim in self.row_shape]))

    def values(self, scores: np.ndarray) -> np.ndarray:
        match self.link:
            case "exp":
                return np.exp(scores)
            case "logistic":
                return scipy.special.expit(scores)
            case "softmax":
                # numpy is slow to reduce rows that are short and contiguous.
                by_class = np.asfortranarray(scores) if scores.shape[1] <= _FEW_CLASSES else scores
                return np.ascontiguousarray(scipy.special.softmax(by_class, axis=1))
            case "normalize":
                positive = scores + np.finfo(scores.dtype).tiny
                return positive / positive.sum(axis=1, keepdims=True)
        return scores

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """A column for each class or label. One score gives two."""
        found = self.values(scores.reshape(len(scores), -1))
        return np.hstack([1 - found, found]) if found.shape[1] == 1 else found

    def choices(self, scores: np.ndarray, multilabel: bool = False) -> np.ndarray:
        """A column of class indices, or for multilabel data, a 0 or 1 for each label."""
        scores = scores.reshape(len(scores), -1)
        if not multilabel and scores.shape[1] > 1:
            return scores.argmax(axis=1, keepdims=True)
        return (scores > self._threshold).astype(np.int64)

    def add_labels(
        self,
        model: onnx.ModelProto,
        classes: np.ndarray | None,
        names: tuple[str, str] = ("label", "probabilities"),
        *,
        keep_outputs: bool = False,
    ) -> list[str]:
        """Give the model outputs for the label and the probabilities, and return their names.

        `classes` is None for multilabel data. Under `keep_outputs` the model's own outputs and
        names stay, so a name that it already has gets a suffix.
        """
        tail, width = _Tail(model, self, names, keep_outputs), self.width
        scores = tail.add("Flatten", tail.scores, axis=1)
        found = self._linked(tail, scores)
        if classes is not None and width > 1:
            chosen = tail.add("ArgMax", scores, axis=1, keepdims=0)
        else:
            is_above = tail.add("Greater", scores, tail.constant(self._threshold, self.dtype))
            chosen = tail.add("Cast", is_above, to=TensorProto.INT64)
        if width == 1:
            others = tail.add("Sub", tail.constant(1, self.dtype), found)
            found, chosen = tail.add("Concat", others, found, axis=1), tail.flat(chosen)
        if classes is None:
            tail.give(0, chosen, np.dtype(np.int64), ["rows", width])
        else:
            # A lone class is predicted whatever the score.
            labels = _storable(np.resize(classes, max(2, len(classes))))
            label = tail.add("Gather", tail.constant(labels, labels.dtype), chosen)
            tail.give(0, label, labels.dtype, ["rows"])
        tail.give(1, found, self.dtype, ["rows", max(2, width)])
        return tail.finish()

    def add_prediction(self, model: onnx.ModelProto, flat: bool) -> None:
        """Replace the model's outputs with ``"prediction"``, which is a vector if `flat`."""
        tail = _Tail(model, self, ["prediction"], keep_outputs=False)
        found = self._linked(tail, tail.scores)
        shape = ["rows"] if flat else ["rows", *self.row_shape]
        tail.give(0, tail.flat(found) if flat else found, self.dtype, shape)
        tail.finish()

    @property
    def _threshold(self) -> float:
        """The score at which a probability is one half."""
        return {"logistic": 0.0, "exp": -float(np.log(2))}.get(self.link, 0.5)

    def _linked(self, tail: "_Tail", scores: str) -> str:
        if self.link == "normalize":
            tiny = tail.constant(np.finfo(self.dtype).tiny, self.dtype)
            return tail.add("LpNormalization", tail.add("Add", scores, tiny), p=1, axis=1)
        return scores if self.link == "identity" else tail.add(_OPS[self.link], scores)


def usual_loss(model: Model, output: str) -> str:
    """The name of the loss that the model's ending suggests."""
    scores = _traced(model, output, {})
    is_clamped = any(before_link(scores, op) is not None for op in ("Clip", "HardSigmoid"))
    # As the decoder of an image ends.
    is_clamped |= is_squashed(scores) and product(scores.shape[1:]) != 1
    if is_clamped or output_kind(scores) is OutputKind.LOGITS:
        return "squared_error"
    is_binary = before_link(scores, "Sigmoid") is not None or product(scores.shape[1:]) == 1
    return "binary_cross_entropy" if is_binary else "cross_entropy"


def _traced(model: Model, output: str, shapes: Shapes) -> Tensor:
    """The output as training sees it, where no weight's value is known."""
    dims = {
        name: [model.fixed_rows or shapes[name][0], *shapes[name][1:]]
        if name in shapes
        else model.inputs[name].dims(name)
        for name in needed_inputs(model, output)
    }
    return trace(model, [output], graph_inputs(model, dims), Mode())[0]


def _storable(classes: np.ndarray) -> np.ndarray:
    labels = np.array(classes.tolist()) if classes.dtype == object else classes
    return labels if labels.dtype.kind in "biuf" else labels.astype(str).astype(object)


class _Tail(NodeWriter):
    """Appends nodes and outputs to a model, in place."""

    def __init__(
        self, model: onnx.ModelProto, head: Head, names: Sequence[str], keep_outputs: bool
    ) -> None:
        _require_standard_operators(model)
        self._graph = graph = model.graph
        taken = {name for each in all_graphs(graph) for name in names_defined(each)}
        super().__init__("ortdata:", taken := taken | {node.name for node in graph.node})
        zipped = {node.output[0]: node.input[0] for node in graph.node if is_zip_map(node)}
        self.scores = zipped.get(head.output, head.output)
        stated = {port.name: port.type.tensor_type.elem_type for port in graph.output}
        self._names = [unused_name(name, taken) for name in names] if keep_outputs else list(names)
        if not keep_outputs:
            renamed = {name: unused_name(f"ortdata:{name}", taken) for name in names}
            rename_graph(graph, lambda name: renamed.get(name, name))
            self.scores = renamed.get(self.scores, self.scores)
            graph.ClearField("output")
        if stated.get(head.output) in (TensorProto.FLOAT16, TensorProto.BFLOAT16):
            self.scores = self.add("Cast", self.scores, to=TensorProto.FLOAT)

    def flat(self, value: str) -> str:
        return self.add("Reshape", value, self.constant([-1]))

    def give(self, position: int, value: str, dtype: np.dtype, shape: list[Any]) -> None:
        name = self.add("Identity", value, output=self._names[position])
        element = helper.np_dtype_to_tensor_dtype(dtype)
        self._graph.output.append(helper.make_tensor_value_info(name, element, shape))

    def finish(self) -> list[str]:
        """Drop what only the earlier outputs needed."""
        # The converter for skl2onnx knows the head's nodes by these names.
        for node in self.nodes:
            node.name = "" if node.output[0] in self._names else node.output[0]
        self._graph.node.extend(self.nodes)
        trim(self._graph)
        return self._names


def _require_standard_operators(model: onnx.ModelProto) -> None:
    standard = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    if not standard:
        model.opset_import.append(helper.make_opsetid("", _MIN_OPSET))
    elif max(standard) < _MIN_OPSET:
        model.CopyFrom(version_converter.convert_version(model, _MIN_OPSET))
