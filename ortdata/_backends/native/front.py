"""Runs a frozen front as a program of its own, on those rows of a batch that are not kept.

A row that is kept gives the bits that computing it again would. That rests on the kernels: with a
frozen weight, none rounds a row's result differently for the other rows, or for their number.
"""

from collections.abc import Callable, Hashable, Sequence
from hashlib import sha256

import numpy as np

from ortdata._backends.native.row_cache import Entry, RowCache
from ortdata._backends.program import BoundProgram, GraphFunction
from ortdata._backends.state import State
from ortdata._ir import Tensor
from ortdata._passes import Front
from ortdata._step import Built, Field, Signature
from ortdata.loader import Block

_AT_CUT = "ortdata:cut:"


class FrontRunner:
    """Cuts the graph at a front's marks, which become inputs, and gives those for each batch."""

    def __init__(
        self,
        front: Front,
        signature: Signature,
        load: Callable[[Built, Signature], BoundProgram],
        state: State,
        cache: RowCache,
    ) -> None:
        self._fields, self._state, self._cache = [each.name for each in signature], state, cache
        self._guards, key = front.marks[0].graph.guards, front.key
        self._step_axes = [part.step_axes for part in key.parts]
        shown = [*front.needed, *(part.value for part in key.parts)]
        shown += [] if key.lengths is None else [key.lengths]
        self._describe = GraphFunction({f"ortdata:key:{at}": x for at, x in enumerate(shown)})
        with front.marks[0].graph.reverting():
            masks = [Field(name, np.dtype(bool), ()) for name in _fed("needed", front.needed)]
            values = {f"ortdata:front:{at}": x for at, x in enumerate(front.values)}
            self._program = load(Built(values), (*signature, *masks))
        self._marks = _fed("kept", front.marks)

    def __call__(self, batch: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        described = self._describe(dict(zip(self._fields, batch, strict=False)))
        needed = described[: len(self._marks)]
        keys = [self._key(row, described[len(needed) :]) for row in range(len(batch[0]))]
        found = self._cache.find(keys, self._state.epochs)
        if missing := {key: row for row, key in enumerate(keys) if key not in found}:
            entries = self._computed([*batch[: len(self._fields)], *needed], [*missing.values()])
            computed = dict(zip(missing, entries, strict=False))
            self._cache.offer(computed)
            found |= computed
        parts = zip(self._marks, needed, zip(*map(found.get, keys), strict=True), strict=True)
        return {name: _spread(np.concatenate(rows), mask) for name, mask, rows in parts}

    def _key(self, row: int, arrays: Sequence[np.ndarray]) -> Hashable:
        digest = sha256()
        for x, step_axes in zip(arrays, self._step_axes, strict=False):
            own = x[row % len(x), ...]
            ends = (arrays[-1][row] if axis in step_axes else None for axis in range(own.ndim))
            own = np.ascontiguousarray(own[tuple(map(slice, ends))])
            digest.update(str(own.shape).encode())
            digest.update(own.data)
        return digest.digest()

    def _computed(self, arrays: Sequence[np.ndarray], rows: list[int]) -> list[Entry]:
        """The needed positions of these rows, and perhaps of more."""
        # A lone row's sums may be shared among threads, and a graph may be for many rows alone.
        for count in (max(len(rows), min(len(arrays[0]), 2)), len(arrays[0])):
            chosen = [x[np.resize(rows, count)] for x in arrays]
            if self._guards.hold_for(
                {n: x.shape for n, x in zip(self._fields, chosen, strict=False)}
            ):
                break
        (values,) = self._program.each(Block(tuple(chosen), [0], count))
        pairs = list(zip(values, chosen[len(self._fields) :], strict=True))
        return [[x[row][mask[row]] for x, mask in pairs] for row in range(len(rows))]


def is_cut(built: Built) -> bool:
    """Whether the graph is one of the two parts that a `FrontRunner` has made."""
    return any(x.name.startswith(_AT_CUT) for x in next(iter(built.outputs.values())).graph.inputs)


def _fed(label: str, tensors: Sequence[Tensor]) -> list[str]:
    """Make each tensor an input of its graph, and give their names."""
    names = [f"{_AT_CUT}{label}:{at}" for at in range(len(tensors))]
    for name, x in zip(names, tensors, strict=True):
        x.graph.inputs.append(given := x.graph.new_tensor((x.dtype, x.shape), name=name))
        x.graph.replace(x, given)
    return names


def _spread(values: np.ndarray, needed: np.ndarray) -> np.ndarray:
    """Each other position repeats a needed one, since zeros could give NaN in a norm."""
    if not len(values):
        return np.ones((*needed.shape, values.shape[1]), values.dtype)
    return values[needed.cumsum().reshape(needed.shape) - 1]
