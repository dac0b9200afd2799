"""The loader: its settings, its position in the data, and its iterators."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import numpy as np

from ortdata._formats import LOADER_PICKLE, LOADER_STATE
from ortdata._runtime import (
    DeviceArray,
    PointerBinding,
    ortvalue_view,
    require_device,
    with_available_device,
)
from ortdata.loader._blocks import Block, HostStorage
from ortdata.loader._delivery import batches, bound_batches, input_names
from ortdata.loader._device import DeviceStorage
from ortdata.loader._files import MappedFiles
from ortdata.loader._ingest import ingest, is_sparse
from ortdata.loader._order import (
    Batching,
    BatchRange,
    check_indices,
    check_integer,
    check_seed,
    permutation,
)
from ortdata.loader._position import DataPosition
from ortdata.loader._share import TemporaryFolder, kept_in
from ortdata.loader._stored import Locate, dense_parts, restore_rows, store_rows

T = TypeVar("T")

_POSITION = ("seed", "epoch", "batch")


class OrtDataLoader:
    """Batches of rows for ONNX Runtime, as arrays, as OrtValues, or bound by pointer.

    Parameters
    ----------
    X : array, DataFrame, sparse matrix, or dict of those
        The inputs, of any rank, with a row for each sample. Types are kept. A C-contiguous array
        or memory map is held with no copy, and never written to.
    y : array, optional
        The targets. A vector becomes a column; any other shape is kept.
    sample_weight : array, optional
        A finite, non-negative weight for each row.
    batch_size : int
        Rows in a batch. Zero or less, or more than there are, means one batch.
    device : str or OrtDevice
        Where the batches live. On CUDA the data is uploaded once, and shuffled there.
    random_iter : bool or "batches"
        True shuffles the rows, and False keeps them as stored. "batches" shuffles only the order
        of contiguous batches. Neither of the last two copies anything.
    seed : int, optional
        With the epoch, it fixes the order. By default a random one, or 0 with a `shard`, since all
        shards need the same order.
    last_batch : {"short", "drop", "overlap"}
        What becomes of rows that do not fill a batch: a smaller batch, none, or a full one that
        repeats rows of another.
    shard : (index, count), optional
        Take only that share of every batch. A share may be empty.
    order : callable, optional
        ``order(epoch)`` gives the epoch's row indices, any number of them, in place of the shuffle.

    Examples
    --------
    >>> loader = OrtDataLoader(np.zeros((5, 3)), np.arange(5), batch_size=2, seed=0)
    >>> [(X.shape, y.shape) for X, y in loader]
    [((2, 3), (2, 1)), ((2, 3), (2, 1)), ((1, 3), (1, 1))]
    """

    __module__ = "ortdata"

    def __init__(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        batch_size: int = 20,
        device: Any = "cpu",
        random_iter: bool | Literal["batches"] = True,
        *,
        seed: int | None = None,
        last_batch: Literal["short", "drop", "overlap"] = "short",
        shard: tuple[int, int] | None = None,
        order: Callable[[int], Any] | None = None,
    ) -> None:
        self._device = require_device(device)
        if random_iter not in (True, False, "batches"):
            raise ValueError(f"random_iter is {random_iter!r}, but must be a bool or 'batches'.")
        if order is not None and not callable(order):
            raise ValueError(
                f"order is of type {type(order).__name__}, but must be a function from the epoch "
                "to row indices."
            )
        self._random_iter = random_iter if random_iter == "batches" else bool(random_iter)
        self._batching = Batching.checked(batch_size, last_batch, shard)
        is_shared = shard is not None and shard[1] > 1
        self._seed = check_seed(0 if seed is None and is_shared else seed)
        self._order = order
        self._rows = ingest(X, y, sample_weight)
        if len(self._rows) == 0:
            raise ValueError("X has no rows, but a loader needs at least one.")
        self._storage = HostStorage(self._rows.arrays)
        self._on_device: DeviceStorage | None = None
        if self._device.has_own_memory:
            self._on_device = DeviceStorage(self._rows.arrays, self._device)
        self._files = MappedFiles(part for data in self._rows.arrays for part in dense_parts(data))
        self._folder: TemporaryFolder | None = None
        self._order_lengths: dict[int, int] = {}
        self._order_ahead: dict[int, np.ndarray] = {}
        self._position = DataPosition()

    def __len__(self) -> int:
        """The number of rows. `n_batches` is the number of batches."""
        return len(self._rows)

    def __repr__(self) -> str:
        settings = self._settings()
        shown = ", ".join(
            f"{name}={value!r}" for name, value in settings.items() if value is not None
        )
        return f"{type(self).__name__}(..., ..., {shown})"

    def __iter__(self) -> Iterator[Any]:
        return self.iter_numpy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self._stored(self._files.reference)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        LOADER_PICKLE.check(stored["version"], "This pickled loader")
        settings = with_available_device(stored["settings"], "This loader")
        OrtDataLoader.__init__(self, *restore_rows(stored["rows"]), **settings)
        self._position = DataPosition(*stored["position"])
        vars(self).update(stored["attributes"])

    def iter_numpy(self) -> Iterator[Any]:
        """Iterate over one epoch's batches, as arrays. On the CPU only.

        Yields
        ------
        X, (X, y) or (X, y, sample_weight)
            Views, which stay valid for as long as they are held. X is a dict if it was given so.
        """
        if self._on_device is not None:
            raise ValueError(
                f"This loader's batches are on {self.device}, where numpy cannot hold them. Use "
                "iter_ortvalue() or iter_bind(), or a loader with device='cpu'."
            )
        return self._pass(lambda blocks: batches(blocks, self._rows))

    def iter_ortvalue(self) -> Iterator[Any]:
        """Like `iter_numpy`, with an OrtValue over the same memory in place of each array."""
        view = ortvalue_view if self._on_device is None else DeviceArray.ortvalue
        return self._pass(lambda blocks: batches(blocks, self._rows, view))

    def iter_bind(self, bind: Any, names: Iterable[str] | Mapping[Any, str]) -> Iterator[int]:
        """Bind each batch of one epoch in turn, by pointer.

        The memory lives until its name is bound again or the binding dies.

        Parameters
        ----------
        bind : IOBinding
            The public object or its C-level one.
        names : list or dict
            The inputs' names for X, y and the weights, in that order; further names are left
            alone. Or a dict from "X" (or X's keys), "y" and "sample_weight" to inputs' names.

        Yields
        ------
        int
            The number of rows in the batch that is now bound.
        """
        binding, inputs = PointerBinding(bind, self._device), input_names(names, self._rows)
        return self._pass(lambda blocks: bound_batches(blocks, binding, inputs))

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass start at the top of this epoch."""
        self._position.move_to(check_integer(epoch, "epoch", 0))

    def state_dict(self) -> dict[str, Any]:
        """The seed and the position after the last batch handed out, as a small JSON value."""
        place = {"epoch": self._position.epoch, "batch": self._position.done}
        return {"version": LOADER_STATE.version, "seed": self._seed, **place, **self._layout()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass, and only that one, start where `state_dict` was taken.

        The shard may differ. Another row count, batch size or mode raises ValueError.
        """
        self._check_state(state)
        self._seed, epoch, batch = (int(state[key]) for key in _POSITION)
        self._position.move_to(epoch, batch, resumes=True)

    def share(self, folder: str | os.PathLike[str] | None = None) -> Self:
        """A loader on memory-mapped files, which pickles as a reference to them.

        Any number of processes then read one copy of the data.

        Parameters
        ----------
        folder : path, optional
            Where to write the files, which are then kept. By default they are temporary, and go
            with `close`, the end of a ``with`` block, or this process's exit.
        """
        shared = object.__new__(type(self))
        if folder is not None:
            shared.__setstate__(self._stored(partial(kept_in, Path(folder))))
            return shared
        temporary = TemporaryFolder()
        try:
            shared.__setstate__(self._stored(partial(temporary.locate, self._files)))
        except BaseException:
            temporary.close()
            raise
        shared._folder = temporary
        return shared

    def close(self) -> None:
        """Remove the temporary files that `share` made for this loader. On a copy, do nothing."""
        if self._folder is not None:
            self._folder.close()

    @property
    def batch_size(self) -> int:
        """The batch size, as it was given."""
        return self._batching.batch_size

    @property
    def device(self) -> str:
        """The device's canonical name."""
        return str(self._device)

    @property
    def random_iter(self) -> bool | str:
        """True, False or "batches"."""
        return self._random_iter

    @property
    def n_batches(self) -> int:
        """The number of batches in the current epoch, which is the same for every shard."""
        return self._batch_count(self._position.epoch)

    @property
    def desc(self) -> list[tuple[tuple[int, ...], np.dtype]]:
        """The shape and type of each array: X or its values, y, then the weights."""
        return [(array.shape, array.dtype) for array in self._rows.arrays]

    @property
    def X_np(self) -> Any:
        """All of X: an array, a CSR matrix, or a dict of those."""
        return self._rows.split(self._rows.arrays)[0]

    @property
    def y_np(self) -> Any:
        """All of y: an array, a dict of them, or None."""
        return self._rows.split(self._rows.arrays)[1]

    @property
    def w_np(self) -> np.ndarray | None:
        """All of the weights, or None."""
        return self._rows.split(self._rows.arrays)[2]

    @property
    def data_np(self) -> Any:
        """All of the data, grouped as a batch is."""
        return self._rows.pack(self._rows.arrays)

    @property
    def X_ort(self) -> Any:
        """An OrtValue over `X_np`, or a dict of them."""
        return self._ortvalues(0)

    @property
    def y_ort(self) -> Any:
        """An OrtValue over `y_np`, or None."""
        return self._ortvalues(1)

    @property
    def w_ort(self) -> Any:
        """An OrtValue over `w_np`, or None."""
        return self._ortvalues(2)

    @property
    def data_ort(self) -> Any:
        """OrtValues over all of the data, grouped as a batch is."""
        return self._rows.pack([*map(self._ortvalue, range(len(self._rows.arrays)))])

    @property
    def _shard(self) -> tuple[int, int] | None:
        return self._batching.shard

    def _splits_pairs(self) -> bool:
        """Whether a batch's rows 0 and 1, 2 and 3 and so on may not be neighbours as stored."""
        if self._order is None:
            return self._random_iter is True and len(self) > 2
        epoch = self._position.epoch
        self._batch_count(epoch)
        order = self._order_ahead[epoch] if epoch in self._order_ahead else self._ask(epoch)
        pairs = order[: len(order) // 2 * 2].reshape(-1, 2) // 2
        return bool((pairs[:, 0] != pairs[:, 1]).any())

    def _ortvalues(self, part: int) -> Any:
        """Over X, y or the weights."""
        places = self._rows.split(range(len(self._rows.arrays)))[part]
        if isinstance(places, dict):
            return {key: self._ortvalue(place) for key, place in places.items()}
        return None if places is None else self._ortvalue(places)

    def _ortvalue(self, position: int) -> Any:
        if is_sparse(self._rows.arrays[position]):
            raise ValueError(
                "X is sparse, and is never made dense as a whole. Use iter_ortvalue() for its "
                "batches, or X_np for the matrix."
            )
        if self._on_device is None:
            return ortvalue_view(self._rows.arrays[position])
        if self._on_device.arrays is None:
            return DeviceArray.upload(self._rows.arrays[position], self._device).ortvalue()
        return self._on_device.arrays[position].ortvalue()

    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments, less the data."""
        return {
            "batch_size": self.batch_size,
            "device": self.device,
            "random_iter": self._random_iter,
            "seed": self._seed,
            "last_batch": self._batching.last_batch,
            "shard": self._shard,
            "order": self._order,
        }

    def _stored(self, locate: Locate) -> dict[str, Any]:
        self._files.check_whole()
        return {
            "version": LOADER_PICKLE.version,
            "rows": store_rows(self._rows, locate),
            "settings": self._settings(),
            "position": astuple(self._position),
            "attributes": {name: value for name, value in vars(self).items() if name[0] != "_"},
        }

    def _layout(self) -> dict[str, Any]:
        """What must be equal in two loaders for a position to mean the same rows."""
        return {
            "rows": len(self),
            "batch_size": self._batching.size(len(self)),
            "random_iter": self._random_iter if self._order is None else "order",
            "last_batch": self._batching.last_batch,
        }

    def _check_state(self, state: Mapping[str, Any]) -> None:
        if isinstance(state, Mapping) and "version" in state:
            LOADER_STATE.check(state["version"], "The state")
        if not (isinstance(state, Mapping) and state.keys() >= self.state_dict().keys()):
            raise ValueError(f"state is {state!r:.200}, but must be a loader's state_dict().")
        for key, ours in self._layout().items():
            if state[key] != ours:
                raise ValueError(
                    f"The state was saved with {key}={state[key]!r}, but this loader has "
                    f"{key}={ours!r}. Build it as the saved one was, or use set_epoch()."
                )
        _, epoch, batch = (check_integer(state[key], key, 0) for key in _POSITION)
        if batch >= (count := self._batch_count(epoch)):
            raise ValueError(f"The state is at batch {batch}, but epoch {epoch} has only {count}.")

    def _pass(self, deliver: Callable[[Iterator[Block]], Iterator[T]]) -> Iterator[T]:
        epoch, first = self._position.start_pass()
        blocks = (self._on_device or self._storage).blocks(*self._plan(epoch, first))
        return self._tracked(self._files.checking(deliver(blocks)), epoch, first)

    def _tracked(self, items: Iterator[T], epoch: int, first: int) -> Iterator[T]:
        count, position = self._batch_count(epoch), self._position
        for done, item in enumerate(items, first + 1):
            # An iterator that the loader has moved on from does not drag it back.
            if position.epoch == epoch and not position.resumes:
                # Small batches would feel a call for each.
                if done < count:
                    position.done = done
                else:
                    position.reach(epoch, done, count)
            yield item

    def _plan(self, epoch: int, first_batch: int) -> tuple[list[BatchRange], np.ndarray | None]:
        self._files.check_whole()
        indices, n = self._indices(epoch), len(self)
        by_batch = (self._seed, epoch) if indices is None and self._random_iter else None
        ranges = self._batching.ranges(
            n if indices is None else len(indices), first_batch, by_batch
        )
        return ranges, indices

    def _plain_blocks(self) -> Iterator[Block]:
        """Every row of this shard once, as stored. Advances nothing."""
        ranges = replace(self._batching, last_batch="short").ranges(len(self))
        return self._files.checking(self._storage.blocks(ranges, None))

    def _indices(self, epoch: int) -> np.ndarray | None:
        """The epoch's row order, or None where rows stay as stored."""
        if self._order is not None:
            return self._order_ahead.pop(epoch) if epoch in self._order_ahead else self._ask(epoch)
        return permutation(len(self), self._seed, epoch) if self._random_iter is True else None

    def _ask(self, epoch: int) -> np.ndarray:
        assert self._order is not None
        indices = check_indices(self._order(epoch), len(self), epoch)
        self._order_lengths[epoch] = len(indices)
        return indices

    def _batch_count(self, epoch: int) -> int:
        if self._order is not None and epoch not in self._order_lengths:
            # Kept for the pass, because a second call could give other rows.
            self._order_ahead = {epoch: self._ask(epoch)}
        return self._batching.count(self._order_lengths.get(epoch, len(self)))
