"""Serves any stream of batch shapes with a few programs."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from ortdata._ir import ShapeError
from ortdata._runtime import SessionCache
from ortdata._step import Builder, Built, Field, Recipe, Signature, Specialiser

T = TypeVar("T")

_MAX_PROGRAMS = 12
# A length that suits most models, and above which none then needs another trace.
_SHORT = 2


class ProgramCache:
    """Builds and loads a graph for exact shapes, or with dynamic dimensions once those vary."""

    def __init__(self) -> None:
        self._programs: SessionCache[Any] = SessionCache(_MAX_PROGRAMS)
        self._specialisers: dict[tuple[Any, ...], Specialiser] = defaultdict(Specialiser)
        self._need_exact_shapes: set[Hashable] = set()
        # The smallest lengths that each graph with dynamic dimensions is known to suit.
        self._floors: dict[Hashable, list[list[Any]]] = defaultdict(list)

    def get(
        self,
        kind: str,
        builder: Builder,
        recipe: Recipe,
        exact: Signature,
        load: Callable[[Built, Signature], T],
    ) -> T:
        def program(signature: Signature) -> T:
            key = builder, signature
            return self._programs.get(key, lambda: load(builder(recipe, signature), signature))

        chosen = self._choose(kind, exact)
        if chosen != exact and (builder, chosen) not in self._need_exact_shapes:
            self._check_lengths(builder, recipe, chosen, exact)
            try:
                return program(chosen)
            except ShapeError:
                # Some operators leave even a rank unknown unless every length is known.
                self._need_exact_shapes.add((builder, chosen))
        return program(exact)

    def clear(self) -> None:
        self._programs.clear()

    def shapes_seen(self) -> list[Any]:
        """As JSON. Exact and dynamic graphs round differently, so resuming needs it."""
        return [
            [str(family[0]), [[name, dtype.name, list(shape)] for name, dtype, shape in signature]]
            for family, specialiser in self._specialisers.items()
            for signature in specialiser.seen
        ]

    def recall_shapes(self, seen: list[Any]) -> None:
        self._specialisers.clear()
        for kind, fields in seen:
            self._choose(kind, tuple(Field(n, np.dtype(t), tuple(dims)) for n, t, dims in fields))

    def _choose(self, kind: str, exact: Signature) -> Signature:
        family = (kind, *((field.name, field.dtype, len(field.shape)) for field in exact))
        return self._specialisers[family].choose(exact)

    def _check_lengths(
        self, builder: Builder, recipe: Recipe, general: Signature, exact: Signature
    ) -> None:
        """Trace a batch that is below all those that have passed once with its exact shape.

        Rules refuse a length that is too short, such as an image smaller than a window, only where
        they know it.
        """
        passed, lengths = self._floors[builder, general], _lengths(exact)
        if any(all(a <= b for a, b in zip(floor, lengths, strict=True)) for floor in passed):
            return
        if not passed:
            # A user's loss may fail in any way on lengths that its data never has.
            with suppress(Exception):
                builder(recipe, short := tuple(map(_shortened, general, exact)))
                passed.append(_lengths(short))
                return
        builder(recipe, exact)
        passed.append(lengths)


def _lengths(signature: Signature) -> list[Any]:
    return [length for field in signature for length in field.shape]


def _shortened(general: Field, exact: Field) -> Field:
    pairs: Any = zip(general.shape, exact.shape, strict=True)
    shape = tuple(min(length, _SHORT) if isinstance(dim, str) else length for dim, length in pairs)
    return exact._replace(shape=shape)
