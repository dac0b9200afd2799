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
    NodeWriter,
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
    prune,
    readers_of,
    rename_graph,
    rename_values,
    replace_all,
    replace_nodes,
    set_attribute,
    standard_op,
    subgraphs,
    trim,
    unused_name,
    walk_back,
    writers_of,
)
from ortdata._onnx.model.reading import ModelSource, add_weight, port_names, read
from ortdata._onnx.model.reference import (
    difference_from_file,
    leave_training_mode,
    run_file,
    unrounded,
)
from ortdata._onnx.model.shapes import inferred_shapes
