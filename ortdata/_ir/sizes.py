"""Arithmetic on axis lengths that are known only at run time.

Two lengths compare equal only where that is certain. Unequal ones may still turn out the same,
so code that needs to know must ask the runtime.
"""

from __future__ import annotations

from collections import Counter
from functools import lru_cache, partial, reduce
from itertools import repeat
from math import gcd, prod
from typing import Any, ClassVar, NamedTuple


class Unknown(NamedTuple):
    """`("Shape", (tensor name, axis))`, or an ONNX operator and its two lengths."""

    op: str
    operands: tuple[Any, Any]


class Size:
    """`factor` times a product of unknowns: enough to resolve the -1 of a Reshape."""

    __slots__ = ("factor", "unknowns")
    factor: int
    unknowns: tuple[Unknown, ...]
    # Equal sizes are one object, so that shapes compare and hash as quickly as those of numbers.
    _all: ClassVar[dict[tuple[int, tuple[Unknown, ...]], Size]] = {}

    def __new__(cls, factor: int, unknowns: tuple[Unknown, ...]) -> Size:
        size = super().__new__(cls)
        size.factor, size.unknowns = factor, unknowns
        return cls._all.setdefault((factor, unknowns), size)

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (self.factor, self.unknowns)

    def __repr__(self) -> str:
        return "?"

    def __mul__(self, other: Dim) -> Dim:
        return _times(self, other)

    def __add__(self, other: Dim) -> Dim:
        """Like terms are collected, so that ``(n - 1) + 1`` is ``n``."""
        factor, unknowns = _split(other)
        if unknowns == self.unknowns:
            return _product(self.factor + factor, list(unknowns))
        if not factor:
            return self
        terms = _terms(self)
        terms.update(_terms(other))
        common = gcd(*terms.values())
        kept = sorted((each for each in terms if terms[each]), key=hash)
        parts = [_product(terms[each] // common, list(each)) for each in kept]
        return reduce(partial(_opaque, "Add"), parts) * common if parts else 0

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        """ONNX's Div, which is the floor where neither side is negative."""
        factor, unknowns = _split(other)
        left = list(self.unknowns)
        for unknown in unknowns:
            if unknown in left:
                left.remove(unknown)
        if self.factor % factor == 0 and len(left) + len(unknowns) == len(self.unknowns):
            return _product(self.factor // factor, left)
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


def owners(*dims: Dim) -> set[str]:
    """The names of the tensors whose shapes these lengths are computed from."""
    names, pending = set(), [*dims]
    while pending:
        for op, operands in _split(pending.pop())[1]:
            if op == "Shape":
                names.add(operands[0])
            else:
                pending += operands
    return names


def larger(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    return a if a == b else _opaque("Max", a, b)


def product(dims: Shape | list[Dim]) -> Dim:
    numbers: Any = dims
    return prod(numbers)


def typical(dim: Dim) -> int:
    """A number for a dimension that may be dynamic, for choices that affect speed alone."""
    return dim.factor * 64 ** len(dim.unknowns) if isinstance(dim, Size) else dim


def is_static(dims: Shape | list[Dim]) -> bool:
    return all(map(isinstance, dims, repeat(int)))


def may_equal(a: Shape, b: Shape) -> bool:
    """False only where the two shapes are certain to differ."""
    return len(a) == len(b) and all(
        x == y or isinstance(x, Size) or isinstance(y, Size) for x, y in zip(a, b, strict=True)
    )


def _split(dim: Dim) -> tuple[int, tuple[Unknown, ...]]:
    return (dim.factor, dim.unknowns) if isinstance(dim, Size) else (int(dim), ())


@lru_cache(maxsize=4096)
def _times(size: Size, other: Dim) -> Dim:
    factor, unknowns = _split(other)
    return _product(size.factor * factor, [*size.unknowns, *unknowns])


def _terms(dim: Dim) -> Counter[tuple[Unknown, ...]]:
    """The factor of each summand, by its unknowns."""
    terms, pending = Counter[tuple[Unknown, ...]](), [dim]
    while pending:
        factor, unknowns = _split(pending.pop())
        if len(unknowns) == 1 and unknowns[0].op == "Add":
            pending += (part * factor for part in unknowns[0].operands)
        else:
            terms[unknowns] += factor
    return terms


def _product(factor: int, unknowns: list[Unknown]) -> Dim:
    return Size(factor, tuple(sorted(unknowns, key=hash))) if factor and unknowns else factor


def _opaque(op: str, a: object, b: object) -> Size:
    return Size(1, (Unknown(op, (a, b)),))
