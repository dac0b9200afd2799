"""Holds a graph with open lengths to the checks that exact shapes get."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from ortdata._step import Signature

# A length that suits most models, and above which none then needs another trace.
_SHORT = 2


class ShapeFloors:
    """The smallest batch shapes that each open graph is known to suit.

    Rules refuse a length that is too short, such as an image smaller than a window, only where
    they know it. So a batch below all those that have passed is traced once with its exact shape.
    """

    def __init__(self) -> None:
        self._passed: dict[Hashable, list[list[Any]]] = defaultdict(list)

    def check(
        self, key: Hashable, general: Signature, exact: Signature, trace: Callable[[Signature], Any]
    ) -> None:
        passed, lengths = self._passed[key], _lengths(exact)
        if any(all(a <= b for a, b in zip(floor, lengths, strict=True)) for floor in passed):
            return
        if not passed:
            # A user's loss may fail in any way on lengths that its data never has.
            with suppress(Exception):
                trace(short := _shortened(general, exact))
                passed.append(_lengths(short))
                return
        trace(exact)
        passed.append(lengths)


def _lengths(signature: Signature) -> list[Any]:
    return [length for field in signature for length in field.shape]


def _shortened(general: Signature, exact: Signature) -> Signature:
    def shape(loose: tuple[Any, ...], found: tuple[Any, ...]) -> tuple[int, ...]:
        pairs = zip(loose, found, strict=True)
        return tuple(min(n, _SHORT) if isinstance(dim, str) else n for dim, n in pairs)

    fields = zip(general, exact, strict=True)
    return tuple(own._replace(shape=shape(loose.shape, own.shape)) for loose, own in fields)
