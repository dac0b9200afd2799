"""What a file shows of its weights' roles: where operators take them, and what torch records."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from ortdata._onnx.model import names_read, standard_op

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

_TORCH_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_TORCH_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"


class TorchInput(NamedTuple):
    kind: str
    name: str


def is_filled(array: np.ndarray) -> bool:
    # The first test spares a pass over every large weight.
    return bool(array.size and array.flat[0] == array.flat[-1] and (array == array.flat[0]).all())


def is_fresh(array: np.ndarray) -> bool:
    """Whether two weights may be equal to this one by chance, as new biases and scales are."""
    if array.size != 1:
        return is_filled(array)
    # One number fills its array whatever it is, so it must be one that a person would write.
    return bool(array == np.array(float(f"{array.item():.3g}"), array.dtype))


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
