"""The three tables that say how the native back end runs a node.

A *kernel* lowers it to calls of the library. A *formula* spells an element-wise node in a chain's
operations. A *decomposition* rewrites it in nodes that have one of those.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from onnx import TensorProto, helper

from ortdata._ir import Node, Tensor

F = TypeVar("F", bound=Callable[..., Any])
Condition = Callable[[Node], Any]

FLOATS = frozenset(map(np.dtype, ["float32", "float64"]))
INTEGERS = frozenset(map(np.dtype, ["int32", "int64"]))
ALL_TYPES = FLOATS | INTEGERS | {np.dtype(bool)}
# Only CUDA's kernels hold it, and only in memory.
BFLOAT16 = np.dtype(helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16))


def _always(node: Node) -> bool:
    return True


@dataclass(frozen=True)
class Entry:
    """`when` says whether it takes a node. Only the first `reads` inputs are read as data."""

    function: Callable[..., Any]
    when: Condition = _always
    reads: int | None = None
    # Of the first output, or of what a formula computes in.
    types: frozenset[np.dtype] = FLOATS
    # The input that it can take as a `Quantized`, and decode for itself.
    decodes: int | None = None


# (assembler, node, a view or None for each input) -> a view for each output. It may give a function
# in place of a view, which is called only if that output is read.
KERNELS: dict[str, Entry] = {}
# (node, a term or None for each input) -> a term, or one for each output
FORMULAS: dict[str, Entry] = {}
# node -> the tensors that stand for its outputs, or None to leave it
DECOMPOSITIONS: dict[str, Callable[[Node], Sequence[Tensor] | None]] = {}


def kernel(*ops: str, **settings: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        KERNELS.update(dict.fromkeys(ops, Entry(function, **settings)))
        return function

    return register


def formula(op: str, function: Callable[..., Any], **settings: Any) -> None:
    FORMULAS[op] = Entry(function, **settings)


def decomposition(*ops: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def working_type(node: Node) -> np.dtype | None:
    """The type that an element-wise node computes in, or None if it has only truth values."""
    tensors = (x for x in (*node.outputs, *node.inputs) if x is not None)
    return next((x.dtype for x in tensors if x.dtype not in (bool, BFLOAT16)), None)
