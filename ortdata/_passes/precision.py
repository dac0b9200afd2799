"""Mixed precision: the model's matmuls and convolutions in 16 bits, and all else in float32."""

import numpy as np
from onnx import TensorProto, helper

from ortdata._ir import Kind, Node, Tensor, all_reads, ancestors, operator, rewrite
from ortdata._passes.forward import Forward

_TYPES = {"float16": TensorProto.FLOAT16, "bfloat16": TensorProto.BFLOAT16}


def autocast(forward: Forward) -> Forward:
    if (precision := forward.precision) is None:
        return forward
    narrow = helper.tensor_dtype_to_np_dtype(_TYPES[precision.name])

    def narrowed(node: Node) -> list[Tensor] | None:
        if not _is_models_linear(node) or node.output.dtype != np.float32:
            return None
        # ONNX has convolutions in bfloat16 only from a later opset than the step's.
        if node.operator.kind is not Kind.MATMUL and precision.name == "bfloat16":
            return None
        working = narrow if precision.has_kernels else np.dtype(np.float32)
        inputs = [None if x is None else x.cast(narrow).cast(working) for x in node.inputs]
        types = [(working, node.output.own_shape)]
        (result,) = node.graph.add_node(node.op, inputs, node.attributes, types=types)
        return [result.cast(narrow).cast(np.float32)]

    rewrite(ancestors(forward.outputs, all_reads), narrowed)
    return forward


def _is_models_linear(node: Node) -> bool:
    """A Fourier transform, a resize or a loss may also be computed by one."""
    traced = operator(node.source.op if node.source else "")
    return node.operator.kind in Kind.LINEAR and traced.kind in Kind.LINEAR
