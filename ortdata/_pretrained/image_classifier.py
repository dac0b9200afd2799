"""Fine-tunes a vision model to classify images."""

import os
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from ortdata import layers
from ortdata._folders import Folder
from ortdata._onnx.importer import import_model
from ortdata._onnx.model import Model
from ortdata._onnx.parameters import Matcher
from ortdata._options import check_flag
from ortdata._pretrained.classifier import (
    POOLED_OUTPUTS,
    ClassifierJob,
    PretrainedClassifier,
)
from ortdata._pretrained.job import Configs, RowError
from ortdata._pretrained.pixels import Preprocessing
from ortdata._runtime import default_threads
from ortdata._system import memory_bytes
from ortdata.data import Container, Dataset, labelled_images, rgb_image
from ortdata.training import Trainer, model_of

# Decoded images are kept in this share of the memory. The others are decoded for each batch.
_KEPT_SHARE = 1 / 8
# Each holds a whole photo, several times over.
_MAX_DECODERS = 8


@dataclass(frozen=True)
class _Row:
    """Hides an image from numpy, which would take it for an array."""

    number: int
    image: Any


class _Pooled(layers.Layer):
    """The mean over a convolution's positions or a transformer's tokens, if there are any."""

    def forward(self, x: Any, parameters: Any) -> Any:
        return x if x.ndim == 2 else x.mean((2, 3) if x.ndim == 4 else 1)


class ImageJob(ClassifierJob):
    kind, architecture = "images", "ForImageClassification"
    new_head_learning_rate = 5e-3

    def __init__(self, folder: Folder, y: Any, augments: bool, threads: int | None) -> None:
        super().__init__(folder, y)
        self._preprocessing = Preprocessing.of(folder)
        self._augments, self._threads = augments, threads

    def imported(self, file: Path) -> Model:
        model, wanted = import_model(file), (3, *self._preprocessing.crop)
        shapes = {name: port.shape for name, port in model.inputs.items()}
        shape = next(iter(shapes.values()), None) or (None,) * 4
        fits = all(n in (None, own) for n, own in zip(shape[1:], wanted, strict=False))
        if len(shapes) != 1 or len(shape) != 4 or not fits:
            raise ValueError(
                f"The model of {self.folder.name!r} takes {shapes!r:.200}, but must take one "
                f"input of images, which its configs give the shape {(None, *wanted)}."
            )
        # A convolutional network's rate undoes what a transformer has learnt.
        if sum(node.op_type.endswith(("Softmax", "Attention")) for node in model.nodes) > 1:
            self.learning_rate = 2e-5
        return model

    def features(self, model: Model) -> tuple[list[layers.Layer], dict[str, Any]]:
        return [_Pooled()], {"after": next((x for x in POOLED_OUTPUTS if x in model.outputs), None)}

    def examples(self, X: Any, y: Any) -> Container:
        """With labels, each image is decoded now, so that a broken one is found before training."""
        rows = np.array([_Row(*each) for each in enumerate(_listed(X))], object)
        if y is None:
            return Container(X=rows)
        targets, checksums = self.targets(y, len(rows)), np.zeros(len(rows), np.int64)
        # An image that Pillow has opened and not yet loaded cannot be shared by threads.
        are_files = all(isinstance(row.image, str | os.PathLike) for row in rows)
        threads = min(self._threads or default_threads(), _MAX_DECODERS) if are_files else 1
        room = memory_bytes() * _KEPT_SHARE
        with ThreadPoolExecutor(threads) as pool:
            for at, image in enumerate(pool.map(self._decoded, rows)):
                pixels = np.asarray(image)
                # They tell duplicates, and whether a checkpoint is resumed on the same images.
                checksums[at] = zlib.crc32(pixels.data)
                if (room := room - pixels.nbytes) >= 0:
                    rows[at] = _Row(at, pixels)
        return Container(X=rows, y=targets, checksum=checksums)

    def checksums(self, examples: Container) -> np.ndarray:
        return examples["checksum"]

    def batch(self, rows: Container, rng: np.random.Generator | None) -> tuple[Any, ...]:
        pixels = [self._preprocessing.pixels(self._decoded(row), rng) for row in rows["X"]]
        return (np.stack(pixels), rows["y"]) if "y" in rows else (np.stack(pixels),)

    def batches(
        self, examples: Container, size: int, seed: int | None, trainer: Trainer
    ) -> Dataset:
        """A frozen body gets the same pixels in each epoch, so that it runs only in the first."""
        if seed is None or (self._augments and self._body_trains(trainer)):
            return super().batches(examples, size, seed, trainer).prefetch()
        shuffled = Dataset.from_arrays(examples).shuffle(seed).batch(size)
        return shuffled.map(lambda rows: self.batch(rows, None)).prefetch()

    def configs(self) -> Configs:
        configs, names = super().configs(), [*map(str, self.labels)]
        if "pretrained_cfg" in self.folder.config("config.json"):
            configs["config.json"] |= {"num_classes": len(names), "label_names": names}
        return configs

    def _body_trains(self, trainer: Trainer) -> bool:
        matcher, names = Matcher(model_of(trainer).objective.model), trainer.trainable
        return bool(set(names).difference(*(matcher.matching(each, names) for each in self.head)))

    def _decoded(self, row: _Row) -> Any:
        try:
            return self._preprocessing.reduced(rgb_image(row.image))
        except (OSError, ValueError) as error:
            raise RowError(row.number, f"has a bad image: {error}") from error


def _listed(X: Any) -> list[Any]:
    if len(getattr(X, "columns", ())) == 1:
        X = X[X.columns[0]]
    if isinstance(X, str | os.PathLike) or not isinstance(X, Iterable):
        raise ValueError(f"X is {X!r:.200}, but must be a list of images, or of their paths.")
    if not (listed := list(X)):
        raise ValueError("X has no images, but at least one is needed.")
    return listed


def _labelled(X: Any, y: Any = None) -> tuple[Any, Any]:
    return labelled_images(X) if y is None and isinstance(X, str | os.PathLike) else (X, y)


@dataclass(eq=False, repr=False)
class OrtImageClassifier(PretrainedClassifier):
    """Fine-tunes a published vision model to classify images.

    X lists paths, Pillow images or arrays of pixels, and y has a label for each. `fit`, `score` and
    `validation` also take a folder with a subfolder for each class, as `data.read_images` does.
    Images are resized and scaled as the model's ``preprocessor_config.json`` states, or timm's
    ``config.json``. A head whose labels are y's stays, any other is replaced, and a bare backbone
    gets one. Before any fit, a model with a head and labels predicts as it is.

    The other parameters and the attributes are `OrtTextClassifier`'s, but for `max_length`.

    Parameters
    ----------
    learning_rate : float, optional
        By default 1e-4, or 2e-5 for a transformer. A new head's is at least 5e-3.
    augment : bool
        Train on random crops and left-right flips, unless only the head trains. Turn it off where
        a mirror changes the class, as for letters.
    """

    _: KW_ONLY
    augment: bool = True

    __module__ = "ortdata"

    def fit(self, X: Any, y: Any = None, *, validation: Any = None) -> Self:
        """Fine-tune on images and labels, or on a folder, starting from `model`."""
        if isinstance(validation, str | os.PathLike):
            validation = _labelled(validation)
        return super().fit(*_labelled(X, y), validation=validation)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The accuracy on images and labels, or on a folder."""
        return super().score(*_labelled(X, y), sample_weight)

    def _job(self, folder: Folder, y: Any) -> ImageJob:
        check_flag("augment", self.augment)
        return ImageJob(folder, y, self.augment, self.threads)
