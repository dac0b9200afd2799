"""How a pass's elements reach the caller: ahead of time or not, and on which devices."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from ortdata._runtime import Device, DeviceArray, ortvalue_view
from ortdata.data import _trees
from ortdata.data._prefetch.workers import Workers
from ortdata.data._stage import Stage
from ortdata.data._trees import Tree


@dataclass(frozen=True)
class Delivery:
    """How elements reach the caller: computed ahead or not, and as arrays or on devices."""

    prefetch: int = 0
    workers: int = 0
    devices: Device | tuple[Device, ...] | None = None

    def place(self, element: Tree) -> Any:
        if self.devices is None:
            return element
        if isinstance(self.devices, Device):
            return _on_device(element, self.devices)
        shares = np.array_split(np.arange(_trees.n_rows(element)), len(self.devices))
        pairs = zip(shares, self.devices, strict=True)
        return [_on_device(_trees.take(element, rows), device) for rows, device in pairs]

    def elements(
        self, stage: Stage, indices: Iterable[int], epoch: int, spare: list[Workers]
    ) -> Generator[Any, None, None]:
        """Workers that finish their pass go into `spare`, for the next one. Others are stopped."""
        if self.prefetch:
            return self._ahead(stage, indices, epoch, spare)
        if self.devices is None:
            return (stage.get(index, epoch) for index in indices)
        return (self.place(stage.get(index, epoch)) for index in indices)

    def _ahead(
        self, stage: Stage, indices: Iterable[int], epoch: int, spare: list[Workers]
    ) -> Generator[Any, None, None]:
        workers = self._hire(stage, spare)
        get: Callable[[int, int], Tree] = workers.get if workers else stage.get
        threads = ThreadPoolExecutor(max(1, self.workers), "ortdata-prefetch")
        futures = (threads.submit(lambda i: self.place(get(i, epoch)), index) for index in indices)
        finished = False
        try:
            pending = deque(islice(futures, max(self.prefetch, self.workers)))
            while pending:
                element = pending.popleft().result()
                pending.extend(islice(futures, 1))
                if finished := not pending:
                    threads.shutdown()
                    spare += [workers] if workers else []
                yield element
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            if workers and not finished:
                workers.close()
            # The garbage collector may close this generator on one of these very threads.
            with suppress(RuntimeError):
                threads.shutdown()

    def _hire(self, stage: Stage, spare: list[Workers]) -> Workers | None:
        if not self.workers:
            return None
        while spare:
            if (workers := spare.pop()).can_serve(stage):
                workers.pass_number += 1
                return workers
            workers.close()
        return Workers(stage, self.workers)


def _on_device(element: Tree, device: Device) -> Tree:
    leaves, structure = _trees.flatten(element)
    named = zip(leaves, _trees.names(structure), strict=True)
    return structure.unflatten([_ortvalue(leaf, name, device) for leaf, name in named])


def _ortvalue(leaf: Any, name: str, device: Device) -> Any:
    array = np.asarray(leaf, object if isinstance(leaf, list) else None)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"to_device needs regular arrays of numbers, but {name!r} has type {array.dtype}. "
            "Convert it or leave it out, with map() or supervised()."
        )
    array = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
    if device.has_own_memory:
        return DeviceArray.upload(array, device).ortvalue()
    return ortvalue_view(array)
