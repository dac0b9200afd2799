"""Makes each of a file's parameters one initializer, and decides which train by default."""

import numpy as np
import onnx

from ortdata._onnx.model import Notes, mirrored_nodes
from ortdata._onnx.parameters.defaults import find_roles, lift_weights
from ortdata._onnx.parameters.hoisting import hoist_weights
from ortdata._onnx.parameters.retying import retie
from ortdata._onnx.parameters.untying import untie


def find_parameters(model: onnx.ModelProto, weights: dict[str, np.ndarray]) -> Notes:
    """Edits the model and the dict, and never an array."""
    hoist_weights(model.graph, weights)
    unlikely = lift_weights(model, weights)
    retie(model.graph, weights)
    ownerless = untie(model.graph, weights)
    roles = find_roles(model, weights, unlikely)
    constants, mirrored = sorted(ownerless | roles.constants), mirrored_nodes(model.graph)
    return Notes(constants, mirrored, {}, sorted(roles.frozen), dict(sorted(roles.guesses.items())))
