"""Tensors, shapes, and the one way to add a node: with folding and simplifying."""

from ortdata._builder.autocast import Precision
from ortdata._builder.encoded import Encoding
from ortdata._builder.graph import Graph
from ortdata._builder.inference import TensorType, listed, read_type, type_proto
from ortdata._builder.schemas import (
    IR_VERSION,
    ML_DOMAIN,
    OPSET,
    RUNTIME_DOMAIN,
    default_attributes,
    read_attribute,
    schema_of,
    write_attribute,
)
from ortdata._builder.sizes import Dim, Shape, Size, is_static, larger, may_equal, product
from ortdata._builder.subgraphs import (
    Body,
    ForeignBody,
    Step,
    Tensors,
    branch,
    choose,
    loop,
    placeholders,
    scan,
    scan_body,
)
from ortdata._builder.tensor import ALIAS, Node, ShapeError, Tensor, is_float
from ortdata._builder.walk import (
    ReadOnce,
    ancestors,
    computing,
    operands,
    reads,
    rewritten,
    unaliased,
)

__all__ = [
    "ALIAS",
    "IR_VERSION",
    "ML_DOMAIN",
    "OPSET",
    "RUNTIME_DOMAIN",
    "Body",
    "Dim",
    "Encoding",
    "ForeignBody",
    "Graph",
    "Node",
    "Precision",
    "ReadOnce",
    "Shape",
    "ShapeError",
    "Size",
    "Step",
    "Tensor",
    "TensorType",
    "Tensors",
    "ancestors",
    "branch",
    "choose",
    "computing",
    "default_attributes",
    "is_float",
    "is_static",
    "larger",
    "listed",
    "loop",
    "may_equal",
    "operands",
    "placeholders",
    "product",
    "read_attribute",
    "read_type",
    "reads",
    "rewritten",
    "scan",
    "scan_body",
    "schema_of",
    "type_proto",
    "unaliased",
    "write_attribute",
]
