"""What a file shows of its inputs: their batch axes, and which are a key-value cache."""

import re
from collections.abc import Iterator

import onnx

from ortdata._ir import Dim, is_float
from ortdata._onnx.model.model import Model
from ortdata._onnx.model.protos import attribute, input_at, standard_op, walk_back

_BATCH_LABEL = re.compile(r".*batch.*|b|bs|n|rows", re.IGNORECASE)
_CACHE_NAME = re.compile(
    r"past(_\d+|_?(key|value|k|v)s?([._].*|\d+)?)?$|.*(key|value|kv|[._]k|[._]v|^k|^v)_?cache",
    re.IGNORECASE,
)
# A convolution's or a linear attention's state has a fixed size, and starts at zero.
_STATE_NAME = re.compile(r"past[._].*(conv|recurrent)", re.IGNORECASE)
_RECURRENT = ("GRU", "LSTM", "RNN")
# What comes before one of these need not have its axes in the same order.
_REORDER = frozenset(
    {"Einsum", "Flatten", "Reshape", "Shape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
)


def axis_labels(model: Model) -> dict[str, list[str]]:
    """The name of each axis of each input, which is empty where it has none."""
    ports = {port.name: port.type.tensor_type.shape.dim for port in model.skeleton.graph.input}
    return {name: [dim.dim_param for dim in ports.get(name, ())] for name in model.inputs}


def batch_axes(model: Model) -> dict[str, int | None]:
    """Each input's axis of rows, or None for an input that is the same for all rows."""
    labels, time_major = axis_labels(model), set(_time_major(model))
    has_free_rows = any(port.shape and port.shape[0] is None for port in model.inputs.values())

    def axis(name: str, shape: tuple[int | None, ...] | None) -> int | None:
        if shape is None:
            return 0
        if name in time_major and len(shape) > 1:
            return 1
        named = [place for place, label in enumerate(labels[name]) if _BATCH_LABEL.fullmatch(label)]
        # "N" and "B" say so only where nothing else does: (B, N, D) and (M, N) are common too.
        if named and (named[0] == 0 or "batch" in labels[name][named[0]].lower()):
            return named[0]
        if shape and (shape[0] is None or not has_free_rows):
            return 0
        return (
            shape.index(None) if None in shape else 0 if shape[:1] == (model.fixed_rows,) else None
        )

    return {name: axis(name, port.shape) for name, port in model.inputs.items()}


def _time_major(model: Model) -> Iterator[str]:
    """The values that a recurrent layer or a Scan reads with steps or layers as the first axis."""

    def sources(node: onnx.NodeProto) -> list[str]:
        if standard_op(node) == "Gather":
            return node.input[1:]
        if standard_op(node) in _RECURRENT:
            return node.input[:1]
        return [] if node.op_type in _REORDER else list(node.input)

    for node in model.nodes:
        if standard_op(node) in _RECURRENT and not attribute(node, "layout"):
            yield from (input_at(node, 5), input_at(node, 6))
            yield from walk_back(model.nodes, node.input[:1], sources)[1]
        elif standard_op(node) == "Scan" and not any(attribute(node, "scan_input_axes") or ()):
            yield from node.input[-attribute(node, "num_scan_inputs") :]


def empty_caches(model: Model, rows: Dim = 0) -> dict[str, list[Dim]]:
    """The inputs for the keys and values of earlier tokens, each with its shape when empty."""
    ports = list(model.inputs.items())
    # With only one free axis, that is the rows if the first input's are free.
    fewest = 2 if any(port.shape and port.shape[0] is None for _, port in ports[:1]) else 1
    shapes: dict[str, list[Dim]] = {}
    for name, port in ports[1:]:
        free = [axis for axis, length in enumerate(port.shape or ()) if length is None]
        if not (is_float(port.dtype) and port.shape and len(port.shape) > 2):
            continue
        if _STATE_NAME.match(name) and free == [0]:
            shapes[name] = [rows, *(length or 0 for length in port.shape[1:])]
        elif _CACHE_NAME.match(name) and len(free) >= fewest:
            shapes[name] = [length or 0 for length in port.shape]
            shapes[name][free[0]] = rows if fewest == 2 else 0
    return shapes
