"""The runtime's own results on a file, which whatever ortdata makes of that file must give too."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ortdata._ir import IR_VERSION, operator_of
from ortdata._onnx.model.classical import is_zip_map
from ortdata._onnx.model.model import Model
from ortdata._onnx.model.precision import widen_nodes
from ortdata._onnx.model.protos import (
    all_graphs,
    all_nodes,
    copy_of,
    drop_unread,
    is_plain,
    names_read,
    names_used,
    pop_attribute,
    standard_op,
    walk_back,
)
from ortdata._runtime import RUNTIME_ERRORS, Session

Arrays = Mapping[str, np.ndarray]
# Larger weights are inputs, which the runtime reads where they lie.
_MAX_EMBEDDED_BYTES = 1024
# As shares of an output's largest value. A quantized activation may round a tie either way.
_TOLERANCE, _QUANTIZED_TOLERANCE = 1e-3, 0.1
_ROUNDS_ACTIVATIONS = re.compile(r"Quantize(?!d)|QLinear")
# Far more than rounding, so that it also tips any near tie that rounding could.
_JITTER = 1e-4
_JITTERED_RUNS = 4
_MAX_SETTING = 10


def run_file(model: Model, outputs: Sequence[str], feeds: Arrays, rows: int) -> list[Arrays]:
    """The outputs in inference mode and full precision, for each batch of the file's own size."""
    file = model.skeleton
    unfed = [node for node in file.graph.node if feeds.keys().isdisjoint(node.output)]
    zipped = {node.output[0]: node.input[0] for node in unfed if is_zip_map(node)}
    names = [zipped.get(name, name) for name in outputs]
    nodes, read = walk_back(unfed, names, names_read)
    arrays = {name: x for name, x in {**model.weights, **feeds}.items() if name in read}
    graph = helper.make_graph(unrounded(node for _, node in nodes), "file", [], [])
    graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    for name, x in list(arrays.items()):
        if name in feeds or (x.nbytes > _MAX_EMBEDDED_BYTES and is_plain(x)):
            element = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(helper.make_tensor_value_info(name, element, [None] * x.ndim))
        else:
            graph.initializer.append(numpy_helper.from_array(arrays.pop(name), name))
    for node in graph.node:
        # The runtime wants even an empty cache to have the heads' size, which a file may not state.
        if node.op_type == "GroupQueryAttention" and not np.size(feeds.get(node.input[3], 0)):
            node.input[3:5] = ["", ""]
    widen_nodes(graph.node)
    leave_training_mode(graph)
    proto = helper.make_model(graph, opset_imports=file.opset_import, ir_version=IR_VERSION)
    session, size = Session(proto.SerializeToString(), threads=1), model.fixed_rows or rows
    by_row = [name for name in feeds if name in arrays and feeds[name].shape[:1] == (rows,)]
    results: list[Arrays] = []
    for start in range(0, rows, size):
        at = np.arange(start, start + size) % rows
        found = session.run(arrays | {name: arrays[name][at] for name in by_row})
        results.append(dict(zip(outputs, found, strict=True)))
    return results


def difference_from_file(file: Model, feeds: Arrays, rows: int, found: Arrays) -> str | None:
    """How outputs for these rows differ from the runtime's on the file, if that can be told."""
    nodes = list(all_nodes(file.skeleton.graph.node))
    if any(operator_of(node).is_random and node.op_type != "Dropout" for node in nodes):
        return None
    # A short vector may be a setting, such as the scales of a Resize.
    varied = {name: x for name, x in file.weights.items() if x.ndim > 1 or x.size > _MAX_SETTING}
    is_quantized = any(_ROUNDS_ACTIVATIONS.search(node.op_type) for node in nodes)
    share = _QUANTIZED_TOLERANCE if is_quantized else _TOLERANCE

    def results(model: Model, given: Arrays) -> dict[str, np.ndarray]:
        parts = run_file(model, list(found), given, rows)
        return {name: _joined([part[name] for part in parts], x.shape) for name, x in found.items()}

    try:
        wanted = results(file, feeds)
        for name, x in found.items():
            if x.shape != wanted[name].shape:
                return f"output {name!r:.200} has shape {x.shape}, and not {wanted[name].shape}"
        errors = {name: _distance(x, wanted[name]) for name, x in found.items()}
        limits = {name: 1e-6 + share * _distance(np.zeros(()), x) for name, x in wanted.items()}
        # An ill-conditioned model differs as much from itself, on values that are nearly the same.
        for seed in range(_JITTERED_RUNS):
            if all(errors[name] <= limits[name] for name in found):
                return None
            random = np.random.default_rng(seed)
            weights = file.weights | {name: _jittered(x, random) for name, x in varied.items()}
            given = {name: _jittered(x, random) for name, x in feeds.items()}
            for name, x in results(replace(file, weights=weights), given).items():
                limits[name] = max(limits[name], 10 * _distance(x, wanted[name]))
    except RUNTIME_ERRORS:
        # This runtime lacks an operator or an opset, or the file cannot take these rows.
        return None
    wrong = (f"output {n!r:.200} is off by {x:.3g}" for n, x in errors.items() if x > limits[n])
    return next(wrong, None)


def unrounded(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Copies in which MatMulNBits does not round its input, which only some kernels would do."""
    copies = list(map(copy_of, nodes))
    for node in all_nodes(copies):
        pop_attribute(node, "accuracy_level")
    return copies


def leave_training_mode(outer: onnx.GraphProto) -> None:
    """Switch Dropout and BatchNormalization to inference, in place."""
    for graph in reversed(list(all_graphs(outer))):
        used, switches = names_used(graph), []
        for index, node in reversed(list(enumerate(graph.node))):
            if standard_op(node) == "Dropout":
                switches += node.input[2:]
                del node.input[2:]
            elif standard_op(node) == "BatchNormalization":
                pop_attribute(node, "training_mode")
                for statistic, name in zip(node.input[3:] * 2, node.output[1:], strict=False):
                    if name in used:
                        copy = helper.make_node("Identity", [statistic], [name])
                        graph.node.insert(index + 1, copy)
                del node.output[1:]
        drop_unread(graph, switches)


def _joined(parts: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """The batches along the one axis where they differ from the shape, cut to its length."""
    pairs = enumerate(zip(parts[0].shape, shape, strict=False))
    axes = [axis for axis, (part, whole) in pairs if part != whole]
    if len(axes) != 1:
        return parts[0]
    return np.concatenate(parts, axes[0])[(slice(None),) * axes[0] + (slice(shape[axes[0]]),)]


def _distance(found: np.ndarray, wanted: np.ndarray) -> float:
    """The largest difference, where the runtime's own result is finite."""
    with np.errstate(all="ignore"):
        errors = np.where(np.isfinite(wanted), abs(found - wanted), 0)
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0))


def _jittered(x: np.ndarray, random: np.random.Generator) -> np.ndarray:
    if x.dtype.kind != "f":
        return x
    return np.asarray(x * (1 + _JITTER * random.standard_normal(x.shape, np.float32)), x.dtype)
