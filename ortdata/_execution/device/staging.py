"""Puts a loader's rows where a step on the device can gather them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np

from ortdata._execution.feed import LoaderFeed
from ortdata._runtime import Device, DeviceArray, Scratch, copy
from ortdata.loader import DEVICE_BLOCK_BYTES, Block, HostStorage, OrtDataLoader


@dataclass(frozen=True)
class Pooled:
    """Stands for `host[order]` in a block. Row k of `host` is also row `offset + k` of the pool."""

    host: np.ndarray
    pool: DeviceArray
    order: np.ndarray | None = None
    offset: int = 0

    @property
    def dtype(self) -> np.dtype:
        return self.host.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.host if self.order is None else self.order), *self.host.shape[1:])

    def __getitem__(self, positions: Any) -> np.ndarray:
        return self.host[positions if self.order is None else self.order[positions]]

    def in_pool(self, positions: np.ndarray) -> np.ndarray:
        return (positions if self.order is None else self.order[positions]) + self.offset


class PoolFeed(LoaderFeed):
    """A loader's blocks, as `Pooled` arrays."""

    def __init__(self, loader: OrtDataLoader, device: Device) -> None:
        super().__init__(loader)
        storage = loader._on_device if loader._device == device else None
        self._resident = None if storage is None else storage.arrays
        self._scratches = [Scratch(device) for _ in loader._rows.arrays]

    def _blocks(self, epoch: int, first_batch: int) -> Iterator[Block]:
        arrays, (ranges, order) = self._loader._rows.arrays, self._loader._plan(epoch, first_batch)
        if self._resident is not None:
            pairs = zip(arrays, self._resident, strict=True)
            pooled = tuple(Pooled(host, pool, order) for host, pool in pairs)
            return (Block(pooled, *span) for span in ranges)  # type: ignore[arg-type]
        storage = HostStorage(arrays, DEVICE_BLOCK_BYTES)
        half = max(storage.batches_per_block(span) * span.rows for span in ranges)
        pools = [
            scratch.shaped((2 * half, *array.shape[1:]), array.dtype)
            for scratch, array in zip(self._scratches, arrays, strict=True)
        ]
        return _staged(storage.gathered(ranges, order), pools, half)


def _staged(blocks: Iterator[Block], pools: list[DeviceArray], half: int) -> Iterator[Block]:
    """While the steps read one half of each pool, a thread fills the other with the next block.

    A copy has ended before its block is handed out. A half is written again only once the block
    after it has been asked for, and so its steps have ended.
    """
    offsets = cycle([0, half])

    def stage() -> Block | None:
        if (block := next(blocks, None)) is None:
            return None
        offset, pairs = next(offsets), list(zip(block.arrays, pools, strict=True))
        for host, pool in pairs:
            copy(host, pool[offset : offset + len(host)])
        return block._replace(arrays=tuple(Pooled(*pair, offset=offset) for pair in pairs))

    with ThreadPoolExecutor(1, "ortdata-staging") as thread:
        block = stage()
        while block is not None:
            following = thread.submit(stage)
            yield block
            block = following.result()
