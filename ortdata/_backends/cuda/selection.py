"""Chooses the nodes that generated kernels run. cuBLAS and cuDNN keep the large matmuls."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ortdata._backends.native.selection import Selection
from ortdata._backends.native.table import ALL_TYPES, BFLOAT16, FLOATS, FORMULAS, Entry
from ortdata._ir import Kind, Node, Tensor, computing, is_static, operands

_COMPUTING = frozenset(
    {"ChannelSums", "CrossEntropy", "LogSoftmax", "Range", "ReduceSum", "ReduceSumSquare"}
    | {"Softmax", "Standardise", "StandardiseGradient", "SumOfProducts"}
)
# Of multiplications. So small a matmul is mostly its launch, and can share one.
_SMALL_PRODUCT = 2**20
# Kernels count elements in 32 bits, and a last block runs past the end.
_MAX_ELEMENTS = 2**30
# Each is an argument of one launch.
_MAX_INPUTS = 1000


class CudaSelection(Selection):
    """bfloat16 is cast to and from float32, and moved, but never computed in."""

    types = ALL_TYPES | {BFLOAT16}

    def _find_entry(self, node: Node) -> Entry | None:
        return super()._find_entry(node) if _has_kernel(node) else None

    def _decomposition(self, node: Node) -> Sequence[Tensor] | None:
        if node.op == "Gemm" and node not in self._decomposed:
            with node.graph.within(node.source, node.order):
                self._decomposed[node] = _with_bias_apart(node)
        return super()._decomposition(node)


def has_fixed_shapes(outputs: Sequence[Tensor]) -> bool:
    """Whether every length can be compiled in, and no shape is computed on the CPU."""
    return all(
        node.operator.kind is not Kind.SHAPE and all(map(_is_fixed, node.outputs))
        for node in computing(outputs)
    )


def _is_fixed(x: Tensor) -> bool:
    return x.known_shape is not None and is_static(x.shape)


def _has_kernel(node: Node) -> bool:
    data = operands(node)[node.op == "Lookup" :]
    kind = node.operator.kind
    moves = kind in Kind.MOVEMENT or node.op == "Lookup"
    if moves and kind is not Kind.CONCATENATION and node.operator.indices is None:
        data = data[:1]
    tensors: list[Any] = [*data, *node.outputs]
    if len(data) > _MAX_INPUTS or not all(
        _is_fixed(x) and 0 < x.size <= _MAX_ELEMENTS for x in tensors
    ):
        return False
    if any(x.dtype == BFLOAT16 for x in tensors) and not moves:
        return node.op == "Cast" and {x.dtype for x in tensors} == {BFLOAT16, np.dtype(np.float32)}
    if node.op in ("Gemm", "MatMul"):
        depth = tensors[0].shape[0 if node["transA"] else -1]
        return tensors[-1].size * depth <= _SMALL_PRODUCT
    return moves or node.op in FORMULAS or node.op in _COMPUTING


def _with_bias_apart(node: Node) -> list[Tensor] | None:
    """The provider spreads a bias by a launch of its own. Apart, it joins the next chain."""
    if (bias := node.input(2)) is None or bias.dtype not in FLOATS:
        return None
    (bare,) = node.graph.add_node("Gemm", node.inputs[:2], node.attributes, [node.output.shape])
    return [bare + bias * node["beta"] if node["beta"] else bare]
