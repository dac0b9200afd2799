"""A folder of images, with a subfolder for each class, as a source."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ortdata._excerpts import quote_some
from ortdata._extras import require
from ortdata.data._container import Container
from ortdata.data._dataset import Dataset
from ortdata.data._sources import images
from ortdata.data._stage import Source
from ortdata.loader import check_integer

# With those that Pillow may lack a decoder for: such a file is named, and not left out in silence.
_SUFFIXES = {*images.SUFFIXES, ".jfif", ".jpe", ".jp2", ".pgm", ".ppm", ".avif", ".heic", ".heif"}
_SUFFIXES -= {".npy"}
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}


def read_images(
    folder: str | os.PathLike[str], size: int | Sequence[int], *, normalize: bool = False
) -> Dataset:
    """A Dataset that reads a folder of images on demand. Each subfolder holds a class.

    An element has ``image``, which is RGB in uint8 of shape (3, height, width), and ``label``,
    an index into the result's ``classes``: the subfolders' names, sorted. Each image is turned
    upright by its EXIF data, scaled to cover `size`, and cropped at its centre. What is clear
    becomes white. Hidden files, and those with no image's suffix, are left out.

    Parameters
    ----------
    folder : path
    size : int, or (height, width)
    normalize : bool, default False
        Give images as float32 in [0, 1].
    """
    lengths = [size, size] if np.ndim(size) == 0 else list(size)  # type: ignore[arg-type]
    if len(lengths) != 2:
        raise ValueError(f"size is {size!r:.80}, but must be a number, or (height, width).")
    paths, names = labelled_images(folder)
    classes, labels = np.unique(names, return_inverse=True)
    lengths = [check_integer(length, "size", 1) for length in lengths]
    dataset = Dataset(ImageSource([path.absolute() for path in paths], labels, lengths, normalize))
    vars(dataset)["classes"] = classes.tolist()
    return dataset


def image_files(folder: str | os.PathLike[str]) -> list[Path]:
    """The images in a folder, at any depth, in an order that is the same on every system."""
    top = Path(folder).expanduser()
    if not (found := _images_under(top, frozenset())):
        raise ValueError(f"{top} has no images, such as .jpg or .png files.")
    return found


def labelled_images(folder: str | os.PathLike[str]) -> tuple[list[Path], list[str]]:
    """The images in a folder's subfolders, and the name of each one's subfolder."""
    top = Path(folder).expanduser()
    places = {path: path.relative_to(top).parts for path in image_files(top)}
    classes = {path: parts[0] for path, parts in places.items() if len(parts) > 1}
    if not classes:
        raise ValueError(f"{top} needs a subfolder for each class, but all its images lie in it.")
    if {name.lower() for name in classes.values()} <= _SPLITS:
        raise ValueError(
            f"{top} has the subfolders {quote_some(sorted({*classes.values()}))}, which are splits "
            "and not classes. Give the one that has a subfolder for each class."
        )
    if loose := [path.name for path in places if path not in classes]:
        warnings.warn(f"Left out, as in no subfolder of {top}: {quote_some(loose)}.", stacklevel=3)
    return list(classes), list(classes.values())


def _images_under(folder: Path, above: frozenset[Path]) -> list[Path]:
    """`above` ends a link that leads back to a folder that holds it."""
    if (real := folder.resolve()) in above:
        return []
    found = []
    for name in sorted(os.listdir(folder)):
        # macOS puts a copy of each file's metadata in a zip file's __MACOSX.
        if name.startswith(".") or name == "__MACOSX":
            continue
        if (path := folder / name).is_dir():
            found += _images_under(path, above | {real})
        elif path.suffix.lower() in _SUFFIXES:
            found.append(path)
    return found


class ImageSource(Source, kind="images"):
    """Image files with their labels, each brought to one `size` as it is read."""

    def __init__(
        self, paths: list[Path], labels: np.ndarray, size: list[int], normalize: bool
    ) -> None:
        self.paths, self.labels, self.size, self.normalize = paths, labels, size, normalize

    def count(self) -> int:
        return len(self.paths)

    def rows(self, indices: np.ndarray) -> Container:
        fit, width_first = require("PIL.ImageOps", "images").fit, tuple(self.size[::-1])
        fitted = (fit(images.rgb_image(self.paths[index]), width_first) for index in indices)
        pixels = np.stack([images.as_array(image, self.normalize) for image in fitted])
        return Container(image=pixels, label=self.labels[indices])

    def contents(self) -> object:
        return self.paths, self.labels
