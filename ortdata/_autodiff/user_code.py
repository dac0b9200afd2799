"""Calls a user's function of graph tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, partialmethod
from types import MethodType
from typing import Any

from ortdata._autodiff.rules import LOWERINGS, RULES, Call, Mode
from ortdata._builder import Graph, Node, Tensor, default_attributes, schema_of


def call_user(function: Callable[..., Any], first: Tensor, *others: Any) -> Any:
    """The function may use `==`, and the operators that have a lowering and no rule."""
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


class _UserTensor:
    """A tensor or its graph, as users see it.

    The builder compares tensors by identity, under which a mask such as `target != -1` would be
    a plain True.
    """

    __array_ufunc__ = None

    def __init__(self, inner: Tensor | Graph) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._inner, name)
        return partial(self._call, name) if isinstance(value, MethodType) else _wrapped(value)

    def __eq__(self, other: object) -> Any:
        return self.equals(other)

    def __ne__(self, other: object) -> Any:
        return ~self.equals(other)

    def _call(self, method: str, /, *arguments: Any, **options: Any) -> Any:
        options = {name: _unwrapped(value) for name, value in options.items()}
        return _wrapped(getattr(self._inner, method)(*_unwrapped(arguments), **options))


# Python looks an operator up on the class, and not through `__getattr__`.
for _name, _method in vars(Tensor).items():
    if _name.startswith("__") and callable(_method) and _name not in vars(_UserTensor):
        setattr(_UserTensor, _name, partialmethod(_UserTensor._call, _name))


def _wrapped(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_wrapped, value))
    if isinstance(value, dict):
        return {key: _wrapped(item) for key, item in value.items()}
    return _UserTensor(value) if isinstance(value, Tensor | Graph) else value


def _unwrapped(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unwrapped, value))
    if isinstance(value, dict):
        return {key: _unwrapped(item) for key, item in value.items()}
    return value._inner if isinstance(value, _UserTensor) else value
