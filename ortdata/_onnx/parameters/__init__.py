"""Which of a file's arrays are parameters, what they are called, and which train by default."""

from ortdata._onnx.parameters.finding import find_parameters
from ortdata._onnx.parameters.layers import layer_input, layer_inputs
from ortdata._onnx.parameters.names import (
    is_made_up,
    joined_weights,
    layer_of,
    layer_weights,
    module_of,
)
from ortdata._onnx.parameters.patterns import Matcher, as_patterns, some_of
from ortdata._onnx.parameters.records import folded_from, torch_inputs, torch_origins
from ortdata._onnx.parameters.roles import varying_names
from ortdata._onnx.parameters.values import is_filled, is_round
