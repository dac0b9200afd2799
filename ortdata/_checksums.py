"""Checksums that tell one array from another, where nobody forges them."""

import zlib

import numpy as np


def checksum(array: np.ndarray) -> int:
    """A CRC-32 of the array's type, shape and values."""
    plain = np.ascontiguousarray(array.astype(str) if array.dtype == object else array)
    header = f"{plain.dtype} {array.shape}".encode()
    return zlib.crc32(plain.reshape(-1).view(np.uint8).data, zlib.crc32(header))


def unseeded_note(weight: np.ndarray) -> str:
    """The doc string of a weight that was sampled with no seed. Any other value voids it."""
    return f"Sampled with no seed: {checksum(weight):08x}"
