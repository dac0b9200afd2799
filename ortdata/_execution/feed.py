"""Turns any data that `fit` accepts into blocks of batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from ortdata.data import Dataset
from ortdata.loader import BatchRange, Block, DataPosition, HostStorage, OrtDataLoader, Rows, ingest

# (X, y, sample_weight) -> rows
Ingest = Callable[[Any, Any, Any], Rows]
NO_BATCHES = (
    "The data gave no batches. An iterator can be read only once: for more epochs, give a list, a "
    "loader or a Dataset."
)


class Batches(NamedTuple):
    block: Block
    # The data that the block comes from, which says what its arrays are.
    source: Rows
    # Data whose values must be checked before this block runs. All that is known ahead comes
    # with the first block, so that a bad row is found before any weight changes.
    unchecked: Sequence[Rows] = ()
    # The block's arrays, where they lie on a device too.
    resident: tuple[Any, ...] | None = None


def whole(rows: Rows) -> Batches:
    """The rows as one batch."""
    (block,) = HostStorage(rows.arrays).blocks([BatchRange(range(1), len(rows))], None)
    return Batches(block, rows, [rows])


def is_array(value: object) -> bool:
    return hasattr(value, "shape") or isinstance(value, Mapping)


class Feed:
    """Passes over some data. A pass may span several epochs of `steps_per_epoch` steps."""

    # How many batches a pass has, if that is known.
    length: int | None = None
    can_repeat = True
    is_endless = False
    shard: tuple[int, int] | None = None

    def __init__(self, data: Any, position: DataPosition | None = None) -> None:
        self._data, self._position = data, position or DataPosition()
        self._pass: Iterator[Batches] | None = None

    def state_dict(self) -> Any:
        """Where the data stands, as JSON."""
        return self._data.state_dict()

    def load_state_dict(self, state: Any) -> None:
        """Start the next pass there. A position in other data raises ValueError."""
        self._data.load_state_dict(state)

    def follow(self, state: Any) -> None:
        """Take another rank's seeds and place. The next pass starts as it would have."""
        resumes = self._position.resumes
        self.load_state_dict(state)
        self._position.resumes = resumes

    @property
    def is_between_passes(self) -> bool:
        return self._position.done == 0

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

    def epoch(self, count: int | None, at_most: Callable[[], int]) -> Iterator[Batches]:
        """One pass, or else `count` batches, in blocks of `at_most()` batches or fewer."""
        left = count
        while left != 0:
            is_new = self._pass is None
            batches = self._take(at_most() if left is None else min(at_most(), left))
            if batches is not None:
                left = None if left is None else left - len(batches.block.starts)
                yield batches
            elif left is None:
                return
            elif is_new:
                raise ValueError(NO_BATCHES)

    def plain(self) -> Iterator[Batches]:
        """Every batch once, without advancing the data."""
        raise NotImplementedError

    def close(self) -> None:
        self._pass = None

    def _take(self, at_most: int) -> Batches | None:
        raise NotImplementedError


class LoaderFeed(Feed):
    """A loader's blocks, each of which holds many batches."""

    def __init__(self, loader: OrtDataLoader) -> None:
        super().__init__(loader, loader._position)
        self._loader = loader
        self._unchecked = [loader._rows]
        self.shard = loader._shard
        self._rest: Batches | None = None
        self._epoch = self._done = 0

    @property
    def length(self) -> int:  # type: ignore[override]
        return self._loader.n_batches

    def plain(self) -> Iterator[Batches]:
        storage = self._loader._on_device
        resident = None if storage is None else storage.arrays
        for batches in self._wrap(self._loader._plain_blocks()):
            yield batches._replace(resident=resident)

    def _blocks(self, epoch: int, first_batch: int) -> Iterator[Block]:
        return self._loader._blocks(epoch, first_batch)

    def _wrap(self, blocks: Iterable[Block]) -> Iterator[Batches]:
        for block in blocks:
            yield Batches(block, self._loader._rows, self._unchecked)
            if block.rows:
                self._unchecked = []

    def _take(self, at_most: int) -> Batches | None:
        if self._pass is None:
            self._epoch, self._done = self._position.start_pass()
            self._pass = self._wrap(self._blocks(self._epoch, self._done))
        self._loader._files.check_whole()
        batches, self._rest = self._rest or next(self._pass, None), None
        if batches is None:
            self._pass = None
            return None
        arrays, starts, rows = batches.block
        if len(starts) > at_most:
            self._rest = Batches(Block(arrays, starts[at_most:], rows), batches.source)
            batches = batches._replace(block=Block(arrays, starts[:at_most], rows))
        self._done += len(batches.block.starts)
        self._position.reach(self._epoch, self._done, self._loader._batch_count(self._epoch))
        return batches


class StreamFeed(Feed):
    """Any iterable, whose batches are checked as they come. Its position is a count of them."""

    def __init__(self, data: Any, intake: Ingest) -> None:
        super().__init__(data)
        self._intake = intake
        self.can_repeat = not isinstance(data, Iterator)
        self.length = len(data) if hasattr(data, "__len__") else None

    def plain(self) -> Iterator[Batches]:
        return self._wrap(self._data)

    def state_dict(self) -> Any:
        return {"taken": self._position.done, "length": self.length}

    def load_state_dict(self, state: Any) -> None:
        if "taken" not in state:
            raise ValueError("The position is a loader's or a Dataset's, but this data is neither.")
        if state["length"] != self.length:
            raise ValueError(f"It had {state['length']} batches, but this has {self.length}.")
        self._position.done = taken = state["taken"]
        self._pass = self._wrap(islice(self._data, taken, None)) if taken else None

    def follow(self, state: Any) -> None:
        """Each rank's stream is its own, and has no seed."""

    def _wrap(self, batches: Iterable[Any]) -> Iterator[Batches]:
        return _one_by_one(batches, self._intake)

    def _take(self, at_most: int) -> Batches | None:
        self._pass = self._pass or self._wrap(self._data)
        batches = next(self._pass, None)
        self._position.done += 1
        if batches is None:
            self._pass, self._position.done = None, 0
        return batches


class DatasetFeed(Feed):
    """A batched Dataset, which advances its own position."""

    def __init__(self, dataset: Dataset, intake: Ingest) -> None:
        if not dataset._is_batched:
            raise ValueError(
                "The Dataset gives single rows, but must give batches: add `.batch(n)`."
            )
        super().__init__(dataset, dataset._epochs.position)
        self._intake = intake
        self.is_endless = dataset._is_endless
        self.length = None if self.is_endless else len(dataset)

    def plain(self) -> Iterator[Batches]:
        return _one_by_one(self._data._peek(), self._intake)

    def _take(self, at_most: int) -> Batches | None:
        self._pass = self._pass or _one_by_one(self._data, self._intake)
        if (batches := next(self._pass, None)) is None:
            self._pass = None
        return batches


class ListFeed(StreamFeed):
    """Batches that are all at hand, and so are checked ahead."""

    def __init__(self, data: Sequence[Any], intake: Ingest) -> None:
        super().__init__([_ingest_batch(batch, intake) for batch in data], intake)
        self._unchecked = self._data

    def _wrap(self, batches: Iterable[Rows]) -> Iterator[Batches]:
        for rows in batches:
            yield whole(rows)._replace(unchecked=self._unchecked)
            if len(rows):
                self._unchecked = []


def feed_of(data: Any, intake: Ingest = ingest) -> Feed:
    check_batched(data)
    if isinstance(data, OrtDataLoader):
        return LoaderFeed(data)
    if isinstance(data, Dataset):
        return DatasetFeed(data, intake)
    return (ListFeed if isinstance(data, list | tuple) else StreamFeed)(data, intake)


def check_batched(data: Any) -> None:
    is_pair = isinstance(data, tuple) and len(data) > 1 and hasattr(data[0], "shape")
    if is_pair or is_array(data) or isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise TypeError(
            f"data is of type {type(data).__name__}, but must be an OrtDataLoader, a batched "
            "Dataset or an iterable of batches. For arrays, give OrtDataLoader(X, y)."
        )


def _one_by_one(batches: Iterable[Any], intake: Ingest) -> Iterator[Batches]:
    return (whole(_ingest_batch(batch, intake)) for batch in batches)


def _ingest_batch(batch: Any, intake: Ingest) -> Rows:
    parts = batch if isinstance(batch, tuple | list) else [batch]
    if not 1 <= len(parts) <= 3:
        raise ValueError(
            f"A batch has {len(parts)} parts, but must be X, (X, y) or (X, y, sample_weight)."
        )
    X, y, weight = (*parts, None, None)[:3]
    return intake(_on_host(X), _on_host(y), _on_host(weight))


def _on_host(value: Any) -> Any:
    """An OrtValue as an array."""
    if isinstance(value, Mapping):
        return {key: _on_host(item) for key, item in value.items()}
    return value.numpy() if hasattr(value, "is_tensor") else value


def check_passes(feed: Feed, held_out: Feed | None, epochs: int, steps: int | None) -> None:
    if feed.is_endless and steps is None:
        raise ValueError("The data never ends, so fit needs `steps_per_epoch`.")
    for name, each in (("data", None if steps else feed), ("validation", held_out)):
        if epochs > 1 and each is not None and not each.can_repeat:
            raise ValueError(
                f"{name} is an iterator, which can be read only once, but epochs is {epochs}. "
                "Give a list, a loader or a Dataset."
            )
