"""Calls a user's function of graph tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, partialmethod
from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np

from ortdata._autodiff.indexing import indexed
from ortdata._autodiff.rules import LOWERINGS, RULES, Call, Mode
from ortdata._ir import Graph, Node, Tensor, default_attributes, schema_of


def call_user(function: Callable[..., Any], first: Tensor, *others: Any) -> Any:
    """The function gets `UserTensor`s, and may use operators that have a lowering and no rule."""
    graph = first.graph
    with _intercepting(graph, partial(_lowered, graph)):
        return _unwrapped(function(*map(_wrapped, (first, *others))))


def _lowered(graph: Graph, node: Node, outputs: int) -> Any:
    if node.op in RULES:
        return None
    if (lower := LOWERINGS.get(("", node.op))) is None:
        if schema_of(node.op) is None:
            raise ValueError(f"{node.op!r} is not the name of a standard ONNX operator.")
        return None
    settings = default_attributes(node.op) | node.attributes
    # A lowering may use the very operator that it lowers.
    with _intercepting(graph, None):
        return lower(Call(graph, Mode(), 0, node.op, node.inputs, (), settings, outputs))


@contextmanager
def _intercepting(graph: Graph, intercept: Any) -> Iterator[None]:
    outer, graph.intercept = graph.intercept, intercept
    try:
        yield
    finally:
        graph.intercept = outer


class UserTensor:
    """A value of the graph, as a loss, a layer, an optimizer or a schedule of your own gets it.

    It holds no numbers: its operators and methods add nodes. It has ``+ - * / ** @``, ``abs``,
    comparisons, ``& | ~``, numpy's indexing, `shape`, `ndim` and `dtype`; `exp`, `log`, `sqrt`,
    `minimum`, `maximum`, ``where(if_true, if_false)``, `cast` and `detach`; and the methods below.
    """

    # The builder compares its own tensors by identity, under which a mask such as `target != -1`
    # would be a plain True.
    __array_ufunc__ = None

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._inner, "rank" if name == "ndim" else name)
        return partial(self._call, name) if isinstance(value, MethodType) else _wrapped(value)

    def __eq__(self, other: object) -> Any:
        return self.equals(other)

    def __ne__(self, other: object) -> Any:
        return ~self.equals(other)

    def __or__(self, other: object) -> Any:
        return self.op("Or", other)

    def __rmatmul__(self, other: object) -> Any:
        return _wrapped(self._inner.graph.constant(other, self.dtype) @ self._inner)

    def __getitem__(self, key: Any) -> Any:
        return _wrapped(indexed(self._inner, _unwrapped(key)))

    def __len__(self) -> int:
        if not (self.ndim and isinstance(self.shape[0], int)):
            raise TypeError(f"A tensor of shape {self.shape} has no fixed length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    @property
    def T(self) -> Any:
        """The tensor with its axes reversed."""
        return self.transpose()

    def transpose(self, *axes: Any) -> Any:
        """The tensor with its axes in this order, by default reversed."""
        listed = axes[0] if axes and isinstance(axes[0], list | tuple) else axes
        return self._call("transpose", *(listed or reversed(range(self.ndim))))

    def clip(self, low: Any = None, high: Any = None) -> Any:
        """The values, held between two bounds."""
        x = self if low is None else self.maximum(low)
        return x if high is None else x.minimum(high)

    def op(self, op: str, /, *others: Any, **attributes: Any) -> Any:
        """Apply a standard ONNX operator, with this tensor as its first input."""
        if isinstance(self._inner, Graph):
            return self._call("op", op, *others, **attributes)
        operands = (_operand(self._inner, op, at, x) for at, x in enumerate(_unwrapped(others), 1))
        return self._call("op", op, *operands, **attributes)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        """The same elements in another shape, of which one length may be -1."""
        is_one_list = len(shape) == 1 and isinstance(shape[0], list | tuple | UserTensor)
        return self._call(
            "reshape", options["shape"] if options else shape[0] if is_one_list else shape
        )

    def sum(self, axes: Any = None, keepdims: bool = False, *, axis: Any = None) -> Any:
        """The sum over some axes, by default all."""
        return self._reduced("ReduceSum", axes if axis is None else axis, keepdims)

    def mean(self, axes: Any = None, keepdims: bool = False, *, axis: Any = None) -> Any:
        """The mean over some axes, by default all."""
        return self._reduced("ReduceMean", axes if axis is None else axis, keepdims)

    def max(self, axis: Any = None, keepdims: bool = False) -> Any:
        """The largest value along some axes, by default all."""
        return self._reduced("ReduceMax", axis, keepdims)

    def min(self, axis: Any = None, keepdims: bool = False) -> Any:
        """The smallest value along some axes, by default all."""
        return self._reduced("ReduceMin", axis, keepdims)

    def _reduced(self, op: str, axes: Any, keepdims: bool) -> Any:
        return self._call("reduce", op, axes, keepdims)

    def _call(self, method: str, /, *arguments: Any, **options: Any) -> Any:
        return _wrapped(getattr(self._inner, method)(*_unwrapped(arguments), **_unwrapped(options)))

    def _operator(self, method: str, /, *others: Any) -> Any:
        """A list beside an operator holds numbers, and not a shape."""
        return self._call(method, *(np.asarray(x) if isinstance(x, list) else x for x in others))

    if TYPE_CHECKING:
        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __or__
        __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __matmul__ = __and__ = __or__
        __lt__ = __le__ = __gt__ = __ge__ = __or__

        def __neg__(self) -> Any: ...

        __abs__ = __invert__ = __neg__


# Python looks an operator up on the class, and not through `__getattr__`.
for _name, _method in vars(Tensor).items():
    if _name.startswith("__") and callable(_method) and _name not in vars(UserTensor):
        setattr(UserTensor, _name, partialmethod(UserTensor._operator, _name))


def _operand(x: Tensor, op: str, position: int, value: Any) -> Any:
    """Plain numbers take the tensor's type, except where the operator takes only integers."""
    schema = schema_of(op)
    if (
        schema is None
        or not schema.inputs
        or not isinstance(value, int | np.generic | np.ndarray | list)
    ):
        return value
    types = schema.inputs[min(position, len(schema.inputs) - 1)].types
    if "tensor(int64)" in types and "tensor(float)" not in types and x.is_float:
        return x.graph.constant(value, np.int64) if np.asarray(value).dtype != object else value
    is_floats = isinstance(value, list) and any(isinstance(each, float) for each in value)
    return np.asarray(value) if is_floats else value


def _wrapped(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_wrapped, value))
    if isinstance(value, dict):
        return {key: _wrapped(item) for key, item in value.items()}
    return UserTensor(value) if isinstance(value, Tensor | Graph) else value


def _unwrapped(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unwrapped, value))
    if isinstance(value, dict):
        return {key: _unwrapped(item) for key, item in value.items()}
    return value._inner if isinstance(value, UserTensor) else value
