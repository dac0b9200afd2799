"""Turns any data that `fit` or `evaluate` takes into blocks of batches."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from ortdata._checksums import checksum
from ortdata._step import Placement
from ortdata.data import Dataset, check_held_out
from ortdata.loader import (
    Batching,
    Block,
    DataPosition,
    HostStorage,
    OrtDataLoader,
    Rows,
    ingest,
    is_sparse,
    row_bytes,
)

# (X, y, sample_weight) -> rows
Convert = Callable[[Any, Any, Any], Rows]
NO_BATCHES = (
    "The data gave no batches. An iterator can be read only once: for more epochs, give a list, a "
    "loader or a Dataset."
)
# Arrays are scored a part at a time, which bounds the memory that activations take.
_PART_BYTES = 2**20
# An integer counts so many times, since it may be a token that becomes a vector.
_INDEX_FACTOR = 4
_PART_ROWS = (16, 1024)
# A tiny model takes more rows, until those times its weights are worth the cost of a call.
_PART_WORK = 2**24


class Batches(NamedTuple):
    """A block of batches, and what must be known to run it."""

    block: Block
    # The data that the block comes from, which says what its arrays are.
    source: Rows
    # Data whose values must be checked before this block runs. All that is known ahead comes
    # with the first block, so that a bad row is found before any weight changes.
    unchecked: Sequence[Rows] = ()
    # Whether rows that are neighbours in the data may be in different batches.
    splits_pairs: bool = False
    # The block's arrays, where they lie on a device too.
    resident: tuple[Any, ...] | None = None

    def only(self, starts: Sequence[int]) -> "Batches":
        return self._replace(block=self.block._replace(starts=starts))


def whole(rows: Rows) -> Batches:
    """The rows as one batch."""
    arrays = tuple([x.toarray(order="C") if is_sparse(x) else x for x in rows.arrays])
    return Batches(Block(arrays, range(1), len(rows)), rows, [rows])


class Feed:
    """Passes over some data. A pass may span several epochs of `steps_per_epoch` steps.

    A loader gives many batches a block, which `stage` may put on a device. Anything else gives one
    at a time. A loader and a Dataset know their position, and that of other data is a count.
    """

    def __init__(
        self, data: Any, convert: Convert = ingest, stage: Any = None, *, in_pairs: bool = False
    ) -> None:
        """`in_pairs` says that the loss may take neighbouring rows for a pair."""
        self._data, self._convert, self._stage = data, convert, stage
        self.can_repeat, self.is_endless = not isinstance(data, Iterator), False
        self.shard: tuple[int, int] | None = None
        self._is_counted = not isinstance(data, OrtDataLoader | Dataset)
        self._splits_pairs = in_pairs and not self._is_counted and data._splits_pairs()
        self._position = DataPosition()
        # All the rows, if they are at hand, and those of them that no block has brought yet.
        self._known: list[Rows] = []
        if isinstance(data, OrtDataLoader):
            self._position, self.shard, self._known = data._position, data._shard, [data._rows]
        elif isinstance(data, Dataset):
            self._position, self.is_endless = data._epochs.position, data._is_endless
        elif isinstance(data, Rows):
            self._known = [data]
        elif isinstance(data, list | tuple):
            self._data = self._known = [*map(self._rows_of, data)]
        self._unchecked = self._known
        self._pass: Iterator[Batches] | None = None
        # An iteration that was begun only to look at its first batch.
        self._begun: Iterator[Any] | None = None
        self._block_limit = 1

    @property
    def data(self) -> Any:
        return self._data

    @property
    def length(self) -> int | None:
        """How many batches a pass has, if that is known."""
        if isinstance(self._data, OrtDataLoader):
            return self._data.n_batches
        return len(self._data) if hasattr(self._data, "__len__") and not self.is_endless else None

    @property
    def is_seeded(self) -> bool:
        """Whether its position holds seeds on which its `checksums` depend."""
        return isinstance(self._data, Dataset)

    @property
    def is_between_passes(self) -> bool:
        return self._position.done == 0

    def epoch(self, count: int | None, at_most: Callable[[], int]) -> Iterator[Batches]:
        """One pass, or else `count` batches, in blocks of `at_most()` batches or fewer."""
        left = count
        while left != 0:
            self._block_limit = at_most() if left is None else min(at_most(), left)
            is_new, self._pass = self._pass is None, self._pass or self._new_pass()
            if (batches := next(self._pass, None)) is not None:
                left = None if left is None else left - len(batches.block.starts)
                yield batches
                continue
            self._pass = None
            if left is None:
                return
            if is_new:
                raise ValueError(NO_BATCHES)

    def plain(self) -> Iterator[Batches]:
        """Every batch once, in the stored order of a loader's rows, without advancing the data."""
        data = self._data
        if isinstance(data, OrtDataLoader):
            blocks = data._plain_blocks()
            return (self._batches(each, data._rows, resident=self._resident) for each in blocks)
        if isinstance(data, Rows):
            return (self._batches(each.block, data) for each in in_parts(data))
        return map(self._one_batch, data._peek() if isinstance(data, Dataset) else self._iterated())

    def skip(self, count: int, spans_passes: bool) -> None:
        """Read past so many batches, or else to the end of the pass."""
        left = count
        for batches in self.epoch(count if spans_passes else None, lambda: left):
            if not (left := left - len(batches.block.starts)):
                return
        self.end_pass()

    def end_pass(self) -> None:
        """Make the pass under way an empty one."""
        self._pass = iter(())

    def close(self) -> None:
        self._pass = None

    def state_dict(self) -> Any:
        """Where the data stands, as JSON."""
        if self._is_counted:
            return {"taken": self._position.done, "length": self.length}
        return self._data.state_dict()

    def load_state_dict(self, state: Any) -> None:
        """Start the next pass there. A position in other data raises ValueError."""
        if not self._is_counted:
            self._data.load_state_dict(state)
            return
        if "taken" not in state:
            raise ValueError("The position is a loader's or a Dataset's, but this data is neither.")
        if state["length"] != self.length:
            raise ValueError(f"It had {state['length']} batches, but this has {self.length}.")
        if self.can_repeat:
            self._position.done, self._pass, self._begun = 0, None, None
        if unread := state["taken"] - self._position.done:
            batches = self._iterated()
            # Now, since a later fit may continue with the same iterator.
            next(islice(batches, unread, unread), None)
            self._position.done, self._pass = state["taken"], self._counted(batches)

    def follow(self, state: Any) -> None:
        """Take another rank's seeds and place, if there are any. A pass starts as it would have."""
        if not self._is_counted:
            resumes = self._position.resumes
            self._data.load_state_dict(state)
            self._position.resumes = resumes

    def checksums(self, *, afresh: bool = False) -> list[int]:
        """Of each array: over all the rows if they are at hand, or else over the first batch.

        A Dataset adds one of its sources. With `afresh`, the first batch is read once more.
        """
        if afresh and self.can_repeat:
            self._begun = None
        columns = zip(*(rows.arrays for rows in self._known or self.first_batch()), strict=False)
        sources = [self._data._source_checksum()] if isinstance(self._data, Dataset) else []
        return sources + [checksum(np.array([*map(_checksum, x)], np.int64)) for x in columns]

    def first_batch(self) -> list[Rows]:
        """None or one, without advancing the data. A loader's is its first rows as stored."""
        if isinstance(data := self._data, OrtDataLoader):
            arrays = tuple(array[: data.batch_size] for array in data._rows.arrays)
            return [replace(data._rows, arrays=arrays)]
        if isinstance(data, Dataset):
            return [*map(self._rows_of, islice(data._peek(), 1))]
        first = [*islice(rest := self._iterated(), 1)]
        self._begun = chain(first, rest)
        return [*map(self._rows_of, first)]

    def _new_pass(self) -> Iterator[Batches]:
        if isinstance(self._data, OrtDataLoader):
            return self._loader_pass(self._data)
        batches = self._iterated()
        return self._counted(batches) if self._is_counted else map(self._one_batch, batches)

    def _loader_pass(self, loader: OrtDataLoader) -> Iterator[Batches]:
        epoch, done = self._position.start_pass()
        rows, plan = loader._rows, loader._plan(epoch, done)
        stage = self._stage or (lambda arrays, _, *plan: HostStorage(arrays).blocks(*plan))
        for arrays, left, size in stage(rows.arrays, self._resident, *plan):
            while len(left):
                loader._files.check_whole()
                starts, left = left[: self._block_limit], left[self._block_limit :]
                done += len(starts)
                self._position.reach(epoch, done, loader._batch_count(epoch))
                yield self._batches(
                    Block(arrays, starts, size), rows, self._splits_pairs, self._resident
                )

    def _counted(self, batches: Iterable[Any]) -> Iterator[Batches]:
        for batch in batches:
            self._position.done += 1
            yield self._one_batch(batch)
        self._position.done = 0

    def _iterated(self) -> Iterator[Any]:
        begun, self._begun = self._begun, None
        return begun or iter(self._data)

    @property
    def _resident(self) -> tuple[Any, ...] | None:
        return self._data._on_device and self._data._on_device.arrays

    def _one_batch(self, batch: Any) -> Batches:
        batches = whole(self._rows_of(batch))
        if self._known:
            return self._batches(batches.block, batches.source)
        return batches._replace(splits_pairs=self._splits_pairs)

    def _batches(
        self, block: Block, source: Rows, splits_pairs: bool = False, resident: Any = None
    ) -> Batches:
        batches = Batches(block, source, self._unchecked, splits_pairs, resident)
        if block.rows:
            self._unchecked = []
        return batches

    def _rows_of(self, batch: Any) -> Rows:
        if isinstance(batch, Rows):
            return batch
        parts = batch if isinstance(batch, tuple | list) else [batch]
        if not 1 <= len(parts) <= 3:
            raise ValueError(
                f"A batch has {len(parts)} parts, but must be X, (X, y) or (X, y, sample_weight)."
            )
        return self._convert(*map(_on_host, (*parts, None, None)[:3]))


def scoring_feed(data: Any, convert: Convert = ingest, *, in_pairs: bool = False) -> Feed:
    """Anything that `fit` takes, or arrays as ``(X, y)`` or ``(X, y, sample_weight)``."""
    if isinstance(data, tuple) and len(data) in (2, 3) and _is_array(data[0]):
        return Feed(convert(*(*data, None)[:3]))
    check_batched(data)
    if (feed := Feed(data, convert, in_pairs=in_pairs)).is_endless:
        raise ValueError("The data to evaluate never ends. Cut it with `.take(n)`.")
    return feed


def check_batched(data: Any) -> None:
    is_pair = isinstance(data, tuple) and len(data) > 1 and hasattr(data[0], "shape")
    is_iterable = isinstance(data, Iterable) and not isinstance(data, str | bytes)
    if is_pair or _is_array(data) or not is_iterable:
        raise TypeError(
            f"data is of type {type(data).__name__}, but must be an OrtDataLoader, a batched "
            "Dataset or an iterable of batches. For arrays, give OrtDataLoader(X, y)."
        )
    if isinstance(data, Dataset) and not data._is_batched:
        raise ValueError("The Dataset gives single rows, but must give batches: add `.batch(n)`.")


def check_passes(feed: Feed, held_out: Feed | None, epochs: int, steps: int | None) -> None:
    check_held_out(feed.data, held_out and held_out.data)
    if feed.is_endless and steps is None:
        raise ValueError("The data never ends, so fit needs `steps_per_epoch`.")
    for name, each in (("data", None if steps else feed), ("validation", held_out)):
        if epochs > 1 and each is not None and not each.can_repeat:
            raise ValueError(
                f"{name} is an iterator, which can be read only once, but epochs is {epochs}. "
                "Give a list, a loader or a Dataset."
            )


def in_parts(rows: Rows, weight_count: float = math.inf) -> Iterable[Batches]:
    """The rows as batches of a size that suits scoring, by a model of so many weights."""
    if (count := len(rows)) == 0:
        raise ValueError("X has no rows, but at least one is needed.")
    # With the rows on another axis of an input, they may be on any axis of the output.
    if count <= _PART_ROWS[0] or any(Placement.of(key).input != key for key in rows.keys or ()):
        return [whole(rows)]
    widths = (row_bytes(x) * (1 if x.dtype.kind == "f" else _INDEX_FACTOR) for x in rows.arrays)
    fitting = _PART_BYTES // max(1, sum(widths))
    most = max(_PART_ROWS[1], int(_PART_WORK / max(1, weight_count)))
    # Even, for a loss that takes its rows in pairs.
    size = min(max(fitting, _PART_ROWS[0]), most) // 2 * 2
    blocks = HostStorage(rows.arrays).blocks(Batching(size, "short", None).ranges(count), None)
    return (Batches(block, rows, () if at else [rows]) for at, block in enumerate(blocks))


def _is_array(value: object) -> bool:
    return hasattr(value, "shape") or isinstance(value, Mapping)


def _on_host(value: Any) -> Any:
    """An OrtValue as an array."""
    if isinstance(value, Mapping):
        return {key: _on_host(item) for key, item in value.items()}
    return value.numpy() if hasattr(value, "is_tensor") else value


def _checksum(array: Any) -> int:
    parts = (array.data, array.indices, array.indptr) if is_sparse(array) else [array]
    return sum(map(checksum, parts))
