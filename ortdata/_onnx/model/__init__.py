"""A user's model in memory, and questions about its messages."""

from ortdata._onnx.model.bodies import flattened, invariant_states
from ortdata._onnx.model.classical import (
    adapt_nodes,
    is_zip_map,
    mirrored_nodes,
    read_coefficients,
    write_coefficients,
)
from ortdata._onnx.model.functions import has_standard_body, inline_functions, standard_body
from ortdata._onnx.model.inputs import axis_labels, empty_caches
from ortdata._onnx.model.model import Model, Port, TextEncoder
from ortdata._onnx.model.notes import Notes, pop_notes
from ortdata._onnx.model.opsets import OLDEST_OPSET, at_opset, opset_of
from ortdata._onnx.model.precision import narrowed, widen_nodes, widened
from ortdata._onnx.model.protos import (
    all_graphs,
    all_nodes,
    attribute,
    constant_node,
    constant_value,
    copy_of,
    drop_unread,
    input_at,
    is_plain,
    label,
    names_defined,
    names_read,
    names_used,
    outer_names,
    pop_attribute,
    rename_values,
    replace_all,
    standard_op,
    subgraphs,
    unused_name,
    walk_back,
)
from ortdata._onnx.model.reading import ModelSource, add_weight, read
from ortdata._onnx.model.reference import (
    difference_from_file,
    leave_training_mode,
    run_file,
    unrounded,
)
from ortdata._onnx.model.shapes import inferred_shapes

__all__ = [
    "OLDEST_OPSET",
    "Model",
    "ModelSource",
    "Notes",
    "Port",
    "TextEncoder",
    "adapt_nodes",
    "add_weight",
    "all_graphs",
    "all_nodes",
    "at_opset",
    "attribute",
    "axis_labels",
    "constant_node",
    "constant_value",
    "copy_of",
    "difference_from_file",
    "drop_unread",
    "empty_caches",
    "flattened",
    "has_standard_body",
    "inferred_shapes",
    "inline_functions",
    "input_at",
    "invariant_states",
    "is_plain",
    "is_zip_map",
    "label",
    "leave_training_mode",
    "mirrored_nodes",
    "names_defined",
    "names_read",
    "names_used",
    "narrowed",
    "opset_of",
    "outer_names",
    "pop_attribute",
    "pop_notes",
    "read",
    "read_coefficients",
    "rename_values",
    "replace_all",
    "run_file",
    "standard_body",
    "standard_op",
    "subgraphs",
    "unrounded",
    "unused_name",
    "walk_back",
    "widen_nodes",
    "widened",
    "write_coefficients",
]
