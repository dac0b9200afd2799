"""Refuses indices out of range on the host. CUDA's kernels give zeros for them, or read on."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ortdata._backends.program import GraphFunction
from ortdata._backends.program_cache import ProgramCache
from ortdata._ir import ShapeError
from ortdata._step import Built, GraphKind, Recipe, Signature, lookup_graph
from ortdata.loader import Batching, HostStorage, Rows


class IndexCheck:
    """Computes the indices that follow from the data alone, before any step reads it."""

    def __init__(self) -> None:
        self._probes = ProgramCache()

    def check(self, recipe: Recipe, kind: GraphKind, data: Rows, signature: Signature) -> None:
        """In batches of as many rows as the signature has, for this kind of graph."""
        if not (rows := min(int(signature[0].shape[0]), len(data))):
            return
        exact = tuple(field._replace(shape=(rows, *field.shape[1:])) for field in signature)
        builder = _of_prediction if kind is GraphKind.PREDICTION else _of_loss
        # The program reports shapes that do not fit.
        with suppress(ShapeError):
            self._probes.get(kind, builder, recipe, exact, _Probe).check(data, rows)


def _of_prediction(recipe: Recipe, signature: Signature) -> Built:
    return lookup_graph(recipe, signature, [recipe.objective.output])


def _of_loss(recipe: Recipe, signature: Signature) -> Built:
    return lookup_graph(recipe, signature, recipe.objective.scored_outputs)


class _Probe:
    def __init__(self, built: Built, signature: Signature) -> None:
        self._sites = [name.partition(" ")[2] for name in built.outputs][::3]
        if self._sites:
            self._lookups = GraphFunction(built.outputs)
            fields = enumerate(field.name for field in signature)
            self._fed = {at: name for at, name in fields if name in self._lookups.inputs}

    def check(self, data: Rows, rows: int) -> None:
        if not self._sites:
            return
        ranges = Batching(rows, "overlap", None).ranges(len(data))
        storage = HostStorage(tuple(data.arrays[at] for at in self._fed))
        for arrays, starts, _ in storage.blocks(ranges, None):
            for start in starts:
                batch = (x[start : start + rows] for x in arrays)
                found = self._lookups(dict(zip(self._fed.values(), batch, strict=True)))
                for at, site in enumerate(self._sites):
                    _require_within(site, found[3 * at : 3 * at + 3], range(start, start + rows))


def _require_within(site: str, found: Sequence[np.ndarray], rows: range) -> None:
    indices, least, most = found
    if (wrong := (indices < least) | (indices > most)).any():
        index, low, high = (np.broadcast_to(x, wrong.shape)[wrong][0] for x in found)
        raise ValueError(
            f"An index is out of data bounds: rows {rows[0]} to {rows[-1]} of X give {site} the "
            f"index {index}, but it takes {low} to {high}."
        )
