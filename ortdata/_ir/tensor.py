"""The values and nodes of a graph under construction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from onnx import helper

from ortdata._ir.operators import Operator, operator
from ortdata._ir.schemas import default_attributes
from ortdata._ir.sizes import Dim, Shape, length_of, product

if TYPE_CHECKING:
    from ortdata._ir.graph import Graph

ALIAS = "Alias"
# Of composite nodes, and of the native library's one operator.
COMPOSITE_DOMAIN = "ortdata"
Axes = int | Sequence[int] | None


class ShapeError(ValueError):
    """Shapes do not fit an operator, or too little is known of them."""


class NodeSource(NamedTuple):
    """Where a node came from: a node of the user's file, or a stage such as the loss."""

    node: str
    # The user's layer, where the file shows one.
    layer: str = ""
    # The operator that was traced: that node's, or one that it is defined by.
    op: str = ""
    # Whether the node computes a gradient for that.
    is_backward: bool = False

    def __str__(self) -> str:
        where = f"node {self.node!r:.200}"
        where = f"layer {self.layer!r:.200} ({where})" if self.layer else where
        return f"the gradient of {where}" if self.is_backward else where


class Local(NamedTuple):
    """How to build again an alias or a composite that mixes its operands along some axes alone."""

    operands: Sequence[Tensor]
    mixed: set[int]
    build: Callable[..., Tensor]


def same_gradient(_: Node, grad: Tensor) -> tuple[Tensor]:
    """The rule of a node whose value is that of its one input."""
    return (grad,)


@dataclass(eq=False, repr=False)
class Node:
    """One operator. An optional input that is left out is None."""

    op: str
    inputs: list[Any]
    attributes: dict[str, Any]
    order: int
    domain: str = ""
    outputs: list[Tensor] = field(default_factory=list)
    # Outer values that a subgraph reads.
    captures: list[Tensor] = field(default_factory=list)
    # Of an alias or a composite: each output's value in other nodes, or None if only a kernel
    # gives it. Such a node is never written, and its gradient is `rule`.
    expansion: Sequence[Tensor | None] = ()
    rule: Callable[..., Any] | None = None
    source: NodeSource | None = None
    local: Local | None = None

    @property
    def operator(self) -> Operator:
        return operator(self.op, self.domain)

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def forward(self) -> Tensor | None:
        """The tensor that an alias stands for."""
        return self.expansion[0] if self.op == ALIAS else None

    @property
    def graph(self) -> Graph:
        return self.output.graph

    def input(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def __getitem__(self, attribute: str) -> Any:
        """An attribute, else its default in the standard, else None."""
        if attribute in self.attributes:
            return self.attributes[attribute]
        return default_attributes(self.op, self.domain).get(attribute)


@dataclass(eq=False, repr=False)
class Tensor:
    """A value in the graph. Its operators and methods add nodes, so that code reads as formulas."""

    graph: Graph
    name: str
    dtype: np.dtype
    known_shape: Shape | None
    node: Node | None = None
    # A constant's elements, or a computed shape's: then an object array of ints and Sizes.
    value: np.ndarray | None = None

    # Makes `array * tensor` call the tensor's operator, and not numpy's.
    __array_ufunc__ = None

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, shape={self.known_shape})"

    def __bool__(self) -> bool:
        raise TypeError("A tensor has no value while the graph is built. Use `.where(a, b)`.")

    @property
    def shape(self) -> Shape:
        if self.known_shape is None:
            origin = f"the output of {self.node.op}" if self.node else f"input {self.name!r}"
            raise ShapeError(f"The rank of {origin} cannot be inferred. State it in the model.")
        return self.known_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    @property
    def is_constant(self) -> bool:
        return self.value is not None and self.value.dtype != object

    @property
    def is_private(self) -> bool:
        """Whether only a kernel gives it, for its gradient's kernel to read."""
        node = self.node
        return bool(node and node.expansion and node.expansion[node.outputs.index(self)] is None)

    @property
    def own_shape(self) -> list[Dim | None]:
        """The shape, with None for each dimension that only this tensor can be asked for."""
        dims = enumerate(self.shape)
        return [None if dim == length_of(self.name, axis) else dim for axis, dim in dims]

    @property
    def scalar(self) -> Any:
        """The number in a constant of one element, else None."""
        if self.value is not None and self.is_constant and self.value.size == 1:
            return self.value.item()
        return None

    def made_by(self, *ops: str) -> Node | None:
        return self.node if self.node is not None and self.node.op in ops else None

    def op(self, op: str, /, *others: object, **attributes: object) -> Tensor:
        """Apply any standard ONNX operator, with this tensor as its first input."""
        return self.graph.op(op, self, *others, **attributes)

    def __add__(self, other: object) -> Tensor:
        return self.op("Add", other)

    def __sub__(self, other: object) -> Tensor:
        return self.op("Sub", other)

    def __rsub__(self, other: object) -> Tensor:
        return self.graph.op("Sub", other, self)

    def __mul__(self, other: object) -> Tensor:
        return self.op("Mul", other)

    def __truediv__(self, other: object) -> Tensor:
        return self.op("Div", other)

    def __rtruediv__(self, other: object) -> Tensor:
        return self.graph.op("Div", other, self)

    def __pow__(self, other: object) -> Tensor:
        return self.op("Pow", other)

    def __rpow__(self, other: object) -> Tensor:
        return self.graph.op("Pow", other, self)

    def __matmul__(self, other: object) -> Tensor:
        return self.op("MatMul", other)

    def __neg__(self) -> Tensor:
        return self.op("Neg")

    def __abs__(self) -> Tensor:
        return self.op("Abs")

    def __gt__(self, other: object) -> Tensor:
        return self.op("Greater", other)

    def __ge__(self, other: object) -> Tensor:
        return self.op("GreaterOrEqual", other)

    def __lt__(self, other: object) -> Tensor:
        return self.op("Less", other)

    def __le__(self, other: object) -> Tensor:
        return self.op("LessOrEqual", other)

    def __and__(self, other: object) -> Tensor:
        return self.op("And", other)

    def __invert__(self) -> Tensor:
        return self.op("Not")

    __radd__ = __add__
    __rmul__ = __mul__

    def equals(self, other: object) -> Tensor:
        return self.op("Equal", other)

    def where(self, if_true: object, if_false: object) -> Tensor:
        return self.op("Where", if_true, if_false)

    def masked(self, condition: Tensor) -> Tensor:
        """Zero where the condition is false. Ten times as fast as Where, which branches."""
        return self * condition.cast(self.dtype)

    def maximum(self, other: object) -> Tensor:
        return self.op("Max", other)

    def minimum(self, other: object) -> Tensor:
        return self.op("Min", other)

    def exp(self) -> Tensor:
        return self.op("Exp")

    def log(self) -> Tensor:
        return self.op("Log")

    def sqrt(self) -> Tensor:
        return self.op("Sqrt")

    def sum(self, axes: Axes = None, keepdims: bool = False) -> Tensor:
        return self.reduce("ReduceSum", axes, keepdims)

    def mean(self, axes: Axes = None, keepdims: bool = False) -> Tensor:
        return self.reduce("ReduceMean", axes, keepdims)

    def reduce(self, op: str, axes: Axes = None, keepdims: bool = False) -> Tensor:
        """Reduce over all axes if None, and over none if they are empty."""
        listed = range(self.rank) if axes is None else [axes] if isinstance(axes, int) else axes
        if not listed:
            return self * self if op == "ReduceSumSquare" else self
        return self.op(op, sorted(axis % self.rank for axis in listed), keepdims=int(keepdims))

    def cast(self, dtype: Any) -> Tensor:
        return self.op("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, shape: Sequence[Dim]) -> Tensor:
        """Like numpy's: one length may be -1, and 0 means zero."""
        return self if tuple(shape) == self.known_shape else self.op("Reshape", shape, allowzero=1)

    def expand(self, shape: Sequence[Dim]) -> Tensor:
        return self.op("Expand", shape)

    def transpose(self, *axes: int) -> Tensor:
        return self.op("Transpose", perm=list(axes))

    def swap_last_axes(self) -> Tensor:
        return self.transpose(*range(self.rank - 2), self.rank - 1, self.rank - 2)

    def unsqueeze(self, *axes: int) -> Tensor:
        return self.op("Unsqueeze", axes) if axes else self

    def squeeze(self, *axes: int) -> Tensor:
        return self.op("Squeeze", axes) if axes else self

    def slice(self, axis: int, start: Dim, stop: Dim, step: int = 1) -> Tensor:
        return self.op("Slice", [start], [stop], [axis], [step])

    def split(self, axis: int, lengths: Sequence[Dim]) -> list[Tensor]:
        return self.graph.ops("Split", len(lengths), self, lengths, axis=axis)

    def assuming(self, shape: Sequence[Dim]) -> Tensor:
        """The same value, with lengths that inference could not prove."""
        if self.known_shape == tuple(shape):
            return self
        if any(map(self.graph.guards.differ, self.known_shape or (), shape)):
            raise ShapeError(f"Shape {self.shape} does not fit {tuple(shape)}.")
        return self.graph.alias(self, [self], same_gradient, shape)

    def detach(self) -> Tensor:
        """The same value, through which no gradient flows."""
        return self.graph.alias(self)


@cache
def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"
