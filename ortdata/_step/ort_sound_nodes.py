"""The nodes on which onnxruntime-training 1.19.2's gradient builder is known to be right.

Elsewhere it has no rule, has no kernel for the CPU, or is silently wrong: so on a tanh Gelu, a
Where that broadcasts, a 3-D AveragePool, a ScatterElements that reduces, and BatchNormalization.
"""

from collections.abc import Callable

import numpy as np

from ortdata._ir import Node, Tensor, is_static, listed

_ALWAYS = [
    *("Abs", "Cos", "Erf", "Exp", "Log", "Neg", "Reciprocal", "Sin", "Sqrt"),
    *("Add", "Div", "Mul", "Sub", "Conv", "Gemm"),
    *("LogSoftmax", "Relu", "Sigmoid", "Softmax", "Tanh"),
    *("Concat", "Gather", "GatherElements", "Reshape", "Split", "Tile", "Transpose"),
]

SOUND: dict[str, Callable[[Node], bool]] = {
    **dict.fromkeys(_ALWAYS, lambda node: True),
    "Gelu": lambda node: node["approximate"] == "none",
    "LeakyRelu": lambda node: node["alpha"] > 0,
    "MatMul": lambda node: all(x.rank > 1 for x in node.inputs),
    "MaxPool": lambda node: len(node.outputs) == 2 and not node["storage_order"],
    "ReduceMean": lambda node: bool(listed(node.input(1))),
    "ReduceSum": lambda node: bool(listed(node.input(1))),
    "Slice": lambda node: _steps_forward(node.input(4)),
}


def is_sound(node: Node) -> bool:
    if node.rule is not None or node.domain or node.op not in SOUND:
        return False
    tensors = [x for x in (*node.inputs, *node.outputs) if x is not None]
    return all(map(_is_plain, tensors)) and SOUND[node.op](node)


def _is_plain(x: Tensor) -> bool:
    # The gradient kernels take float32 alone, and several fail on an empty tensor.
    is_exact = x.known_shape is not None and is_static(x.shape) and 0 not in x.shape
    return is_exact and x.dtype in (np.float32, np.int64)


def _steps_forward(steps: Tensor | None) -> bool:
    return steps is None or (steps.is_constant and min(listed(steps)) > 0)
