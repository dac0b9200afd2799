"""Moves the coefficients of ai.onnx.ml's linear models out of their attributes, and back."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
import onnx

from ortdata._ir import ML_DOMAIN
from ortdata._onnx.model.protos import (
    attribute,
    label,
    names_defined,
    pop_attribute,
    set_attribute,
    set_input,
    unused_name,
)

_PARTS = ("coefficients", "intercepts")


def mirrored_nodes(graph: onnx.GraphProto) -> list[str]:
    """Binary classifiers that hold one score ``z`` as ``(-z, z)``. It stays one score."""
    return [
        node.output[0]
        for node, names in _linear_nodes(graph)
        if node.op_type == "LinearClassifier" and _score_count(node) == 2
        if all(np.array_equal(-first, second) for first, second in (_part(node, p) for p in names))
    ]


def read_coefficients(graph: onnx.GraphProto, mirrored: Collection[str]) -> dict[str, np.ndarray]:
    """In the shapes of scikit-learn's ``coef_`` and ``intercept_``."""
    return {
        name: _part(node, part)[1:] if node.output[0] in mirrored else _part(node, part)
        for node, names in _linear_nodes(graph)
        for part, name in names.items()
    }


def write_coefficients(graph: onnx.GraphProto, weights: Mapping[str, np.ndarray]) -> list[str]:
    """Gives the nodes that are mirrored."""
    mirrored = []
    for node, names in _linear_nodes(graph):
        is_mirrored = len(weights[names["coefficients"]]) < _score_count(node)
        mirrored += [node.output[0]] * is_mirrored
        for part, name in names.items():
            value = np.stack([-weights[name], weights[name]]) if is_mirrored else weights[name]
            set_attribute(node, part, value.ravel().tolist())
    return mirrored


def adapt_nodes(nodes: Iterable[onnx.NodeProto], graph: onnx.GraphProto) -> None:
    """In the traced copies, coefficients are further inputs, and a ZipMap is its probabilities."""
    coefficients = {node.output[0]: names for node, names in _linear_nodes(graph)}
    for node in nodes:
        for part, name in coefficients.get(node.output[0], {}).items():
            pop_attribute(node, part)
            set_input(node, 1 + _PARTS.index(part), name)
        if is_zip_map(node):
            node.domain, node.op_type = "", "Identity"
            node.ClearField("attribute")


def is_zip_map(node: onnx.NodeProto) -> bool:
    return (node.domain, node.op_type) == (ML_DOMAIN, "ZipMap")


def _linear_nodes(graph: onnx.GraphProto) -> Iterator[tuple[onnx.NodeProto, dict[str, str]]]:
    """Each with the names of its weights."""
    taken = names_defined(graph)
    for node in graph.node:
        if node.domain == ML_DOMAIN and node.op_type in ("LinearClassifier", "LinearRegressor"):
            parts = [p for p in _PARTS if p == "coefficients" or attribute(node, p)]
            names = {p: unused_name(f"{node.name or node.op_type}.{p}", taken) for p in parts}
            taken.update(names.values())
            yield node, names


def _score_count(node: onnx.NodeProto) -> int:
    if node.op_type == "LinearRegressor":
        return attribute(node, "targets")
    labels = attribute(node, "classlabels_ints") or attribute(node, "classlabels_strings")
    return len(labels or ())


def _part(node: onnx.NodeProto, part: str) -> np.ndarray:
    values, count = np.array(attribute(node, part) or (), np.float32), _score_count(node)
    fits = values.size == count if part == "intercepts" else count and not values.size % count
    if not (fits and values.size):
        raise ValueError(
            f"The model's node {label(node)} has {values.size} {part}, which do not give a score "
            f"for each of its {count} classes or targets."
        )
    return values if part == "intercepts" else values.reshape(count, -1)
