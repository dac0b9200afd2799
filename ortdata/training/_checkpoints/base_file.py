"""The model file that an adapter's checkpoint names, in place of holding it."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import onnx

from ortdata._disk import Stamp, protect, stamps
from ortdata._excerpts import quote_path
from ortdata._folders import external_data, located
from ortdata._onnx.model import ModelSource

_NEEDED = "the base model of an adapter, whose checkpoints cannot open without it"


@dataclass(frozen=True)
class BaseFile:
    """A model's file and its external data, as they were when a trainer read them."""

    files: list[Path]
    stamps: list[Stamp]

    @classmethod
    def of(cls, source: ModelSource) -> Self | None:
        """None unless the source is the path of a model, which the importer then reports."""
        source = located(source)
        if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):
            return None
        # Not resolved: in a Hugging Face cache, external data lies beside the link.
        path = Path(source).absolute()
        files = [path, *(path.parent / location for location in external_data(path))]
        return cls(files, stamps(files)) if all(file.is_file() for file in files) else None

    @cached_property
    def sha256(self) -> str:
        """Of the files as they are when it is first asked for, as a fit may never need it."""
        digests = []
        with suppress(FileNotFoundError):
            for file in self.files:
                with open(file, "rb") as content:
                    digests.append(hashlib.file_digest(content, "sha256").hexdigest())
        return "+".join(digests)

    @property
    def is_unchanged(self) -> bool:
        """Whether the files, and so their hash, are still those that the trainer read."""
        # Hashed first, so that the stamps show a change while it was taken too.
        return bool(self.sha256) and stamps(self.files) == self.stamps

    def reference(self) -> dict[str, str]:
        """What a checkpoint stores. It depends on the files from now on, so they are protected."""
        protect(self.files, _NEEDED)
        return {"path": str(self.files[0]), "sha256": self.sha256}


def find_base(reference: dict[str, str], moved_to: ModelSource | None) -> ModelSource:
    """The model that a checkpoint was trained on, once it has shown the same hash."""
    source = reference["path"] if moved_to is None else moved_to
    if isinstance(source, onnx.ModelProto | bytes):
        content = source if isinstance(source, bytes) else source.SerializeToString()
        name, found = "the model that is given", hashlib.sha256(content).hexdigest()
    elif (file := BaseFile.of(source)) is not None:
        name, found = quote_path(source), file.sha256
        if found == reference["sha256"]:
            protect(file.files, _NEEDED)
    else:
        raise ValueError(
            f"it holds an adapter, and its base model is not at {quote_path(source)}. Give the "
            "model's path as Trainer.load(model=...)"
        )
    if found != reference["sha256"]:
        raise ValueError(
            f"it holds an adapter for another file than {name}, by their SHA-256. Give the path "
            "of the file that it was trained on as Trainer.load(model=...)"
        )
    return source
