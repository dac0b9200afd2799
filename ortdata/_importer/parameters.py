"""Tells a model's parameters from its constants, which ONNX does not mark."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx

from ortdata._importer.dataflow import ARITHMETIC, Dataflow
from ortdata._importer.preprocessing import Preprocessing, is_sinusoidal
from ortdata._model import (
    STATISTIC_INPUTS,
    add_weight,
    is_filled,
    replace_all,
    standard_op,
    torch_origins,
)

_MASKED_BELOW = -1e4
_NAMED_AS_LEARNED = re.compile(r"weight|bias|gamma|beta|kernel|param|\.[wb]_\d", re.IGNORECASE)
_NAMED_AS_BUFFER = re.compile(r"((running|moving)_(mean|var|variance)|inv_freq|_buffer)(:0)?$")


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
    # Among initializers, ones and zeros are what an exporter gives to a layer that has no weights.
    likely = (likely & varied if has_initializers else likely) | flow.in_norms
    others = {name for name in _outside_layers(flow) & varied if not _is_mask(held[name])} - likely
    lifted = [name for name in held if name in likely or name in others]
    unlikely = others if has_initializers else others & Preprocessing(flow).on_inputs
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
    fixed = dict.fromkeys(unlikely & unnamed, "is a Constant node outside any layer")
    fixed |= {name: "is named as a buffer" for name in unrecorded if _NAMED_AS_BUFFER.search(name)}
    fixed |= {name: why for name, why in Preprocessing(flow).fixed.items() if name in unnamed}
    fixed |= {name: "holds sinusoids" for name in unrecorded if is_sinusoidal(weights[name])}
    # A model that has nothing else to train was made to train these.
    has_others = any(weights[name].size > 1 for name in floats - constants - fixed.keys())
    return Roles(constants, set(fixed) if has_others else set(), doubts | fixed)


def _outside_layers(flow: Dataflow) -> set[str]:
    """Arrays that are combined with the data in another way than a layer's weights are."""
    nodes = (node for node in flow.nodes if standard_op(node) in ARITHMETIC | {"Concat"})
    operands = {name for node in nodes for name in flow.operands(node)}
    return operands - flow.in_layers - flow.in_norms


def _is_mask(array: np.ndarray) -> bool:
    hidden = array <= _MASKED_BELOW
    return bool(hidden.any() and not array[~hidden].any())
