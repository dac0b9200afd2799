"""Refuses indices out of range on the host. CUDA's kernels give zeros for them, or read on."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ortdata._backends import serialize
from ortdata._ir import ShapeError
from ortdata._runtime import Session, SessionCache
from ortdata._step import Field, Recipe, Signature, Specialiser, lookups
from ortdata.loader import Batching, HostStorage, Rows

_MAX_PROBES = 8


class IndexCheck:
    """Computes the indices that follow from the data alone, before any step reads it."""

    def __init__(self) -> None:
        self._probes: SessionCache[_Probe] = SessionCache(_MAX_PROBES)
        self._specialisers: dict[Any, Specialiser] = defaultdict(Specialiser)

    def check(
        self, recipe: Recipe, outputs: Sequence[str], source: Rows, names: Sequence[str], rows: int
    ) -> None:
        """In batches of so many rows, for the graph that gives these outputs of the model."""
        if not (rows := min(rows, len(source))):
            return
        pairs = zip(names, source.arrays, strict=False)
        exact = tuple(Field(name, x.dtype, (rows, *x.shape[1:])) for name, x in pairs)
        family = (*outputs, *((field.name, field.dtype, len(field.shape)) for field in exact))
        for signature in self._specialisers[family].choose(exact), exact:
            # The program reports shapes that do not fit.
            with suppress(ShapeError):
                make = partial(_Probe, recipe, signature, outputs)
                self._probes.get((family, signature), make).check(source, rows)
                return


class _Probe:
    def __init__(self, recipe: Recipe, signature: Signature, outputs: Sequence[str]) -> None:
        sites = lookups(recipe, signature, outputs)
        self._operators = [site[0] for site in sites]
        if sites:
            tensors = (x for site in sites for x in site[1:])
            model = serialize({f"ortdata:found:{k}": x for k, x in enumerate(tensors)}).model
            read = {port.name for port in model.graph.input}
            self._fed = {at: field.name for at, field in enumerate(signature) if field.name in read}
            self._session = Session(model.SerializeToString(), threads=1)

    def check(self, source: Rows, rows: int) -> None:
        if not self._operators:
            return
        ranges = Batching(rows, "overlap", None).ranges(len(source))
        storage = HostStorage(tuple(source.arrays[at] for at in self._fed))
        for arrays, starts, _ in storage.blocks(ranges, None):
            for start in starts:
                batch = (x[start : start + rows] for x in arrays)
                found = self._session.run(dict(zip(self._fed.values(), batch, strict=True)))
                for site in zip(self._operators, found[::3], found[1::3], found[2::3], strict=True):
                    _require_within(*site, range(start, start + rows))


def _require_within(
    operator: str, indices: np.ndarray, least: np.ndarray, most: np.ndarray, rows: range
) -> None:
    if (wrong := (indices < least) | (indices > most)).any():
        index, low, high = (
            np.broadcast_to(x, wrong.shape)[wrong][0] for x in (indices, least, most)
        )
        raise ValueError(
            f"An index is out of data bounds: rows {rows[0]} to {rows[-1]} of X give the model's "
            f"{operator} the index {index}, but it takes {low} to {high}."
        )
