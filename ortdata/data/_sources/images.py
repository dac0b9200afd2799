"""Decodes images and `.npy` files: as they are stored, or as the 8-bit RGB that models take."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ortdata._extras import require

SUFFIXES = (".npy", ".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")

# Pillow's modes whose values are not intensities, and what each is read as.
_READ_AS = {"1": "L", "P": "RGB", "PA": "RGBA", "CMYK": "RGB", "YCbCr": "RGB"}
_CHANNELS = (1, 3, 4)


def names_array_file(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower().endswith(SUFFIXES)


def decode(path: str | os.PathLike[str], normalize: bool = False) -> np.ndarray:
    """A `.npy` file's array, or an image as (channels, height, width), the layout of ONNX.

    `normalize` turns an image into float32, and scales unsigned pixels to [0, 1].
    """
    with _naming(path):
        if os.fspath(path).lower().endswith(".npy"):
            return np.load(path)
        image = _opened(path)
        return as_array(image.convert(_READ_AS.get(image.mode, image.mode)), normalize)


def as_array(image: Any, normalize: bool = False) -> np.ndarray:
    pixels = np.atleast_3d(np.asarray(image))
    pixels = pixels.transpose(2, 0, 1).astype(pixels.dtype.newbyteorder("="), order="C")
    if not normalize:
        return pixels
    brightest = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
    return pixels.astype(np.float32) / np.float32(brightest)


def rgb_image(source: Any) -> Any:
    """An upright Pillow image in RGB, from a path, an image or an array. What is clear is white."""
    if isinstance(source, str | os.PathLike):
        with _naming(source):
            return _in_rgb(_opened(source))
    if isinstance(source, _pillow().Image):
        return _in_rgb(_upright(source))
    if not isinstance(source, np.ndarray):
        raise ValueError(f"{source!r:.80} is not a path, a Pillow image or an array of pixels.")
    return _in_rgb(_from_array(source))


def _pillow() -> Any:
    return require("PIL.Image", "images")


@contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ImportError):
        raise
    # Pillow's decoders raise many kinds, and one of its own for too many pixels.
    except Exception as error:
        raise ValueError(f"{os.fspath(path)} cannot be decoded: {error}") from error


def _opened(path: str | os.PathLike[str]) -> Any:
    with _pillow().open(path) as image:
        return _upright(image)


def _upright(image: Any) -> Any:
    return require("PIL.ImageOps", "images").exif_transpose(image)


def _in_rgb(image: Any) -> Any:
    # Pillow's own conversion clips these modes at 255.
    if image.mode.startswith("I"):
        image = _from_array(_in_8_bits(np.asarray(image), 2**16 - 1))
    elif image.mode == "F":
        image = _from_array(np.asarray(image))
    if image.has_transparency_data:
        white = _pillow().new("RGBA", image.size, "white")
        image = _pillow().alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _from_array(pixels: np.ndarray) -> Any:
    shape, pixels = pixels.shape, np.atleast_3d(pixels)
    if pixels.shape[-1] not in _CHANNELS:
        pixels = np.moveaxis(pixels, 0, -1)
    if len(shape) not in (2, 3) or pixels.shape[-1] not in _CHANNELS or not pixels.size:
        raise ValueError(
            f"An array of shape {shape} is no image. It needs a height and a width, and may have "
            "1, 3 or 4 channels before or after them."
        )
    is_16_bit = pixels.dtype.kind == "u" and pixels.itemsize == 2
    brightest = 1 if pixels.dtype.kind in "bf" else 2**16 - 1 if is_16_bit else 255
    pixels = pixels if pixels.dtype == np.uint8 else _in_8_bits(pixels, brightest)
    return _pillow().fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _in_8_bits(pixels: np.ndarray, brightest: int) -> np.ndarray:
    if pixels.dtype.kind not in "biuf" or not 0 <= pixels.min() <= pixels.max() <= brightest:
        raise ValueError(f"Pixels of type {pixels.dtype} must lie between 0 and {brightest}.")
    return np.rint(pixels * np.float32(255 / brightest)).astype(np.uint8)
