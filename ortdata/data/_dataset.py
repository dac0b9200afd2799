"""The public face of a pipeline. A source subclasses `Source`: see `_stage.py`."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np

from ortdata._excerpts import quote
from ortdata._formats import DATASET_PICKLE
from ortdata._migrations.dataset import upgrade
from ortdata._runtime import Device, require_device
from ortdata.data import _pickling, _trees
from ortdata.data._caching.fingerprint import sampled_checksum
from ortdata.data._caching.stages import DiskCache, cache_in_memory, cache_on_disk
from ortdata.data._container import Container
from ortdata.data._epochs import EpochCallback, EpochTracker
from ortdata.data._prefetch.delivery import Delivery
from ortdata.data._sources.arrays import ArraySource
from ortdata.data._stage import Source, Stage, require_finite
from ortdata.data._transforms.batch import Batch, Unbatch, Window, require_regular
from ortdata.data._transforms.join import Repeat, concatenate
from ortdata.data._transforms.map import Keys, Map, Supervised, WithIds
from ortdata.data._transforms.reorder import (
    BufferShuffle,
    FileShuffle,
    Shuffle,
    Slice,
    require_fixed_order,
)
from ortdata.data._transforms.slicing import select
from ortdata.loader import DataPosition, OrtDataLoader, check_integer, check_seed

_BATCHES_SEEN, _EPOCHS_SEEN = 8, 3


class Dataset:
    """A lazy sequence of elements: arrays, Containers, or tuples of those.

    Make one with `from_arrays`, `from_cache` or one of the ``read_*`` functions. Each transform
    returns a new Dataset, and each element is a function of the seeds, the epoch and its index.

    ``ds[i]`` is an element of the current epoch; ``ds[a:b]`` and ``ds[index_array]`` stack
    several. ``iter(ds)`` is a pass from the top of the current epoch, and the epoch advances when
    the last element is handed out. What you are handed is yours to edit.

    Examples
    --------
    >>> ds = Dataset.from_arrays({"x": np.zeros((10, 3)), "y": np.arange(10)})
    >>> [batch.x.shape for batch in ds.shuffle(seed=0).batch(4)]
    [(4, 3), (4, 3), (2, 3)]
    """

    __module__ = "ortdata.data"

    def __init__(self, stage: Stage) -> None:
        if not isinstance(stage, Stage):
            raise TypeError("Make a Dataset with Dataset.from_arrays(...) or a read_* function.")
        self._stage = stage
        self._delivery = Delivery()
        self._epochs = EpochTracker()

    @staticmethod
    def from_arrays(data: Any) -> "Dataset":
        """A Dataset with an element for each row. Arrays are neither copied nor written to.

        Parameters
        ----------
        data : array, nested mapping or tuple of arrays, or table
            In place of an array there may be a list of rows that differ in shape, or the path of
            a ``.npy`` file, which is memory-mapped. A pandas, polars or Arrow table gives a key
            for each column.
        """
        return Dataset(ArraySource(data))

    @staticmethod
    def from_cache(folder: str | os.PathLike[str]) -> "Dataset":
        """Open what `cache` last built or opened in a folder, without its source.

        Where several pipelines share a folder, each has a subfolder, which opens too.
        """
        return Dataset(DiskCache.restore(Path(folder).absolute()))

    def __len__(self) -> int:
        if self._stage.endless:
            raise TypeError("This Dataset repeats for ever, so it has no length.")
        return self._stage.length

    def __bool__(self) -> bool:
        return self._stage.endless or len(self) > 0

    def __getitem__(self, index: Any) -> Any:
        stage, epoch = self._stage, self.epoch
        stage.prepare()
        indices = _resolve(index, None if stage.endless else stage.length)
        if indices.ndim == 0:
            return self._delivery.place(stage.get(int(indices), epoch))
        if indices.size:
            return self._delivery.place(stage.read(indices, epoch))
        if not self:
            raise IndexError("This Dataset has no elements.")
        first = stage.read(np.zeros(1, np.int64), epoch)
        return self._delivery.place(_trees.take(first, indices))

    def __iter__(self) -> Iterator[Any]:
        return self._epochs.start_pass(self._stage, self._delivery)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Dataset {self._stage.describe()}, epoch {self.epoch}>"

    def __getstate__(self) -> dict[str, Any]:
        delivery = asdict(self._delivery)
        return delivery | {
            "version": DATASET_PICKLE.version,
            "stages": _pickling.store(self._stage),
            "position": astuple(self._epochs.position),
            "on_begin": self._epochs.on_begin,
            "on_end": self._epochs.on_end,
            "attributes": {name: value for name, value in vars(self).items() if name[0] != "_"},
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        version = 1 if "_stage" in stored else stored.get("version")
        if DATASET_PICKLE.check(version, "This pickled Dataset") == 1:
            stored = upgrade(stored)
        Dataset.__init__(self, _pickling.restore(stored["stages"]))
        if isinstance(devices := stored["devices"], dict):
            devices = Device(**devices)
        elif devices:
            devices = tuple(Device(**device) for device in devices)
        self._delivery = Delivery(stored["prefetch"], stored["workers"], devices)
        self._epochs.position = DataPosition(*stored["position"])
        self._epochs.on_begin, self._epochs.on_end = [*stored["on_begin"]], [*stored["on_end"]]
        vars(self).update(stored["attributes"])

    def close(self) -> None:
        """End the passes under way, stop the workers and close files. A later pass starts anew."""
        self._epochs.close()
        self._stage.close()

    def map(self, function: Callable[[Any], Any]) -> "Dataset":
        """Replace each element with ``function(element)``. After `batch`, it gets whole batches."""
        return self._mapped(function, None)

    def random_map(
        self, function: Callable[[Any, np.random.Generator], Any], seed: int | None = None
    ) -> "Dataset":
        """Replace each element with ``function(element, rng)``.

        The generator depends only on the seed, the epoch and the element's index. With no seed,
        a random one is picked now.
        """
        return self._mapped(function, check_seed(seed))

    def shuffle(
        self,
        seed: int | None = None,
        *,
        buffer: int | None = None,
        reshuffle: bool = True,
        by_file: bool = False,
    ) -> "Dataset":
        """Put the elements in a random order.

        Parameters
        ----------
        seed : int, optional
            By default a random one is picked now.
        buffer : int, optional
            Move each element by fewer than this many places, which keeps reads close together.
        reshuffle : bool, default True
            Whether each epoch has a new order.
        by_file : bool, default False
            Take the source's files (or sequences) in a random order, one at a time. Each file's
            rows are shuffled: wholly, or through `buffer`, so ``buffer=1`` keeps their order.
        """
        stage, given, seed = self._stage, seed is not None, check_seed(seed)
        if by_file:
            require_finite(stage, "shuffle(by_file=True)")
            stage = FileShuffle(stage, seed, reshuffle, buffer is None, given)
        if buffer is not None:
            stage = BufferShuffle(stage, seed, reshuffle, check_integer(buffer, "buffer", 1), given)
        elif not by_file:
            require_finite(stage, "shuffle with no buffer")
            stage = Shuffle(stage, seed, reshuffle, given)
        return derive(self, stage)

    def batch(
        self,
        size: int,
        drop_remainder: bool = False,
        *,
        pad: float | str | Mapping[str, float | str] | None = None,
    ) -> "Dataset":
        """Stack consecutive elements.

        Parameters
        ----------
        size : int
        drop_remainder : bool, default False
            Leave out a last batch that is short.
        pad : scalar or mapping from key to scalar, optional
            Pad each element's first axis to the batch's longest with this value, and add a boolean
            ``<key>_mask`` of shape (batch, longest). A scalar pads every key that has an axis.
            A bare array becomes the keys ``data`` and ``data_mask``.
        """
        stage, options = self._stage, (check_integer(size, "size", 1), drop_remainder, pad)
        if pad is not None and isinstance(stage, Supervised):
            # Masks are keys, so they are added before the keys are picked.
            return derive(self, Supervised(Batch(stage.parent, *options), **stage.arguments()))
        return derive(self, Batch(stage, *options))

    def unbatch(self) -> "Dataset":
        """Make an element of each row of each element. They may have different numbers of rows."""
        return derive(self, Unbatch(self._stage))

    def window(self, size: int, stride: int = 1, *, by: str | None = None) -> "Dataset":
        """Stack `size` consecutive elements, starting at every `stride`-th.

        No window is short, or crosses the end of a sequence or a missing frame.

        Parameters
        ----------
        size : int
        stride : int, default 1
        by : str, optional
            A key, such as a sensor's name. A new sequence starts wherever its value changes.
        """
        size, stride = check_integer(size, "size", 1), check_integer(stride, "stride", 1)
        return derive(self, Window(self._stage, size, stride, by))

    def repeat(self, count: int | None = None) -> "Dataset":
        """Go through the elements `count` times, or for ever. Indices wrap round the end.

        A shuffle or `random_map` before it is new each time round.
        """
        count = None if count is None else check_integer(count, "count", 0)
        if self._stage.endless:
            return self.take(0) if count == 0 else derive(self, self._stage)
        return derive(self, Repeat(self._stage, count))

    def take(self, n: int) -> "Dataset":
        """The first `n` elements, or all if there are fewer. It refuses what `split` does."""
        return self._cut(Slice(self._stage, f"take({n})", stop=check_integer(n, "n", 0)))

    def skip(self, n: int) -> "Dataset":
        """All but the first `n` elements. It refuses what `split` does."""
        return self._cut(Slice(self._stage, f"skip({n})", start=check_integer(n, "n", 0)))

    def shard(self, index: int, count: int) -> "Dataset":
        """Every `count`-th element, from `index` on: one process's share of each epoch.

        All shards need the same order, so an earlier shuffle with no seed gets a fixed one.
        """
        index, count = check_integer(index, "index", 0), check_integer(count, "count", 1)
        if index >= count:
            raise ValueError(f"index is {index}, but must be less than count, which is {count}.")
        stage = self._stage if count == 1 else _same_in_every_process(self._stage)
        # The name leaves the index out, so that one rank's checkpoint resumes them all.
        return derive(self, Slice(stage, f"shard(count={count})", index, None, count))

    def split(self, text: str) -> "Dataset":
        """A part given in rows or percents, such as ``"[:90%]"`` or ``"[:10]+[-10:]"``.

        Adjacent parts are disjoint and complete. After a `shuffle` that is new each epoch this
        raises ValueError, since rows would leak between the parts.
        """

        def lookup(name: str) -> Stage:
            if name:
                raise ValueError(
                    f"{quote(text)} names {quote(name)}, but one Dataset has no named splits. "
                    "Write only the brackets, as in '[:90%]', or use Splits."
                )
            return self._stage

        return derive(self, select(text, lookup))

    def concatenate(self, other: "Dataset") -> "Dataset":
        """These elements, and then those of `other`."""
        return derive(self, concatenate(self._stage, stage_of(other)))

    def with_ids(self, key: str = "id") -> "Dataset":
        """Add each row's number in its source, whatever was shuffled, split or grouped since.

        The ids of several sources run on from one to the next. A bare array goes under ``data``.
        """
        return derive(self, WithIds(self._stage, key))

    def cache(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        name: str | None = None,
        overwrite: bool = False,
    ) -> "Dataset":
        """Compute the first epoch's elements now, and serve every epoch from them.

        Parameters
        ----------
        folder : path, optional
            Keep them in memory-mapped files there, rather than in memory. The files are used again
            until the source's content or a transform changes. Of several processes, one builds
            them while the others wait.
        name : str, optional
            Stands for the mapped functions and all that they read, such as ``"resized-v2"``: change
            it when those change. With no name, mapped functions are run again by every call.
        overwrite : bool, default False
            Build the files even if they seem current.
        """
        require_finite(self._stage, "cache")
        if not isinstance(name, str | None):
            raise TypeError(f"name is {name!r:.80}, but must be text.")
        if folder is None:
            return derive(self, cache_in_memory(self._stage))
        return derive(self, cache_on_disk(self._stage, Path(folder).absolute(), name, overwrite))

    def prefetch(self, size: int = 2, *, workers: int = 0) -> "Dataset":
        """Compute elements ahead of the caller. It covers the whole pipeline, wherever it stands.

        Parameters
        ----------
        size : int, default 2
            How many to keep ready; at least one for each worker.
        workers : int, default 0
            Processes to compute them in, or 0 for a thread. The elements do not depend on it.
            Each process gets a copy of the pipeline, lambdas included, but they share its arrays.
            They are kept from one epoch to the next, until `close` or an early end of a pass.
        """
        size, workers = check_integer(size, "size", 1), check_integer(workers, "workers", 0)
        return derive(self, self._stage, prefetch=size, workers=workers)

    def to_device(self, device: Any) -> "Dataset":
        """Hand out OrtValues in place of arrays.

        Parameters
        ----------
        device : str or OrtDevice, or a list of them
            With a list, each batch is handed out as a list of near-equal shares, one on each.
        """
        if not isinstance(device, Sequence) or isinstance(device, str):
            return derive(self, self._stage, devices=require_device(device))
        if not device or not self._is_batched:
            raise ValueError("To split over devices, call batch() first and list one or more.")
        return derive(self, self._stage, devices=tuple(require_device(one) for one in device))

    def supervised(self, x: Keys, y: Keys | None, weight: str | None = None) -> "Dataset":
        """Make each element ``(X, y)`` or ``(X, y, weight)``, as `Trainer.fit` takes them.

        Parameters
        ----------
        x : str, list of str, or mapping from model input name to key
            A key gives an array, and the others give a Container.
        y : the same, or None
            With None, the element is X alone.
        weight : str, optional
        """
        return derive(self, Supervised(self._stage, x, y, weight))

    def to_loader(
        self, x: Keys, y: Keys | None = None, weight: str | None = None, **loader_options: Any
    ) -> OrtDataLoader:
        """An `OrtDataLoader` over the current epoch's rows, picked as by `supervised`.

        Arrays, ``.npy`` files and caches are passed on with no copy; anything else is read into
        memory.
        """
        require_finite(self._stage, "to_loader")
        stage: Stage = Supervised(self._stage, x, y, weight)
        while stage.batch_depth:
            stage = Unbatch(stage)
        stage.prepare()
        if not stage.length:
            raise ValueError("This Dataset has no rows, but a loader needs at least one.")
        block = stage.whole(self.epoch)
        require_regular(block, "A loader needs one shape: map them to it.")
        parts = [block] if y is None else block
        arrays: list[Any] = [dict(p.flat()) if isinstance(p, Container) else p for p in parts]
        return OrtDataLoader(*arrays, **loader_options)

    @property
    def epoch(self) -> int:
        """The current epoch, from 0."""
        return self._epochs.position.epoch

    @property
    def position(self) -> int:
        """How many elements of the current epoch have been handed out."""
        return self._epochs.position.done

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass start at the top of this epoch."""
        self._epochs.position.move_to(check_integer(epoch, "epoch", 0))

    def on_epoch_begin(self, callback: EpochCallback) -> Self:
        """Call ``callback(epoch)`` on the caller's thread, before an epoch's first element."""
        self._epochs.on_begin.append(callback)
        return self

    def on_epoch_end(self, callback: EpochCallback) -> Self:
        """Call ``callback(epoch)`` on the caller's thread, when it comes back after the last."""
        self._epochs.on_end.append(callback)
        return self

    def state_dict(self) -> dict[str, Any]:
        """The seeds and the position after the last element handed out, as a small JSON value."""
        return self._epochs.state(self._stage)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass, and only that one, start where `state_dict` was taken.

        The shard's index and the number of workers may differ. A pipeline with another row count
        or order raises ValueError.
        """
        self._stage = self._epochs.restore(self._stage, state)

    @property
    def _is_batched(self) -> bool:
        return self._stage.batch_depth > 0

    @property
    def _is_endless(self) -> bool:
        return self._stage.endless

    def _splits_pairs(self) -> bool:
        """Whether a batch's rows 0 and 1, 2 and 3 and so on may not belong together.

        They do if they are neighbours in a source, come from one row of it, or have the same place
        in two sources. The first batches of a few epochs tell.
        """
        stage = self._stage
        stage.prepare()
        batches = np.arange(_BATCHES_SEEN if stage.endless else min(_BATCHES_SEEN, stage.length))
        steps: set[int] = set()
        for epoch in range(_EPOCHS_SEEN if stage.reorders else 1) if batches.size else ():
            for ids in stage.ids(batches, epoch):
                rows = [int(np.ravel(row)[0]) for row in ids]
                steps.update(abs(b - a) for a, b in zip(rows[::2], rows[1::2], strict=False))
        if steps <= {0, 1} or (len(steps) == 1 and len(stage.sources) > 1):
            return False
        # A function that changes the number of rows in a batch has laid the pairs out itself.
        return _trees.n_rows(stage.get(0, 0)) == len(stage.ids(batches[:1], 0)[0])

    def _source_checksum(self) -> int:
        """Of the sources' content, wherever it lies. Large files are sampled."""
        sources = self._stage.sources
        return sampled_checksum([each.contents() for each in sources if isinstance(each, Source)])

    def _peek(self) -> Iterator[Any]:
        """The current epoch from its top. It advances nothing and calls no callback."""
        return self._epochs.peek(self._stage, self._delivery)

    def _mapped(self, function: Callable[..., Any], seed: int | None) -> "Dataset":
        if self._delivery.devices is not None:
            raise ValueError("A mapped function gets arrays, so put it before to_device().")
        return derive(self, Map(self._stage, function, seed))

    def _cut(self, part: Slice) -> "Dataset":
        # An endless Dataset has no parts: there a slice counts steps.
        whole = self._stage
        if whole.reorders and not whole.endless and 0 < part.length < whole.length:
            require_fixed_order(whole, part.name)
        return derive(self, part)


def derive(origin: Dataset, stage: Stage, **delivery: Any) -> Dataset:
    """A Dataset of the stage, with the origin's epoch, callbacks, prefetching and devices."""
    dataset = Dataset(stage)
    dataset._delivery = replace(origin._delivery, **delivery)
    dataset._epochs = origin._epochs.derive()
    return dataset


def stage_of(dataset: object) -> Stage:
    if not isinstance(dataset, Dataset):
        raise TypeError(f"A Dataset is needed here, not {type(dataset).__name__}.")
    return dataset._stage


def _same_in_every_process(stage: Stage) -> Stage:
    seeds = itertools.count()

    def seeded(arguments: dict[str, Any]) -> dict[str, Any]:
        is_kept = arguments.get("seed_given", True)
        return arguments if is_kept else arguments | {"seed": next(seeds), "seed_given": True}

    if stage.unseeded and (stage := stage.reseeded(seeded)).unseeded:
        raise ValueError(
            "This Dataset's order was fixed by a shuffle with no seed, so each process has "
            "another, and their shards would overlap. Give shuffle a seed."
        )
    return stage


def _resolve(index: Any, length: int | None) -> np.ndarray:
    """The indices meant, in range unless the Dataset is endless, where they wrap."""
    if isinstance(index, slice):
        if length is not None:
            return np.arange(*index.indices(length))
        if index.stop is None:
            raise IndexError("This Dataset repeats for ever, so a slice of it needs an end.")
        return np.arange(index.start or 0, index.stop, index.step)
    indices = np.asarray(index)
    if indices.dtype == bool and indices.shape == (length,):
        return np.flatnonzero(indices)
    is_whole = isinstance(index, Integral) or indices.dtype.kind in "iu" or indices.size == 0
    if not is_whole or indices.ndim > 1 or isinstance(index, tuple):
        raise TypeError(
            f"An index is an integer, a slice, a vector of integers or a mask, not {index!r:.80}."
        )
    if length is None:
        return indices.astype(np.int64)
    if (outside := indices[(indices < -length) | (indices >= length)]).size:
        raise IndexError(
            f"Index {outside[0]} is outside this Dataset of {length} elements. After repeat(), "
            "indices wrap round."
        )
    return indices.astype(np.int64) % max(length, 1)
