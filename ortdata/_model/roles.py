"""Tells a model's weights from its constants, which ONNX does not mark."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from ortdata._builder import is_float
from ortdata._model.protos import constant_value, names_read, replace_all, standard_op
from ortdata._model.reading import add_weight

# The inputs at which an operator takes what a layer learns.
WEIGHT_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(["Conv", "ConvTranspose", "BatchNormalization"], (1, 2)),
    **dict.fromkeys(["GroupNormalization", "InstanceNormalization", "LayerNormalization"], (1, 2)),
    **dict.fromkeys(["GRU", "RNN"], (1, 2, 3)),
    **dict.fromkeys(["PRelu", "RMSNormalization"], (1,)),
    "Gather": (0,),
    "Gemm": (0, 1, 2),
    "LSTM": (1, 2, 3, 7),
    "MatMul": (0, 1),
}
STATISTIC_INPUTS = (3, 4)
_REARRANGE = frozenset({"Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
_TAKE_A_BIAS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_MASKED_BELOW = -1e4

_TORCH_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_TORCH_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"


class TorchInput(NamedTuple):
    kind: str
    name: str


def lift_weights(model: onnx.ModelProto, weights: dict[str, np.ndarray]) -> None:
    """Turn into initializers the Constant nodes that hold a layer's weights or statistics."""
    graph = model.graph
    in_layers = set(_layer_inputs(graph, weights))
    has_initializers = any(is_float(weights[n].dtype) for n in in_layers.intersection(weights))
    if has_initializers and model.producer_name == "pytorch":
        return
    in_layers.update(_statistics(graph))
    kept = []
    for node in graph.node:
        if standard_op(node) == "Constant" and node.output[0] in in_layers:
            value = constant_value(node)
            if is_float(value.dtype) and value.ndim and not (has_initializers and is_filled(value)):
                add_weight(graph, weights, node.output[0], value)
                continue
        kept.append(node)
    if len(kept) < len(graph.node):
        replace_all(graph.node, kept)


def find_constants(model: onnx.ModelProto, weights: Mapping[str, np.ndarray]) -> set[str]:
    """The float initializers that the file shows not to be parameters."""
    floats = {name for name, weight in weights.items() if is_float(weight.dtype)}
    others = floats.difference(_layer_inputs(model.graph, weights))
    if model.producer_name == "skl2onnx":
        return others
    from_no_parameter = {name for name, held in torch_origins(model.graph).items() if not held}
    return {name for name in others if _is_mask(weights[name])} | (floats & from_no_parameter)


def is_filled(array: np.ndarray) -> bool:
    # The first test spares a pass over every large weight.
    return bool(array.size and array.flat[0] == array.flat[-1] and (array == array.flat[0]).all())


def varying_names(graph: onnx.GraphProto, weights: Mapping[str, np.ndarray]) -> set[str]:
    """The values that depend on what the inputs hold, and not only on their shapes."""
    varying = {port.name for port in graph.input if port.name not in weights}
    for node in graph.node:
        if standard_op(node) not in ("Shape", "Size") and varying.intersection(names_read(node)):
            varying.update(node.output)
    return varying


def properties(message: Any) -> dict[str, str]:
    return {each.key: each.value for each in message.metadata_props}


def torch_inputs(graph: onnx.GraphProto) -> dict[str, TorchInput]:
    """The parameters and buffers that torch.export lists, by their names in its own graph."""
    listing = properties(graph).get(_TORCH_SIGNATURE, "")
    found = re.findall(r"(\w+): (\w+) target='([^']*)'", listing)
    return {placeholder: TorchInput(kind, name) for placeholder, kind, name in found}


def torch_origins(graph: onnx.GraphProto) -> dict[str, frozenset[str]]:
    """For values whose origin torch.export records, the parameters that they hold."""
    parameters = {each.name for each in torch_inputs(graph).values() if each.kind == "PARAMETER"}
    origins = {name: frozenset([name]) for name in parameters}
    for value in graph.value_info if parameters else ():
        notes = properties(value)
        if _FOLDED_FROM in notes:
            sources = parameters.intersection(re.findall(r"'([^']*)'", notes[_FOLDED_FROM]))
            origins.setdefault(value.name, frozenset(sources))
        elif notes.get(_TORCH_KIND) in ("BUFFER", "CONSTANT_TENSOR"):
            origins.setdefault(value.name, frozenset())
    return origins


def torch_layer(node: onnx.NodeProto) -> str:
    """TorchScript names a node for its module, and numbers the module's later calls."""
    return re.sub(r"_\d+(?=/|$)", "", node.name)


def _layer_inputs(graph: onnx.GraphProto, weights: Mapping[str, np.ndarray]) -> Iterator[str]:
    """The values that are the weight or the bias of a layer that the data goes through."""
    varying = varying_names(graph, weights)
    writers = {name: node for node in graph.node for name in node.output}

    def origin(name: str) -> str:
        while name in writers and standard_op(writers[name]) in _REARRANGE:
            name = writers[name].input[0]
        return name

    def is_product(name: str) -> bool:
        node = writers.get(origin(name))
        if node is None or standard_op(node) not in _TAKE_A_BIAS or any(node.input[2:]):
            return False
        return not varying.issuperset(node.input[:2])

    for node in graph.node:
        if varying.intersection(node.input):
            slots = WEIGHT_INPUTS.get(standard_op(node), ())
            is_bias = standard_op(node) == "Add" and any(map(is_product, node.input))
            for index, name in enumerate(node.input):
                if name and name not in varying and (is_bias or index in slots):
                    yield origin(name)


def _statistics(graph: onnx.GraphProto) -> list[str]:
    norms = (node for node in graph.node if standard_op(node) == "BatchNormalization")
    return [node.input[index] for node in norms for index in STATISTIC_INPUTS]


def _is_mask(array: np.ndarray) -> bool:
    hidden = array <= _MASKED_BELOW
    return bool(hidden.any() and not array[~hidden].any())
