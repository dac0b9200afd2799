"""Tells a model's parameters from its constants, which ONNX does not mark."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx

from ortdata._onnx.model import add_weight, replace_all, standard_op
from ortdata._onnx.parameters.dataflow import ARITHMETIC, Dataflow
from ortdata._onnx.parameters.preprocessing import Preprocessing, is_sinusoidal
from ortdata._onnx.parameters.roles import STATISTIC_INPUTS, is_filled, torch_origins

_MASKED_BELOW = -1e4
_NAMED_AS_LEARNED = re.compile(r"weight|bias|gamma|beta|kernel|param|\.[wb]_\d", re.IGNORECASE)
_NAMED_AS_BUFFER = re.compile(r"((running|moving)_(mean|var|variance)|inv_freq|_buffer)(:0)?$")
# What remains of a torch constant, once an optimizer has dropped the record of it.
_NAMED_AS_CONSTANT = re.compile(
    r"(/.*)?/Constant(_\d+)?_output_0|(cos|full|masked_fill|ones|sin|tril|triu|where|zeros)(_\d+)?"
)


class Roles(NamedTuple):
    """What becomes of the float arrays that do not simply train. The fields are `Model`'s."""

    constants: set[str]
    frozen: set[str]
    guesses: dict[str, str]


def lift_weights(model: onnx.ModelProto, weights: dict[str, np.ndarray]) -> set[str]:
    """Turn into initializers the Constant nodes that may hold parameters or statistics.

    Gives those of them that are unlikely to be parameters.
    """
    graph, flow = model.graph, Dataflow(model.graph, weights)
    has_initializers = any(name in flow.arrays for name in flow.in_layers.intersection(weights))
    if has_initializers and model.producer_name == "pytorch":
        return set()
    held = {name: x for name, x in flow.arrays.items() if name not in weights and x.ndim}
    varied = {name for name, x in held.items() if not is_filled(x)}
    norms = (node for node in graph.node if standard_op(node) == "BatchNormalization")
    likely = flow.in_layers | {node.input[index] for node in norms for index in STATISTIC_INPUTS}
    if has_initializers:
        # Here, ones and zeros are what an exporter gives to a layer that has no weights.
        likely, others = likely & varied, set[str]()
    else:
        others = {name for name in _outside_layers(flow) & varied if not _is_mask(held[name])}
    lifted = [name for name in held if name in likely or name in others or name in flow.in_norms]
    unlikely = (others - likely) & Preprocessing(flow).on_inputs if others else others
    for name in lifted:
        add_weight(graph, weights, name, held[name])
    if lifted:
        replace_all(graph.node, [node for node in graph.node if node.output[0] not in weights])
    return unlikely


def find_roles(
    model: onnx.ModelProto, weights: Mapping[str, np.ndarray], unlikely: set[str]
) -> Roles:
    """What the file records comes first, then the graph and the values, and last the names."""
    flow = Dataflow(model.graph, weights)
    floats = {name for name in weights if name in flow.arrays}
    others = floats - flow.in_layers
    if model.producer_name == "skl2onnx":
        return Roles(others, set(), {})
    origins = torch_origins(model.graph)
    constants = {name for name in others if _is_mask(weights[name])}
    constants |= {name for name in floats if name in origins and not origins[name]}
    unrecorded = floats - constants - origins.keys()
    unnamed = {name for name in unrecorded if not _NAMED_AS_LEARNED.search(name)}
    doubts = dict.fromkeys(unnamed & _outside_layers(flow), "is no layer's weight or bias")
    fixed = dict.fromkeys(unlikely & unnamed, "is a Constant node on the input")
    fixed |= {name: "is named as a buffer" for name in unrecorded if _NAMED_AS_BUFFER.search(name)}
    made_up = filter(_NAMED_AS_CONSTANT.fullmatch, unrecorded - flow.in_layers - flow.in_norms)
    fixed |= dict.fromkeys(made_up, "is named as a constant of PyTorch's")
    fixed |= {name: why for name, why in Preprocessing(flow).fixed.items() if name in unnamed}
    fixed |= {name: "holds sinusoids" for name in unrecorded if is_sinusoidal(weights[name])}
    # A model that has nothing else to train was made to train these.
    has_others = any(weights[name].ndim for name in floats - constants - fixed.keys())
    return Roles(constants, set(fixed) if has_others else set(), doubts | fixed)


def _outside_layers(flow: Dataflow) -> set[str]:
    """Arrays that are combined with the data in another way than a layer's weights are."""
    nodes = (node for node in flow.nodes if standard_op(node) in ARITHMETIC | {"Concat"})
    operands = {name for node in nodes for name in flow.operands(node)}
    return operands - flow.in_layers - flow.in_norms


def _is_mask(array: np.ndarray) -> bool:
    hidden = array <= _MASKED_BELOW
    return bool(hidden.any() and not array[~hidden].any())
