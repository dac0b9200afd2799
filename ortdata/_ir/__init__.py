"""The graph: tensors, shapes, the table of operators, and the analyses over them."""

from ortdata._ir.axes import Place, carried_axes, divides, places_in
from ortdata._ir.encoded import Codes, Encoding
from ortdata._ir.graph import Graph, collecting_later
from ortdata._ir.guards import Guards
from ortdata._ir.inference import TensorType, listed, read_type, slice_bounds, type_proto
from ortdata._ir.links import (
    OutputKind,
    before_link,
    complement_of,
    is_squashed,
    output_kind,
    rearranges,
    sigmoid_input,
    softplus_input,
    varies_in_kind,
)
from ortdata._ir.locality import local
from ortdata._ir.operators import Kind, Operator, operator, operator_of
from ortdata._ir.recursion import recursive
from ortdata._ir.rewriting import Readers, rewrite
from ortdata._ir.rows import MixedRowsError, RowAnalysis, origins
from ortdata._ir.schemas import (
    IR_VERSION,
    ML_DOMAIN,
    OPSET,
    RUNTIME_DOMAIN,
    default_attributes,
    read_attribute,
    schema_of,
    write_attribute,
)
from ortdata._ir.sizes import (
    Dim,
    Shape,
    Size,
    Unknown,
    is_static,
    larger,
    length_of,
    may_equal,
    owners,
    product,
    typical,
)
from ortdata._ir.subgraphs import (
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
from ortdata._ir.tensor import (
    ALIAS,
    COMPOSITE_DOMAIN,
    Node,
    NodeSource,
    ShapeError,
    Tensor,
    is_float,
    same_gradient,
)
from ortdata._ir.walk import (
    Edges,
    all_reads,
    ancestors,
    computing,
    in_order,
    kernel_reads,
    operands,
    reads,
    unaliased,
)
