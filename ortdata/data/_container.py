"""A nested mapping of arrays."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import optree

from ortdata._excerpts import quote, shorten
from ortdata._formats import CONTAINER_PICKLE
from ortdata.data._sources import hdf5_files
from ortdata.loader import unmasked

NAMESPACE = "ortdata"


class Container(MutableMapping[str, Any]):
    """A nested mapping of arrays, which are indexed, shuffled and joined as one.

    An entry is reached by key (``c["a"]``), by attribute (``c.a``) or by chain (``c["a/b"]``).
    Any other index selects rows of every entry. A list is an entry whose rows are its items,
    so that they may differ in shape. Methods return new containers.

    It is an optree node in the namespace ``"ortdata"``.

    Parameters
    ----------
    entries : mapping or iterable of pairs, optional
        Keys are strings. Nested mappings become containers.
    **named
        Further entries.

    Examples
    --------
    >>> c = Container(x={"image": np.zeros((4, 8, 8))}, y=np.arange(4))
    >>> c[1:3]["x/image"].shape
    (2, 8, 8)
    """

    __module__ = "ortdata.data"
    __slots__ = ("_entries",)
    _entries: dict[str, Any]

    def __init__(
        self, entries: Mapping[str, Any] | Iterable[tuple[str, Any]] = (), /, **named: Any
    ) -> None:
        _set_entries(self, {})
        for key, value in dict(entries, **named).items():
            self._entries[_checked_key(key)] = _as_entry(value)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return self.map(lambda value, chain: _select_rows(value, key, chain))
        if key in self._entries:
            return self._entries[key]
        owner, name = self._locate(key)
        return owner._entries[name]

    def __setitem__(self, key: str, value: Any) -> None:
        if _checked_key(key) in self:
            owner, name = self._locate(key)
            owner._entries[name] = _as_entry(value)
        elif "/" in key:
            head, rest = key.split("/", 1)
            branch = self._entries.setdefault(head, Container())
            if not isinstance(branch, Container):
                raise KeyError(f"{key!r} cannot be set, since {head!r} is an entry, not a branch.")
            branch[rest] = value
        else:
            self._entries[key] = _as_entry(value)

    def __delitem__(self, key: str) -> None:
        owner, name = self._locate(key)
        del owner._entries[name]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._find(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __getattr__(self, name: str) -> Any:
        if name == "_entries":
            raise AttributeError(name)
        if name not in self._entries:
            raise AttributeError(f"No key {quote(name)}. The keys are {shorten([*self])}.")
        return self._entries[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(Container, name):
            raise AttributeError(f"{name!r} belongs to Container. Set the entry as c[{name!r}].")
        self[name] = value

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *filter(str.isidentifier, self._entries)]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        return set(self) == set(other) and all(_equal(self[key], other[key]) for key in self)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": CONTAINER_PICKLE.version, "entries": self._entries}

    def __setstate__(self, state: dict[str, Any]) -> None:
        CONTAINER_PICKLE.check(state["version"], "This pickled Container")
        _set_entries(self, dict(state["entries"]))

    def __repr__(self) -> str:
        return "\n".join(["Container(", *self._lines("  "), ")"]) if self else "Container()"

    @property
    def shape(self) -> "Container":
        """Each entry's shape, with None for an axis along which a list's items differ."""
        return self.map(lambda value, _: _shape(value))

    @property
    def dtype(self) -> "Container":
        """Each entry's dtype."""
        return self.map(lambda value, _: _dtype(value))

    @property
    def n_rows(self) -> int:
        """The number of rows, on which all entries must agree."""
        return count_rows(self.flat())

    def flat(self) -> Iterator[tuple[str, Any]]:
        """Iterate over ``(chain, entry)``, depth first."""
        paths, values, _ = self._flatten()
        return zip(map("/".join, paths), values, strict=True)

    def to_dict(self) -> dict[str, Any]:
        """The same entries in nested plain dicts."""
        return {k: v.to_dict() if isinstance(v, Container) else v for k, v in self.items()}

    def map(self, function: Callable[[Any, str], Any]) -> "Container":
        """Replace each entry with ``function(entry, chain)``."""
        paths, values, structure = self._flatten()
        pairs = zip(values, map("/".join, paths), strict=True)
        return structure.unflatten([_as_entry(function(*pair)) for pair in pairs])

    def shuffle(self, seed: int | None = None) -> "Container":
        """Put the rows of every entry in one random order."""
        return self[np.random.RandomState(seed).permutation(self.n_rows)]

    def expand_dims(self, axis: int) -> "Container":
        """Give every entry a new axis of length one."""
        return self.map(lambda value, chain: np.expand_dims(_keeping_mask(value, chain), axis))

    def prune(self, *chains: str, empty: bool = False) -> "Container":
        """Leave out entries or branches.

        Parameters
        ----------
        *chains : str
            What to leave out. One that is not there raises ``KeyError``.
        empty : bool, default False
            Also leave out every branch that holds no entry.
        """
        pruned = self.map(lambda value, _: value)
        for owner, name in [pruned._locate(chain) for chain in chains]:
            owner._entries.pop(name, None)
        return pruned._without_empty_branches() if empty else pruned

    def to_random(self, seed: int | None = None) -> "Container":
        """Random entries of the same shapes and dtypes, to try a model on.

        Floats are uniform in [0, 1), integers lie in the range of the values they replace,
        and anything else is sampled from those values.
        """
        rng = np.random.default_rng(seed)
        return self.map(lambda value, chain: _random_like(unmasked(value, quote(chain)), rng))

    def unstack(self, axis: int = 0) -> list["Container"]:
        """One container for each index along `axis`."""
        moved = self
        if axis:
            moved = self.map(lambda value, chain: np.moveaxis(_keeping_mask(value, chain), axis, 0))
        return [moved[row] for row in range(moved.n_rows)]

    @staticmethod
    def stack(containers: Sequence[Mapping[str, Any]], axis: int = 0) -> "Container":
        """Join containers with the same keys along a new axis."""
        return _combine(containers, lambda values: np.stack(unmasked(values, "it"), axis))

    @staticmethod
    def concat(containers: Sequence[Mapping[str, Any]], axis: int = 0) -> "Container":
        """Join containers with the same keys along an axis that they have."""

        def join(values: list[Any]) -> Any:
            if axis == 0 and any(isinstance(value, list) for value in values):
                return [row for value in values for row in value]
            return np.concatenate(unmasked(values, "it"), axis)

        return _combine(containers, join)

    def to_hdf5(self, path: str | os.PathLike[str], *, at: int | str | None = None) -> None:
        """Write the rows to an HDF5 file, with a group for each branch.

        Parameters
        ----------
        path : path
        at : int or "end", optional
            The row of the file at which to write, growing the file as needed. By default the
            whole file is replaced. Either way the change is atomic.
        """
        hdf5_files.write(path, dict(self.flat()), self.n_rows, at)

    @staticmethod
    def from_hdf5(path: str | os.PathLike[str], rows: slice = slice(None)) -> "Container":
        """Read an HDF5 file, or only a slice of its rows."""
        return from_chains(hdf5_files.read(path, rows).items())

    @staticmethod
    def hdf5_size(path: str | os.PathLike[str]) -> tuple[int, int]:
        """An HDF5 file's ``(rows, bytes in memory)``, without reading its arrays."""
        return hdf5_files.size(path)

    @staticmethod
    def shuffle_hdf5(
        path: str | os.PathLike[str], seed: int | None = None, *, max_bytes: int = 64 * 2**20
    ) -> None:
        """Shuffle the rows of an HDF5 file, as `shuffle` would with this seed.

        A shuffled copy is written beside the file and then takes its place, so an interruption
        leaves the file as it was.

        Parameters
        ----------
        path : path
        seed : int, optional
        max_bytes : int, default 64 MiB
            About how much of the data is in memory at a time. The order adds 16 bytes a row.
        """
        hdf5_files.shuffle(path, seed, max_bytes)

    def _flatten(self) -> tuple[list[Any], list[Any], Any]:
        tree: Any = self
        return optree.tree_flatten_with_path(
            tree, lambda node: not isinstance(node, Container), namespace=NAMESPACE
        )

    def _find(self, chain: str) -> tuple["Container", str] | None:
        # A key may itself hold a slash, as the column "km/h" does.
        if chain in self._entries:
            return self, chain
        for key, branch in self._entries.items():
            leads_there = isinstance(branch, Container) and chain.startswith(f"{key}/")
            if leads_there and (found := branch._find(chain[len(key) + 1 :])):
                return found
        return None

    def _locate(self, chain: str) -> tuple["Container", str]:
        if found := self._find(chain):
            return found
        keys = shorten([name for name, _ in self.flat()])
        raise KeyError(f"No key {quote(chain)}. The keys are {keys}.")

    def _without_empty_branches(self) -> "Container":
        return Container(
            (key, value._without_empty_branches() if isinstance(value, Container) else value)
            for key, value in self.items()
            if not isinstance(value, Container) or any(value.flat())
        )

    def _lines(self, indent: str) -> Iterator[str]:
        for key, value in self.items():
            if isinstance(value, Container):
                yield f"{indent}{key}:"
                yield from value._lines(indent + "  ")
            else:
                yield f"{indent}{key}: {_summary(value)}"


_set_entries = vars(Container)["_entries"].__set__


def _unflatten(keys: Any, values: Iterable[Any]) -> Container:
    container = Container.__new__(Container)
    _set_entries(container, dict(zip(keys, values, strict=False)))
    return container


def _flatten_one_level(container: Any) -> Any:
    keys = tuple(container._entries)
    return container._entries.values(), keys, keys


_node_type: Any = Container
optree.register_pytree_node(
    _node_type,
    _flatten_one_level,
    _unflatten,
    path_entry_type=optree.MappingEntry,
    namespace=NAMESPACE,
)


def from_chains(pairs: Iterable[tuple[str, Any]]) -> Container:
    """The inverse of `Container.flat`."""
    container = Container()
    container.update(pairs)
    return container


def set_beside(container: Container, chain: str, suffix: str, value: Any) -> None:
    """Add an entry to the branch of another, under its key and a suffix."""
    owner, key = container._locate(chain)
    owner._entries[key + suffix] = value


def count_rows(entries: Iterable[tuple[str, Any]]) -> int:
    counts = {}
    for chain, value in entries:
        if not isinstance(value, list) and np.ndim(value) == 0:
            raise ValueError(f"{chain!r} is a single value, but needs an axis of rows.")
        counts[chain] = len(value)
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"All entries need the same number of rows, but they have {shorten(counts)}."
        )
    return next(iter(counts.values()), 0)


def _checked_key(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"A Container's keys are strings, but {key!r:.80} is {type(key).__name__}.")
    return key


def _as_entry(value: Any) -> Any:
    is_plain_mapping = isinstance(value, Mapping) and not isinstance(value, Container)
    return Container(value) if is_plain_mapping else value


def _keeping_mask(value: Any, chain: str) -> Any:
    """Refuse a list with masked values. numpy keeps only an array's own mask."""
    return value if isinstance(value, np.ndarray) else unmasked(value, quote(chain))


def _select_rows(value: Any, index: Any, chain: str) -> Any:
    if not isinstance(value, list):
        if np.ndim(value) == 0:
            raise IndexError(f"{chain!r} is a single value, and has no rows to index.")
        return value[index]
    if isinstance(index, int | np.integer | slice):
        return value[index]
    return [value[row] for row in np.arange(len(value))[index]]


def _combine(containers: Sequence[Mapping[str, Any]], join: Callable[[list], Any]) -> Container:
    if not containers:
        raise ValueError("There are no containers to join; give at least one.")
    flats = [dict(Container(container).flat()) for container in containers]
    for position, flat in enumerate(flats):
        if flat.keys() != flats[0].keys():
            raise ValueError(
                f"Container {position} has the keys {shorten([*flat])}, but the first has "
                f"{shorten([*flats[0]])}. They must be the same."
            )

    def join_entry(_: Any, chain: str) -> Any:
        try:
            return join([flat[chain] for flat in flats])
        except ValueError as error:
            raise ValueError(f"{chain!r} cannot be joined: {error}") from error

    return Container(containers[0]).map(join_entry)


def _equal(left: Any, right: Any) -> bool:
    if isinstance(left, Mapping) or isinstance(right, Mapping):
        return isinstance(left, Mapping) and isinstance(right, Mapping) and left == right
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(_equal, left, right))
    return np.array_equal(left, right)


def _shape(value: Any) -> tuple[int | None, ...]:
    if not isinstance(value, list):
        return np.shape(value)
    axes = zip(*map(_shape, value), strict=False)
    return (len(value), *(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes))


def _dtype(value: Any) -> np.dtype:
    if isinstance(value, list) and value:
        return np.result_type(*set(map(_dtype, value)))
    return np.asarray(value).dtype


def _random_like(value: Any, rng: np.random.Generator) -> Any:
    if isinstance(value, list):
        return [_random_like(item, rng) for item in value]
    array = np.asarray(value)
    if array.size == 0 or array.dtype.kind in "fc":
        return rng.random(array.shape).astype(array.dtype)
    if array.dtype.kind in "iu":
        return rng.integers(array.min(), array.max(), array.shape, array.dtype, endpoint=True)
    return (
        rng.random(array.shape) < 0.5
        if array.dtype == bool
        else rng.choice(array.ravel(), array.shape)
    )


def _summary(value: Any) -> str:
    if isinstance(value, list):
        return f"list {_shape(value)}"
    if isinstance(value, np.ndarray):
        values = " ".join(np.array2string(value, precision=4).split()) if value.size <= 8 else ""
        return f"{value.dtype} {value.shape} {values}".rstrip()
    return str(value) if isinstance(value, np.number | np.bool_ | np.dtype) else repr(value)
