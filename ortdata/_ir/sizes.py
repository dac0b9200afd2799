"""Arithmetic on axis lengths that are known only at run time.

Two lengths compare equal only where that is certain. Unequal ones may still turn out the same,
so code that needs to know must ask the runtime.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple


class Unknown(NamedTuple):
    """`("Shape", (tensor name, axis))`, or an ONNX operator and its two lengths."""

    op: str
    operands: tuple[Any, Any]


@dataclass(frozen=True, repr=False)
class Size:
    """`factor` times a product of unknowns: enough to resolve the -1 of a Reshape."""

    factor: int
    unknowns: tuple[Unknown, ...]

    def __repr__(self) -> str:
        return "?"

    def __mul__(self, other: Dim) -> Dim:
        factor, unknowns = _split(other)
        return _product(self.factor * factor, [*self.unknowns, *unknowns])

    def __add__(self, other: Dim) -> Dim:
        factor, unknowns = _split(other)
        if unknowns == self.unknowns:
            return _product(self.factor + factor, list(unknowns))
        return self if other == 0 else _opaque("Add", self, other)

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        """ONNX's Div, which is the floor where neither side is negative."""
        factor, unknowns = _split(other)
        mine, theirs = Counter(self.unknowns), Counter(unknowns)
        if self.factor % factor == 0 and theirs <= mine:
            return _product(self.factor // factor, list((mine - theirs).elements()))
        return _opaque("Div", self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return _opaque("Div", other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    __rmul__ = __mul__
    __radd__ = __add__

    @property
    def is_never_negative(self) -> bool:
        return self.factor > 0 and all(unknown.op == "Shape" for unknown in self.unknowns)


Dim = int | Size
Shape = tuple[Dim, ...]


def length_of(tensor_name: str, axis: int) -> Size:
    return _opaque("Shape", tensor_name, axis)


def larger(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    return a if a == b else _opaque("Max", a, b)


def product(dims: Shape | list[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def typical(dim: Dim) -> int:
    """A number for a dimension that may be dynamic, for choices that affect speed alone."""
    return dim.factor * 64 ** len(dim.unknowns) if isinstance(dim, Size) else dim


def is_static(dims: Shape | list[Dim]) -> bool:
    return all(isinstance(dim, int) for dim in dims)


def may_equal(a: Shape, b: Shape) -> bool:
    """False only where the two shapes are certain to differ."""
    return len(a) == len(b) and all(
        x == y or isinstance(x, Size) or isinstance(y, Size) for x, y in zip(a, b, strict=True)
    )


def _split(dim: Dim) -> tuple[int, tuple[Unknown, ...]]:
    return (dim.factor, dim.unknowns) if isinstance(dim, Size) else (int(dim), ())


def _product(factor: int, unknowns: list[Unknown]) -> Dim:
    return Size(factor, tuple(sorted(unknowns, key=hash))) if factor and unknowns else factor


def _opaque(op: str, a: object, b: object) -> Size:
    return Size(1, (Unknown(op, (a, b)),))
