"""Answers questions about dynamic dimensions from an example, and records what that assumes."""

from collections.abc import Callable, Mapping
from operator import add, eq, ge

from ortdata._ir.sizes import Dim, Size, Unknown

Comparison = Callable[[int, int], bool]
Shapes = Mapping[str, tuple[int, ...]]

_OPERATIONS: dict[str, Callable[[int, int], int | None]] = {
    "Add": add,
    "Max": max,
    "Div": lambda a, b: a // b if a >= 0 and b > 0 else None,
}


class GuardedName(str):
    """The name of an input's dynamic dimension. It brings its guards to the input's graph."""

    guards: "Guards"


class Guards:
    """A graph is right only for inputs that give the same answers as its example did.

    An answer is None where it is not certain and the example, the inputs' shapes, does not give it.
    """

    def __init__(self, example: Shapes | None = None) -> None:
        self._example = example
        self._answers: dict[tuple[Comparison, Size], bool] = {}

    def name(self, text: str) -> GuardedName:
        name = GuardedName(text)
        name.guards = self
        return name

    def differ(self, a: Dim, b: Dim) -> bool:
        """Whether the example refutes that two lengths are equal, as they are assumed to be."""
        return self._example is not None and a != b and self.equal(a, b) is False

    def at_least(self, a: Dim, b: Dim) -> bool | None:
        difference = a - b
        if isinstance(difference, Size) and difference.is_never_negative:
            return True
        return self._compared(ge, difference)

    def equal(self, a: Dim, b: Dim) -> bool | None:
        for size, other in ((a, b), (b, a)):
            is_negative = not isinstance(other, Size) and other < 0
            if is_negative and isinstance(size, Size) and size.is_never_negative:
                return False
        return self._compared(eq, a - b)

    def for_usual_rows(self, dim: Dim) -> int | None:
        """A length for the example's count of rows, if no more decides it. Nothing is assumed."""
        if isinstance(dim, Size) and any(x.operands[1] != 0 for x in dim.unknowns):
            return None
        return _value(dim, self._example or {})

    def hold_for(self, shapes: Shapes) -> bool:
        """Whether the graph is right for inputs of these shapes."""
        return all(
            (value := _value(size, shapes)) is not None and compare(value, 0) == answer
            for (compare, size), answer in self._answers.items()
        )

    def _compared(self, compare: Comparison, difference: Dim) -> bool | None:
        if not isinstance(difference, Size):
            return bool(compare(difference, 0))
        if self._example is None or (value := _value(difference, self._example)) is None:
            return None
        return self._answers.setdefault((compare, difference), bool(compare(value, 0)))


def _value(dim: Dim, shapes: Shapes) -> int | None:
    if not isinstance(dim, Size):
        return dim
    value = dim.factor
    for unknown in dim.unknowns:
        if (factor := _value_of(unknown, shapes)) is None:
            return None
        value *= factor
    return value


def _value_of(unknown: Unknown, shapes: Shapes) -> int | None:
    if unknown.op == "Shape":
        name, axis = unknown.operands
        return shapes[name][axis] if name in shapes else None
    a, b = (_value(operand, shapes) for operand in unknown.operands)
    return None if a is None or b is None else _OPERATIONS[unknown.op](a, b)
