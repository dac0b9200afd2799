"""Decodes the image and `.npy` files that a table's cell or a frame names."""

import os

import numpy as np

from ortdata._extras import require

SUFFIXES = (".npy", ".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")

# Pillow's modes whose values are not intensities, and what each is read as.
_READ_AS = {"1": "L", "P": "RGB", "PA": "RGBA", "CMYK": "RGB", "YCbCr": "RGB"}


def names_array_file(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower().endswith(SUFFIXES)


def decode(path: str | os.PathLike[str], normalize: bool = False) -> np.ndarray:
    """A `.npy` file's array, or an image as (channels, height, width), the layout of ONNX.

    `normalize` turns an image into float32, and scales unsigned pixels to [0, 1].
    """
    try:
        if os.fspath(path).lower().endswith(".npy"):
            return np.load(path)
        pixels = _read_image(path)
    except FileNotFoundError:
        raise
    except (OSError, ValueError, EOFError, SyntaxError) as error:
        raise ValueError(f"{os.fspath(path)} cannot be decoded: {error}") from error
    if not normalize:
        return pixels
    brightest = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
    return pixels.astype(np.float32) / np.float32(brightest)


def _read_image(path: str | os.PathLike[str]) -> np.ndarray:
    with require("PIL.Image", "images").open(path) as image:
        upright = require("PIL.ImageOps", "images").exif_transpose(image)
        if upright.mode in _READ_AS:
            upright = upright.convert(_READ_AS[upright.mode])
        pixels = np.atleast_3d(np.asarray(upright))
    return pixels.transpose(2, 0, 1).astype(pixels.dtype.newbyteorder("="), order="C")
