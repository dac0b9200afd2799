"""The passes that leave a graph to ONNX Runtime's own kernels."""

import numpy as np

from ortdata._backends.compilation import Compilation, Pipeline
from ortdata._backends.fusion import fuse_matmuls
from ortdata._ir import Node, Readers, computing, reads, unaliased


def fuse_for_runtime(unit: Compilation) -> Compilation:
    outputs = unit.outputs.values()
    nodes = computing(outputs)
    fuse_matmuls(nodes, Readers(nodes, outputs, reads, unaliased), _can_fuse)
    return unit


def _can_fuse(matmul: Node, node: Node) -> bool:
    if node.op == "Add":
        return matmul.op == "Gemm"
    # Attributes are float32, and would round a float64 factor.
    return node.op != "Relu" and matmul.op != "MatMul" and matmul.output.dtype == np.float32


# Standard operators alone, for any runtime.
PORTABLE: Pipeline = (fuse_for_runtime,)
