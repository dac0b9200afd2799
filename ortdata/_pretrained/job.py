"""What an estimator of a pretrained model must know of its task."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ortdata._disk import FilePath
from ortdata._folders import MANIFEST, Folder
from ortdata._onnx.model import ModelSource
from ortdata._step import LossSource
from ortdata.data import Container, Dataset
from ortdata.training import Trainer

# Changes to a folder's JSON files, by their names.
Configs = dict[str, Any]


class RowError(ValueError):
    """A fault in one row of X or y, counted from 0. `fault` continues "Row 3 ..."."""

    def __init__(self, row: int, fault: str) -> None:
        super().__init__(row, fault)
        self.row, self.fault = row, fault

    def __str__(self) -> str:
        return f"Row {self.row} {self.fault}"


class Job:
    """One task, bound to one model's folder: its model, its loss, and its rows as batches."""

    # As `ortdata tune` names it. A saved folder records it.
    kind: str
    loss: LossSource
    # What validation goes by, in place of the loss.
    metric: str | None = None
    # The default peak rates: of a model's own weights, and of an adapter or a head alone.
    learning_rate, adapter_learning_rate = 1e-4, 1e-3
    needs_adapter = False
    # Patterns of the layers that `model` has added or kept as the head. They always train.
    head: Sequence[str] = ()
    # The least peak rate of a head that starts at random.
    head_learning_rate = 0.0
    # The weights that train only if `trainable` names them.
    frozen: Sequence[str] = ()
    # As in `Trainer`. `model` may set them too.
    constants: dict[str, Any] | None = None

    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def model(self, file: Path, seed: int | None) -> ModelSource:
        """The model to train, or with no seed, to use as it is."""
        return file

    def examples(self, X: Any, y: Any) -> Container:
        """All the rows, checked and encoded. y is None where only the outputs are wanted."""
        raise NotImplementedError

    def spare_rows(self, examples: Container) -> np.ndarray:
        """The rows that may be held out. Two always train, as a passage needs another."""
        return np.arange(2, examples.n_rows)

    def checksums(self, examples: Container) -> np.ndarray:
        """A number for each row, which duplicates share: by default, of its first text's tokens."""
        ids = examples["X/ids"]
        return np.array([*map(zlib.crc32, ids[:, 0] if ids.ndim == 3 else ids)])

    def batch(self, rows: Container, rng: np.random.Generator | None) -> tuple[Any, ...]:
        """Some examples as the trainer takes them. There is no `rng` outside training."""
        return (rows["X"], rows["y"]) if "y" in rows else (rows["X"],)

    def batches(
        self, examples: Container, size: int, seed: int | None, trainer: Trainer
    ) -> Dataset:
        """Shuffled for training, or with no seed, in order."""
        rows = Dataset.from_arrays(examples)
        if seed is None:
            return rows.batch(size).map(lambda batch: self.batch(batch, None))
        return rows.shuffle(seed).batch(size).random_map(self.batch, seed)

    def outputs(self, examples: Container, size: int, trainer: Trainer) -> np.ndarray:
        return trainer.predict(self.batches(examples, size, None, trainer))

    def notes(self) -> dict[str, Any]:
        """What ortdata itself needs to know of a saved folder, as JSON values."""
        return {"kind": self.kind}

    def configs(self) -> Configs:
        """What a saved folder must tell other programs, besides what the base's does."""
        return {}

    def save(
        self, trainer: Trainer, target: FilePath, notes: dict[str, Any], **options: Any
    ) -> None:
        """`options` are those of `Trainer.save_folder`."""
        configs = self.configs() | {MANIFEST: {"estimator": self.notes() | notes}}
        trainer.save_folder(target, configs=configs, **options)
