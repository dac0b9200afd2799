"""The values of a chain, and the instruction that computes them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortdata._backends.native.buffers import Strided


@dataclass(eq=False)
class Step:
    op: str
    operands: list["Expression"]
    results: list["Expression"] = field(default_factory=list)


@dataclass(eq=False)
class Expression:
    """An element of a view, a number, or a step's result. Its operators make further terms."""

    origin: Strided | float | Step

    def __add__(self, other: "Expression | float") -> "Expression":
        return apply("Add", self, other)

    def __sub__(self, other: "Expression | float") -> "Expression":
        return apply("Sub", self, other)

    def __rsub__(self, other: float) -> "Expression":
        return apply("Sub", other, self)

    def __mul__(self, other: "Expression | float") -> "Expression":
        return apply("Mul", self, other)

    def __truediv__(self, other: "Expression | float") -> "Expression":
        return apply("Div", self, other)


def apply(op: str, *operands: Expression | float) -> Expression:
    return apply_for_several(op, 1, *operands)[0]


def apply_for_several(op: str, count: int, *operands: Expression | float) -> list[Expression]:
    step = Step(op, [x if isinstance(x, Expression) else Expression(float(x)) for x in operands])
    step.results = [Expression(step) for _ in range(count)]
    return step.results


class Chain:
    """Computes each term into its view, which may be one that the chain reads."""

    def __init__(self, dtype: np.dtype, stores: Sequence[tuple[Expression, Strided]]) -> None:
        self._dtype, self.outputs = dtype, [view for _, view in stores]
        # Stores come last, so an input that is stored as it is must be read before them.
        results = [x if isinstance(x.origin, Step) else apply("Identity", x) for x, _ in stores]
        steps = (
            _contracted(_steps_for(results), results) if dtype.kind == "f" else _steps_for(results)
        )
        leaves = [x.origin for step in steps for x in step.operands]
        self.inputs = list(dict.fromkeys(x for x in leaves if isinstance(x, Strided)))
        # By their text, which tells -0.0 from 0.0.
        self._constants = {repr(x): x for x in leaves if isinstance(x, float)}
        self._steps = self._allocated(*self._with_stores(steps, results))

    def arguments(self) -> list[Any]:
        listed: list[Any] = [self._dtype]
        for section in (self.inputs, self._constants.values(), self.outputs):
            listed += [len(section), *section]
        return [*listed, len(self._steps), *(word for step in self._steps for word in step)]

    def _with_stores(
        self, steps: list[Step], results: list[Expression]
    ) -> tuple[list[Step], dict[Expression, int]]:
        """A step writes straight to an output, unless a later one still reads what was there."""
        place: dict[object, int] = {step: index for index, step in enumerate(steps)}
        read_at = {x.origin: index for index, step in enumerate(steps) for x in step.operands}
        outputs: dict[Expression, int] = {}
        for index, (term, view) in enumerate(zip(results, self.outputs, strict=True)):
            last_read = max((at for x, at in read_at.items() if _overlap(x, view)), default=0)
            if term in outputs or place[term.origin] < last_read:
                term = apply("Identity", term)
                assert isinstance(term.origin, Step)
                steps.append(term.origin)
            outputs[term] = index
        return steps, outputs

    def _allocated(self, steps: list[Step], outputs: Mapping[Expression, int]) -> list[list[Any]]:
        """Each step with its slots. A slot is used again once its value is no longer read."""
        leaves = {key: slot for slot, key in enumerate([*self.inputs, *self._constants])}
        slots = {term: len(leaves) + index for term, index in outputs.items()}
        reads_left = Counter(x for step in steps for x in step.operands)
        free, count, listed = list[int](), len(leaves) + len(outputs), []
        for step in steps:
            for x in step.operands:
                if not isinstance(x.origin, Step):
                    slots[x] = leaves[x.origin if isinstance(x.origin, Strided) else repr(x.origin)]
                reads_left[x] -= 1
                if isinstance(x.origin, Step) and not reads_left[x] and x not in outputs:
                    free.append(slots[x])
            for x in (x for x in step.results if x not in outputs):
                slots[x], count = (free.pop(), count) if free else (count, count + 1)
            listed.append([step.op, *(slots[x] for x in (*step.operands, *step.results))])
        return listed


def _overlap(origin: object, view: Strided) -> bool:
    return isinstance(origin, Strided) and origin.buffer is view.buffer


def _steps_for(results: Sequence[Expression]) -> list[Step]:
    """Each after those that it reads."""
    ordered: dict[Step, None] = {}
    pending = [x.origin for x in reversed(results) if isinstance(x.origin, Step)]
    while pending:
        origins = (x.origin for x in reversed(pending[-1].operands))
        if missing := [x for x in origins if isinstance(x, Step) and x not in ordered]:
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def _are_same(a: Expression, b: Expression) -> bool:
    """One step may have several results, so its terms are not told by their origin."""
    return a is b or (isinstance(a.origin, Strided) and a.origin == b.origin)


def _contracted(steps: list[Step], results: Sequence[Expression]) -> list[Step]:
    """With a product that is only added, and a square, each as one operation."""
    reads = Counter([*results, *(x for step in steps for x in step.operands)])
    for step in steps:
        if step.op == "Mul" and _are_same(*step.operands):
            step.op, step.operands = "Square", step.operands[:1]
        for x, other in (step.operands, step.operands[::-1]) if step.op == "Add" else ():
            if isinstance(x.origin, Step) and x.origin.op == "Mul" and reads[x] == 1:
                step.op, step.operands = "MulAdd", [*x.origin.operands, other]
                break
    return _steps_for(results)
