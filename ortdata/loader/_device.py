"""Rows that live on a device."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ortdata._runtime import Device, DeviceArray, gather
from ortdata.loader._blocks import Block, HostStorage
from ortdata.loader._ingest import is_sparse
from ortdata.loader._order import BatchRange

# Large enough to spread the cost of allocating a block and of launching its copy.
DEVICE_BLOCK_BYTES = 16 * 1024 * 1024
# CUDA kernels of the runtime count elements in 32 bits.
_MAX_ELEMENTS = 2**31 - 1


class DeviceStorage:
    """One upload of each array. Sparse data is never dense as a whole, and goes block by block."""

    def __init__(self, arrays: tuple[Any, ...], device: Device) -> None:
        self._device = device
        self._host = HostStorage(arrays, DEVICE_BLOCK_BYTES)
        self.arrays = None if any(map(is_sparse, arrays)) else self._upload(arrays)

    def blocks(self, ranges: Sequence[BatchRange], indices: np.ndarray | None) -> Iterator[Block]:
        """The batches that `HostStorage.blocks` gives, in the device's memory."""
        if self.arrays is None:
            for block in self._host.blocks(ranges, indices):
                yield block._replace(arrays=self._upload(block.arrays))
        elif indices is None:
            for block in self._host.blocks(ranges, None):
                yield block._replace(arrays=self.arrays)
        else:
            for chosen, starts, rows in self._host.selections(ranges, indices):
                numbers = DeviceArray.upload(chosen.astype(np.int64), self._device)
                yield Block(tuple(gather(array, numbers) for array in self.arrays), starts, rows)

    def _upload(self, arrays: tuple[np.ndarray, ...]) -> tuple[DeviceArray, ...]:
        if (largest := max(array.size for array in arrays)) > _MAX_ELEMENTS:
            raise ValueError(
                f"An array has {largest} elements, but one on {self._device} may have "
                f"{_MAX_ELEMENTS}. Give the loader device='cpu': a CUDA trainer then takes the "
                "data in blocks."
            )
        # An autoencoder's X is its y as well.
        distinct = {id(array): array for array in arrays}
        uploaded = {key: DeviceArray.upload(array, self._device) for key, array in distinct.items()}
        return tuple(uploaded[id(array)] for array in arrays)
