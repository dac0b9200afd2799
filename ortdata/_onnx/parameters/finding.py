"""Makes each of a file's parameters one initializer, and decides which train by default."""

import numpy as np
import onnx

from ortdata._ir import is_float
from ortdata._onnx.model import (
    Notes,
    add_weight,
    constant_value,
    mirrored_nodes,
    replace_all,
    standard_op,
)
from ortdata._onnx.parameters.defaults import DefaultsRule, Status
from ortdata._onnx.parameters.hoisting import hoist_weights
from ortdata._onnx.parameters.restoring import restore_biases, restore_splits
from ortdata._onnx.parameters.retying import retie
from ortdata._onnx.parameters.untying import untie
from ortdata._onnx.parameters.values import formula, is_per_feature


def find_parameters(model: onnx.ModelProto, weights: dict[str, np.ndarray]) -> Notes:
    """Edits the model and the dict, and never an array."""
    lifted = hoist_weights(model.graph, weights)
    lifted |= _lift(model, weights, lifted)
    restore_splits(model.graph, weights)
    copies = untie(model, weights)
    retie(model.graph, weights)
    restore_biases(model.graph, weights)
    lifted |= {copy for copy, name in copies.items() if name in lifted}
    verdicts = DefaultsRule(model, weights, lifted).verdicts()
    verdicts = {name: verdicts[name] for name in sorted(weights) if name in verdicts}
    constants, frozen, trained = (
        [name for name, verdict in verdicts.items() if verdict.status is status]
        for status in (Status.CONSTANT, Status.FROZEN, Status.TRAINS)
    )
    # A model with nothing else was made to train these, unless it is a bank of filters.
    if not trained and all(is_per_feature(weights[n]) or not formula(weights[n]) for n in frozen):
        frozen = []
    return Notes(
        constants=[*constants, *sorted(lifted.intersection(weights).difference(verdicts))],
        mirrored=mirrored_nodes(model.graph),
        file_types={},
        frozen=frozen,
        guesses={name: verdict.reason for name, verdict in verdicts.items() if verdict.reason},
        scalars=[name for name in trained if not weights[name].ndim],
        copies={copy: name for copy, name in copies.items() if copy in weights},
        is_stored=False,
    )


def _lift(model: onnx.ModelProto, weights: dict[str, np.ndarray], hoisted: set[str]) -> set[str]:
    """Turn the Constant nodes that hold parameters or statistics into initializers."""
    graph = model.graph
    held = {n.output[0]: constant_value(n) for n in graph.node if standard_op(n) == "Constant"}
    held = {name: x for name, x in held.items() if is_float(x.dtype) and x.ndim}
    verdicts = DefaultsRule(model, weights, hoisted).verdicts() if held else {}
    lifted = [n for n in held if n in verdicts and verdicts[n].status is not Status.CONSTANT]
    for name in lifted:
        add_weight(graph, weights, name, held[name])
    if lifted:
        replace_all(graph.node, [node for node in graph.node if node.output[0] not in weights])
    return set(lifted)
