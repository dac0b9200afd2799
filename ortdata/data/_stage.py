"""The stages that a Dataset is made of, and the base class of its sources."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from graphlib import TopologicalSorter
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import numpy as np

from ortdata.data import _trees
from ortdata.data._trees import Column, Tree

T = TypeVar("T")

CHUNK_BYTES = 8 * 2**20
CHUNK_ROWS = 2**16
_TABLE_BYTES = 32 * 2**20
_TABLE_COUNT = 256
# How many stages may call one another on one thread's stack.
_MAX_DEPTH = 50


class computed_once(Generic[T]):
    """Like `cached_property`, without the one lock that all instances share in Python 3.11."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))

    if TYPE_CHECKING:

        def __set__(self, instance: Any, value: T) -> None: ...


class IdLayout(NamedTuple):
    """How row ids fall into files, and into runs of consecutive frames."""

    n_ids: int
    file_starts: np.ndarray
    run_starts: np.ndarray | None = None


# Each class of stage, by the name that a pickle has for it.
KINDS: dict[str, type["Stage"]] = {}


class Stage:
    """A length, and a pure map from an array of indices and an epoch to a block of elements.

    A subclass states its `kind`, and keeps each parameter of its constructor in an attribute of
    that name. Both are stored in pickles, so they never change.
    """

    kind: ClassVar[str | None] = None
    parents: tuple["Stage", ...] = ()
    # The most stages that lie between this one and a source or a Relay.
    depth = 0
    endless = False
    batch_depth = 0
    # Whether the order of the rows changes from one epoch to the next, and whether anything does.
    reorders = False
    varies = False
    # Whether the order rests on a seed that nobody gave, and so differs between processes.
    unseeded = False
    # Whether it has a `seed` among its arguments that a checkpoint holds and restores.
    is_random = False

    def __init_subclass__(cls, kind: str | None = None) -> None:
        cls.kind = kind
        if kind:
            KINDS[kind] = cls

    @classmethod
    def restore(cls, *inputs: Any, **arguments: Any) -> "Stage":
        """The stage that has these `inputs` and `arguments()`."""
        return cls(*inputs, **arguments)

    @property
    def inputs(self) -> tuple["Stage", ...]:
        return self.parents

    def arguments(self) -> dict[str, Any]:
        """What it was made from, apart from its inputs, as plain values."""
        names = inspect.signature(type(self)).parameters
        return {name: getattr(self, name) for name in names if name not in ("parent", "stages")}

    @computed_once
    def length(self) -> int:
        return self.count()

    def follow(self, parents: Sequence["Stage"]) -> None:
        """Take these as the parents, through a Relay where a chain has grown long."""
        self.parents = tuple(cast(Stage, Relay(p)) if p.depth >= _MAX_DEPTH else p for p in parents)
        self.depth = 1 + max(parent.depth for parent in self.parents)
        self.batch_depth = parents[0].batch_depth
        for flag in ("endless", "reorders", "varies", "unseeded"):
            setattr(self, flag, any(getattr(parent, flag) for parent in parents))

    def count(self) -> int:
        """The length. It is asked for once, as late as possible, and never when endless."""
        raise NotImplementedError

    def read(self, indices: np.ndarray, epoch: int) -> Tree:
        """A block that the caller owns. There is at least one index, and all are in range."""
        raise NotImplementedError

    def get(self, index: int, epoch: int) -> Tree:
        return _trees.unstack(self.read(np.array([index]), epoch))[0]

    def chunks(self, epoch: int) -> Iterator[Tree]:
        """Every element in order, in blocks of a few megabytes."""
        start, size = 0, 1
        while start < self.length:
            block = self.read(np.arange(start, min(start + size, self.length)), epoch)
            start += size
            size = next_chunk_size(block, size)
            yield block

    def whole(self, epoch: int) -> Tree:
        """Every element in one block, which the caller must not write to."""
        return _trees.concat(list(self.chunks(epoch)))

    def sizes(self, indices: np.ndarray, epoch: int) -> np.ndarray | None:
        """The rows in each of these elements, if that is known without reading them."""
        return None

    def ids(self, indices: np.ndarray, epoch: int) -> Column:
        """Where in `sources`, laid end to end, each of these elements comes from."""
        raise NotImplementedError

    @property
    def sources(self) -> tuple["Stage", ...]:
        return tuple(dict.fromkeys(s for parent in self.parents for s in parent.sources))

    @property
    def layout(self) -> IdLayout:
        return self.parents[0].layout

    def fingerprint(self) -> object:
        """All that decides this stage's elements, apart from its inputs."""
        # A class of the user's own may read anything, so it stands for itself, as a function does.
        return self.arguments() if type(self).kind else self

    def describe(self) -> str:
        """All that decides what a position means. A checkpoint must match it."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Runs on the caller's thread before a pass or a look-up."""
        for parent in self.parents:
            parent.prepare()

    def close(self) -> None:
        """Let go of open files. A later read opens them again."""
        for parent in self.parents:
            parent.close()

    def seeds(self) -> list[int]:
        upstream = [seed for parent in self.parents for seed in parent.seeds()]
        return [*upstream, self.arguments()["seed"]] if self.is_random else upstream

    def reseeded(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> "Stage":
        """A copy in which each random stage has `change(arguments)`, in the order of `seeds()`."""
        if not self.seeds():
            return self
        inputs, arguments = [each.reseeded(change) for each in self.inputs], self.arguments()
        return self.restore(*inputs, **(change(arguments) if self.is_random else arguments))


class Source(Stage):
    """Where rows come from. A reader subclasses this, and returns ``Dataset(MySource(...))``.

    It must define:

    - ``count()``: the number of rows. It is not called if a cache on disk is reused.
    - ``rows(indices)``: a Container (or an array) of new arrays with a row per index, in that
      order. Indices are int64, in range, at least one, in any order and maybe repeated. Text is
      an object or str array; rows that differ in shape are a list of arrays. A prefetch thread
      may call it while the caller's thread does.
    - ``fingerprint()``: the options that decide the rows, in lists, tuples and dicts. Each
      `pathlib.Path` in it stands for that file's content, which `cache` hashes.

    It may define:

    - ``chunks(epoch)``: all rows in order, in blocks of bounded size. A cache is built from it.
    - ``file_sizes()``: the rows in each file, for ``shuffle(by_file=True)``.
    - ``run_sizes()``: the rows in each stretch that no window may leave.
    - ``close()``, and ``__getstate__``: worker processes get a pickle of the source.
    """

    @computed_once
    def stored_entry(self) -> dict[str, Any]:
        """The one dict that stands for it in every pickle."""
        return {}

    def contents(self) -> object:
        """The arrays or the paths that it reads, without the options."""
        return getattr(self, "paths", None)

    def rows(self, indices: np.ndarray) -> Tree:
        raise NotImplementedError

    def file_sizes(self) -> list[int]:
        return [self.length]

    def run_sizes(self) -> list[int] | None:
        return None

    def read(self, indices: np.ndarray, epoch: int) -> Tree:
        return self.rows(indices)

    def ids(self, indices: np.ndarray, epoch: int) -> Column:
        return indices.copy()

    @property
    def sources(self) -> tuple[Stage, ...]:
        return (self,)

    @property
    def layout(self) -> IdLayout:
        runs = self.run_sizes()
        run_starts = None if runs is None else offsets(runs)[:-1]
        return IdLayout(self.length, offsets(self.file_sizes())[:-1], run_starts)

    def describe(self) -> str:
        return f"rows({self.length})"

    def require_same_length(self, n_rows: int, what: object) -> None:
        """For a source that has opened its files again, since they changed."""
        if n_rows != self.length:
            raise ValueError(
                f"{what} now has {n_rows} rows, but had {self.length} when this Dataset was made. "
                "Make the Dataset again."
            )


class Transform(Stage):
    """A stage with one parent, whose properties it has unless it says otherwise."""

    def __init__(self, parent: Stage) -> None:
        self._tables: dict[Hashable, np.ndarray] = {}
        self.follow([parent])

    @property
    def parent(self) -> Stage:
        return self.parents[0]

    def count(self) -> int:
        return self.parent.length

    def ids(self, indices: np.ndarray, epoch: int) -> Column:
        return self.parent.ids(indices, epoch)

    def describe(self) -> str:
        return self.parent.describe()

    def table(self, key: Hashable, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """An index table, such as an epoch's order. The latest few are remembered."""
        table = self._tables.get(key)
        if table is None:
            # Each change makes a new dict, so that a thread reading the old one needs no lock.
            self._tables = _latest_few(self._tables)
            table = compute()
            self._tables = self._tables | {key: table}
        return table


def _on_new_stack(function: Callable[..., T], *arguments: Any) -> T:
    with ThreadPoolExecutor(1, "ortdata-relay") as thread:
        return thread.submit(function, *arguments).result()


class Relay:
    """Stands for a stage, and uses it on another thread, since each one's stack has a limit."""

    depth = 0

    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    def __getattr__(self, name: str) -> Any:
        value = _on_new_stack(getattr, self.stage, name)
        vars(self)[name] = partial(_on_new_stack, value) if callable(value) else value
        return vars(self)[name]

    def chunks(self, epoch: int) -> Iterator[Tree]:
        blocks = _on_new_stack(self.stage.chunks, epoch)
        while (block := _on_new_stack(next, blocks, None)) is not None:
            yield block


def in_order(last: Stage) -> list[tuple[Stage, list[int]]]:
    """Each stage but the relays, once and after its inputs, with their places in this list."""
    graph: dict[Stage, list[Stage]] = {}
    for stage in (waiting := [last]):
        if stage not in graph:
            graph[stage] = [s.stage if isinstance(s, Relay) else s for s in stage.inputs]
            waiting += graph[stage]
    places = {stage: n for n, stage in enumerate(TopologicalSorter(graph).static_order())}
    return [(stage, [places[each] for each in graph[stage]]) for stage in places]


def _latest_few(tables: dict[Hashable, np.ndarray]) -> dict[Hashable, np.ndarray]:
    largest = max((table.nbytes for table in tables.values()), default=0)
    room = min(_TABLE_BYTES // max(largest, 1), _TABLE_COUNT)
    return dict([*tables.items()][max(0, len(tables) - room) :])


def next_chunk_size(block: Tree, size: int) -> int:
    """How many elements to read next, given that `size` of them made `block`."""
    fitting = size * CHUNK_BYTES // max(_trees.n_bytes(block), 1)
    return max(1, min(fitting, 16 * size, CHUNK_ROWS))


def id_ranges(stage: Stage, epoch: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids of each element's first and last row."""
    ids = stage.ids(np.arange(stage.length), epoch)
    rows = np.array([np.ravel(row)[[0, -1]] for row in ids]) if isinstance(ids, list) else ids
    rows = rows.reshape(len(rows), -1)
    return rows[:, 0], rows[:, -1]


def require_finite(stage: Stage, method: str) -> None:
    if stage.endless:
        raise ValueError(
            f"{method} needs a Dataset with an end, but this one repeats for ever. Put {method} "
            "before repeat(), or give repeat() a count."
        )


def offsets(sizes: list[int] | np.ndarray) -> np.ndarray:
    """Where each part starts, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
