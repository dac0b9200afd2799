"""Stages that change elements and leave their order alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from ortdata.data import _trees
from ortdata.data._container import Container
from ortdata.data._stage import Stage, Transform, next_chunk_size
from ortdata.data._trees import Tree

Keys = str | Sequence[str] | Mapping[str, str]


class Map(Transform, kind="map"):
    """With a seed, the function also gets a generator that depends only on the element's place."""

    def __init__(self, parent: Stage, function: Callable[..., Any], seed: int | None) -> None:
        if not callable(function):
            raise TypeError(f"The function to map is {function!r}, which cannot be called.")
        super().__init__(parent)
        self.function, self.seed = function, seed
        self.is_random = seed is not None
        self.varies |= self.is_random

    def get(self, index: int, epoch: int) -> Tree:
        return self._apply(self.parent.get(index, epoch), index, epoch)

    def read(self, indices: np.ndarray, epoch: int) -> Tree:
        pairs = zip(_trees.unstack(self.parent.read(indices, epoch)), indices.tolist(), strict=True)
        return _trees.stack([self._apply(element, index, epoch) for element, index in pairs])

    def chunks(self, epoch: int) -> Iterator[Tree]:
        # Cut anew, since the function may turn a path into an image.
        elements = (row for block in self.parent.chunks(epoch) for row in _trees.unstack(block))
        results = (self._apply(element, index, epoch) for index, element in enumerate(elements))
        size = 1
        while group := list(islice(results, size)):
            block = _trees.stack(group)
            size = next_chunk_size(block, size)
            yield block

    def describe(self) -> str:
        return self.parent.describe() + ("" if self.seed is None else ".random_map()")

    def _apply(self, element: Tree, index: int, epoch: int) -> Tree:
        rng = () if self.seed is None else (_generator(self.seed, epoch, index),)
        try:
            result = self.function(element, *rng)
        except StopIteration as error:
            raise RuntimeError("The mapped function raised StopIteration.") from error
        except Exception as error:
            error.add_note(f"Raised by the mapped function, on element {index} of its input.")
            raise
        if result is None:
            raise TypeError("The mapped function returned None, but must return the new element.")
        return _trees.as_tree(result)


def _generator(seed: int, epoch: int, index: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(index % 2**64, epoch)))


class Supervised(Transform, kind="supervised"):
    """Picks `(X, y)` or `(X, y, weight)` out of Containers."""

    def __init__(self, parent: Stage, x: Keys, y: Keys | None, weight: str | None) -> None:
        if y is None and weight is not None:
            raise ValueError(f"weight is {weight!r}, but there is no y for it to weigh.")
        super().__init__(parent)
        self.x = _check_keys(x, "x")
        self.y = None if y is None else _check_keys(y, "y")
        self.weight = None if weight is None else _check_keys(weight, "weight")
        self.picks = [keys for keys in (self.x, self.y, self.weight) if keys is not None]

    def get(self, index: int, epoch: int) -> Tree:
        return self._select(self.parent.get(index, epoch))

    def read(self, indices: np.ndarray, epoch: int) -> Tree:
        return self._select(self.parent.read(indices, epoch))

    def chunks(self, epoch: int) -> Iterator[Tree]:
        return map(self._select, self.parent.chunks(epoch))

    def whole(self, epoch: int) -> Tree:
        return self._select(self.parent.whole(epoch))

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray | None:
        return self.parent.sizes(indices, epoch)

    def _select(self, tree: Tree) -> Tree:
        if type(tree) is not Container:
            raise TypeError(
                f"x and y name keys, but the elements are of type {type(tree).__name__}. "
                "Make it from a dict of arrays."
            )
        picked = [
            tree[keys]
            if isinstance(keys, str)
            else Container({n: tree[k] for n, k in keys.items()})
            for keys in self.picks
        ]
        return tuple(picked) if len(picked) > 1 else picked[0]


def _check_keys(keys: Any, argument: str) -> str | dict[str, str]:
    if isinstance(keys, str):
        return keys
    values = keys.values() if isinstance(keys, Mapping) else keys
    listed = list(values) if np.iterable(values) else []
    if not listed or not all(isinstance(key, str) for key in listed):
        raise TypeError(
            f"{argument} must be a key, a list of keys or a mapping from input name to key, "
            f"but is {keys!r}."
        )
    return dict(keys) if isinstance(keys, Mapping) else {key: key for key in listed}


class WithIds(Transform, kind="with_ids"):
    """Adds a key that holds each row's number in its source."""

    def __init__(self, parent: Stage, key: str) -> None:
        super().__init__(parent)
        self.key = key

    def get(self, index: int, epoch: int) -> Tree:
        return self._add(self.parent.get(index, epoch), self.ids(np.array([index]), epoch)[0])

    def read(self, indices: np.ndarray, epoch: int) -> Tree:
        return self._add(self.parent.read(indices, epoch), self.ids(indices, epoch))

    def _add(self, tree: Tree, ids: Any) -> Tree:
        if any(np.any(row < 0) for row in (ids if isinstance(ids, list) else [ids])):
            raise ValueError(
                "These rows have no ids, since a map changed how many there were in a batch. "
                "Put with_ids() before that map."
            )
        container = as_container(tree, "with_ids()")
        if self.key in container:
            raise ValueError(f"The elements have a key {self.key!r}. Pass with_ids another key.")
        return Container({**container, self.key: ids})


def as_container(tree: Tree, method: str) -> Container:
    """Somewhere to add keys: a bare array goes under "data"."""
    if isinstance(tree, tuple):
        raise TypeError(
            f"{method} adds a key, but the elements are tuples. Call it while they are Containers."
        )
    return tree if isinstance(tree, Container) else Container(data=tree)
