"""Serves any stream of batch shapes with a few programs."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortdata._ir import Guards, ShapeError, collecting_later
from ortdata._runtime import SessionCache
from ortdata._step import (
    Builder,
    Built,
    Field,
    Recipe,
    Signature,
    Specialiser,
    dynamic_axes,
    has_windows,
)

Load = Callable[[Built, Signature], Any]

_MAX_PROGRAMS = 12
# A length that suits most models, and above which none then needs another trace.
_SHORT = 2


@dataclass(eq=False)
class _Variant:
    """A graph with dynamic dimensions, for the batches whose shapes pass its guards."""

    guards: Guards
    # Some operators leave even a rank unknown unless every length is known.
    needs_exact_shapes: bool = False


class ProgramCache:
    """Builds and loads a graph for exact shapes, or with dynamic dimensions.

    Which graph serves a batch depends on `shapes_seen` and that batch alone.
    """

    def __init__(self) -> None:
        self._programs: SessionCache[Any] = SessionCache(_MAX_PROGRAMS)
        self._seen: dict[tuple[Any, ...], list[Signature]] = defaultdict(list)
        self._specialisers: dict[tuple[Any, ...], Specialiser] = {}
        self._variants: dict[Hashable, list[_Variant]] = defaultdict(list)
        # The smallest lengths that each graph with dynamic dimensions is known to suit.
        self._floors: dict[Hashable, list[list[Any]]] = defaultdict(list)
        # The latest request and its program. Choosing again takes as long as a small model's run.
        self._latest: tuple[object, Any] = None, None

    def get(self, kind: str, builder: Builder, recipe: Recipe, exact: Signature, load: Load) -> Any:
        request = os.getpid(), kind, builder, exact
        if request != self._latest[0]:
            # Even a search that fails may change which graph serves the latest batch.
            self._latest = None, None
            self._latest = request, self._find(kind, builder, recipe, exact, load)
        return self._latest[1]

    def _find(
        self, kind: str, builder: Builder, recipe: Recipe, exact: Signature, load: Load
    ) -> Any:
        def program(signature: Signature, guards: Guards | None = None) -> Any:
            def make() -> Any:
                with collecting_later():
                    return load(builder(recipe, _guarded(signature, guards)), signature)

            return self._programs.get((builder, signature, guards), make)

        chosen = self._choose(kind, recipe, exact)
        if chosen != exact:
            variants = self._variants[builder, chosen]
            shapes: dict[str, Any] = {field.name: field.shape for field in exact}
            known = next((each for each in variants if each.guards.hold_for(shapes)), None)
            variant = known or _Variant(Guards(shapes))
            found = None
            if not variant.needs_exact_shapes:
                self._check_lengths(builder, recipe, chosen, exact)
                with suppress(ShapeError):
                    found = program(chosen, variant.guards)
            variant.needs_exact_shapes = found is None
            found = program(exact) if found is None else found
            # Only now, as a trace that ends in any other error has not met all its guards.
            variants += [] if known else [variant]
            return found
        return program(exact)

    def clear(self) -> None:
        self._latest = None, None
        self._programs.clear()
        self._variants.clear()

    def shapes_seen(self) -> list[Any]:
        """As JSON. Exact and dynamic graphs round differently, so resuming needs it."""
        return [
            [str(family[0]), [[name, dtype.name, list(shape)] for name, dtype, shape in signature]]
            for family, seen in self._seen.items()
            for signature in seen
        ]

    def recall_shapes(self, seen: list[Any]) -> None:
        self._latest = None, None
        self._seen.clear()
        self._specialisers.clear()
        for kind, fields in seen:
            exact = tuple(Field(n, np.dtype(t), tuple(dims)) for n, t, dims in fields)
            self._seen[_family(kind, exact)].append(exact)

    def _choose(self, kind: str, recipe: Recipe, exact: Signature) -> Signature:
        if (family := _family(kind, exact)) not in self._specialisers:
            seen = self._seen[family]
            first = seen[0] if seen else exact
            axes = dynamic_axes(recipe.objective.model, first) if recipe.skips_work else set()
            self._specialisers[family] = Specialiser(seen, axes)
        return self._specialisers[family].choose(exact)

    def _check_lengths(
        self, builder: Builder, recipe: Recipe, general: Signature, exact: Signature
    ) -> None:
        """Trace a batch that is below all those that have passed once with its exact shape.

        Rules refuse a length that is too short, such as an image smaller than a window, only where
        they know it.
        """
        passed, lengths = self._floors[builder, general], _lengths(exact)
        if not passed and not _has_dynamic_windows(recipe, general):
            # The rules that need several rows have guards for that.
            dims = (dim for field in general for dim in (1, *field.shape[1:]))
            passed.append([_SHORT if isinstance(dim, str) else dim for dim in dims])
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


def _family(kind: str, exact: Signature) -> tuple[Any, ...]:
    return kind, *((field.name, field.dtype, len(field.shape)) for field in exact)


def _guarded(signature: Signature, guards: Guards | None) -> Signature:
    def named(dim: int | str) -> int | str:
        return guards.name(dim) if guards and isinstance(dim, str) else dim

    return tuple(field._replace(shape=tuple(map(named, field.shape))) for field in signature)


def _has_dynamic_windows(recipe: Recipe, general: Signature) -> bool:
    is_dynamic = any(isinstance(dim, str) for field in general for dim in field.shape[1:])
    return is_dynamic and has_windows(recipe.objective.model)


def _lengths(signature: Signature) -> list[Any]:
    return [length for field in signature for length in field.shape]


def _shortened(general: Field, exact: Field) -> Field:
    pairs: Any = zip(general.shape, exact.shape, strict=True)
    shape = tuple(min(length, _SHORT) if isinstance(dim, str) else length for dim, length in pairs)
    return exact._replace(shape=shape)
