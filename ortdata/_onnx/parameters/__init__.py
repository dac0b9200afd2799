"""Which of a file's arrays are parameters, what they are called, and which train by default."""

from ortdata._onnx.parameters.defaults import find_roles, lift_weights
from ortdata._onnx.parameters.finding import find_parameters
from ortdata._onnx.parameters.hoisting import hoist_weights
from ortdata._onnx.parameters.names import (
    is_made_up,
    is_quantized_name,
    joined_weights,
    layer_of,
    module_of,
)
from ortdata._onnx.parameters.patterns import Matcher, as_patterns, some_of
from ortdata._onnx.parameters.retying import retie
from ortdata._onnx.parameters.roles import is_filled, torch_inputs, torch_origins, varying_names
from ortdata._onnx.parameters.untying import untie

__all__ = [
    "Matcher",
    "as_patterns",
    "find_parameters",
    "find_roles",
    "hoist_weights",
    "is_filled",
    "is_made_up",
    "is_quantized_name",
    "joined_weights",
    "layer_of",
    "lift_weights",
    "module_of",
    "retie",
    "some_of",
    "torch_inputs",
    "torch_origins",
    "untie",
    "varying_names",
]
