"""Chooses the nodes that generated kernels run. cuBLAS and cuDNN keep the large matmuls."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ortdata._backends.cuda import attention, matmuls, windows
from ortdata._backends.cuda.stages import MAX_ELEMENTS, LaunchPart, emit
from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Strided
from ortdata._backends.native.selection import Selection
from ortdata._backends.native.table import ALL_TYPES, BFLOAT16, FORMULAS, KERNELS, Entry
from ortdata._ir import Kind, Node, Tensor, computing, is_static, operands

# The CPU's lowerings of these give instructions that `launches.STAGES` has.
_AS_ON_THE_CPU = frozenset(
    {"Concat", "Expand", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose"}
    | {"Unsqueeze", "ChannelSums", "CrossEntropy", "LogSoftmax", "Lookup", "Range", "ReduceSum"}
    | {"ReduceSumSquare", "Softmax", "Standardise", "StandardiseGradient", "SumOfProducts"}
)
# Each is an argument of one launch.
_MAX_INPUTS = 1000
_FLOAT32 = np.dtype(np.float32)


class CudaSelection(Selection):
    """bfloat16 is cast to and from float32, moved and multiplied, but never added up in."""

    types = ALL_TYPES | {BFLOAT16}

    def __init__(self, outputs: Sequence[Tensor], tf32: bool) -> None:
        self._tf32 = tf32
        self._statistics: attention.Statistics = {}
        super().__init__(outputs)

    def _kernel_for(self, node: Node) -> Entry | None:
        if not _fits(node):
            return None
        dtype = node.output.dtype
        # A bfloat16 is also a TensorFloat-32.
        tensor_cores = self._tf32 and dtype in (_FLOAT32, BFLOAT16)
        lower: Callable[..., Any]
        match node.op:
            case "Gemm" | "MatMul" if matmuls.suits_a_kernel(node, tensor_cores):
                lower = partial(matmuls.matmul, tensor_cores)
            case "Conv" | "ConvInputGradient" | "ConvWeightGradient":
                if not windows.suits_a_kernel(node, tensor_cores):
                    return None
                lower = partial(windows.convolution, tensor_cores)
            case "LargestInWindow":
                lower = windows.max_pool
            case "LargestInWindowGradient":
                lower = windows.max_pool_gradient
            case "DotProductAttention" | "DotProductAttentionGradient":
                if not attention.suits_a_kernel(node, tensor_cores):
                    return None
                is_forward = node.op == "DotProductAttention"
                lower = attention.attention if is_forward else attention.attention_gradient
                lower = partial(lower, self._statistics)
            case "Stored":
                return Entry(_stored, types=self.types)
            case _:
                return _as_on_the_cpu(node)
        return Entry(lower)

    def _decomposition(self, node: Node) -> Sequence[Tensor] | None:
        if node.op in _DECOMPOSITIONS and node not in self._decomposed and not node.domain:
            with node.graph.within(node.source, node.order):
                self._decomposed[node] = _DECOMPOSITIONS[node.op](node)
        return super()._decomposition(node)


def has_fixed_shapes(outputs: Sequence[Tensor]) -> bool:
    """Whether every length can be compiled in, and no shape is computed on the CPU."""
    return all(
        node.operator.kind is not Kind.SHAPE and all(map(_is_fixed, node.outputs))
        for node in computing(outputs)
    )


def _is_fixed(x: Tensor) -> bool:
    return x.known_shape is not None and is_static(x.shape)


def _moves(node: Node) -> bool:
    return node.operator.kind in Kind.MOVEMENT or node.op == "Lookup"


def _tensors(node: Node) -> list[Any]:
    data = operands(node)[node.op == "Lookup" :]
    row = node.operator
    if _moves(node) and row.kind is not Kind.CONCATENATION and row.indices is None:
        data = data[:1]
    return [*data, *node.outputs]


def _fits(node: Node) -> bool:
    tensors = _tensors(node)
    return len(tensors) <= _MAX_INPUTS and all(
        _is_fixed(x) and 0 < x.size <= MAX_ELEMENTS for x in tensors
    )


def _as_on_the_cpu(node: Node) -> Entry | None:
    types = {x.dtype for x in _tensors(node)}
    if BFLOAT16 in types and not _moves(node):
        return FORMULAS["Cast"] if node.op == "Cast" and types == {BFLOAT16, _FLOAT32} else None
    return (KERNELS if node.op in _AS_ON_THE_CPU else FORMULAS).get(node.op)


def _stored(assembler: Assembler, _: Node, x: Strided) -> list[Strided]:
    """A stage that writes nothing, and that keeps x from being computed by its readers."""
    stage = LaunchPart(affords=-1)
    stage.load(x, "i")
    emit(assembler, [stage])
    return [x]


def _with_bias_apart(node: Node) -> list[Tensor] | None:
    """The provider spreads a bias by a launch of its own. Apart, it joins the next chain."""
    y = node.output
    if (bias := node.input(2)) is None or bias.dtype not in CudaSelection.types or not y.is_float:
        return None
    (bare,) = node.graph.add_node(node.op, node.inputs[:2], node.attributes, [y.shape])
    if node.op != "Gemm":
        return [bare + bias.reshape([y.shape[1], *[1] * (y.rank - 2)])]
    return [(_wide(bare) + _wide(bias) * node["beta"]).cast(y.dtype) if node["beta"] else bare]


def _in_float32(node: Node) -> list[Tensor] | None:
    if (y := node.output).dtype != BFLOAT16:
        return None
    inputs = [None if x is None else _wide(x) for x in node.inputs]
    types = [(_FLOAT32, y.shape)]
    return [node.graph.add_node(node.op, inputs, node.attributes, types=types)[0].cast(BFLOAT16)]


def _wide(x: Tensor) -> Tensor:
    return x.cast(_FLOAT32) if x.dtype == BFLOAT16 else x


_DECOMPOSITIONS = {
    **dict.fromkeys(("Gemm", "Conv", "ConvTranspose"), _with_bias_apart),
    **dict.fromkeys(("Add", "Mul", "ReduceSum"), _in_float32),
}
