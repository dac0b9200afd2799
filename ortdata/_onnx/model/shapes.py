"""The shapes that ONNX's own inference finds in a file."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from ortdata._onnx.model.model import Port
from ortdata._onnx.model.protos import all_graphs, copy_of

# Inference reads the values of shapes, axes and scales, and of no larger weight.
_MAX_ELEMENTS_READ = 64


def inferred_shapes(
    skeleton: onnx.ModelProto, weights: Mapping[str, np.ndarray]
) -> dict[str, tuple[int | None, ...]]:
    """For each value whose rank is known, in subgraphs too."""
    outline = copy_of(skeleton)
    for stub in outline.graph.initializer:
        value = weights[stub.name]
        # Half-precision weights are held wider than the file states.
        is_stated_type = value.dtype == helper.tensor_dtype_to_np_dtype(stub.data_type)
        if value.size <= _MAX_ELEMENTS_READ and is_stated_type:
            stub.CopyFrom(numpy_helper.from_array(value, stub.name))
    shapes: dict[str, tuple[int | None, ...] | None] = {}
    for graph in all_graphs(shape_inference.infer_shapes(outline).graph):
        values = (*graph.input, *graph.value_info, *graph.output)
        shapes |= {value.name: Port.of(value).shape for value in values}
        shapes |= {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    return {name: shape for name, shape in shapes.items() if shape is not None}
