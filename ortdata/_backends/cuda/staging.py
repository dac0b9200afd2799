"""Puts rows and tables where a step on the device can gather them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from ortdata._runtime import Device, DeviceArray, Scratch, copy
from ortdata.loader import DEVICE_BLOCK_BYTES, BatchRange, Block, HostStorage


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


class Staging:
    """Puts what a replay reads at addresses that stay."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._scratches: dict[object, Scratch] = defaultdict(partial(Scratch, device))

    def blocks(
        self,
        arrays: tuple[Any, ...],
        resident: Sequence[DeviceArray] | None,
        ranges: Sequence[BatchRange],
        order: np.ndarray | None,
    ) -> Iterator[Block]:
        """A loader's batches, as `Pooled` arrays. `resident` is its own copy on some device."""
        if resident and resident[0].device == self._device:
            pooled = tuple(Pooled(*pair, order) for pair in zip(arrays, resident, strict=True))
            return (Block(pooled, *span) for span in ranges)  # type: ignore[arg-type]
        storage = HostStorage(arrays, DEVICE_BLOCK_BYTES)
        half = max(storage.batches_per_block(span) * span.rows for span in ranges)
        pools = [
            self._scratches["pool", index].shaped((2 * half, *array.shape[1:]), array.dtype)
            for index, array in enumerate(arrays)
        ]
        return _staged(storage.gathered(ranges, order), pools, half)

    def pooled(self, block: Block) -> Block:
        """A batch that does not come from a loader is uploaded now."""
        if isinstance(block.arrays[0], Pooled):
            return block
        arrays = (Pooled(x, self.table((at, x.dtype), x)) for at, x in enumerate(block.arrays))
        return block._replace(arrays=tuple(arrays))

    def table(self, key: object, values: np.ndarray, lines: int | None = None) -> DeviceArray:
        """The values on the device. With `lines`, they are the start of a table that long."""
        shape = values.shape if lines is None else (lines, *values.shape[1:])
        table = self._scratches[key].shaped(shape, values.dtype)
        (table if lines is None else table[: len(values)]).write(values)
        return table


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
