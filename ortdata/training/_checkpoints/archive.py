"""The checkpoint file: a zip of ONNX, safetensors and JSON, so that opening it runs no code."""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from ortdata import losses, optim
from ortdata._disk import replacing
from ortdata._formats import CHECKPOINT
from ortdata.training._checkpoints.plain_values import Stored

FilePath = str | os.PathLike[str]
Arrays = dict[str, np.ndarray]

_FORMAT = "ortdata checkpoint"
_JSON, _MODEL, _ARRAYS = "checkpoint.json", "model.onnx", "state.safetensors"
_CANNOT_HOLD = "A checkpoint holds JSON values and arrays of numbers, and cannot hold {}."
_NOT_JSON = (UnicodeError, json.JSONDecodeError)
# The only classes that a file can name.
_CLASSES = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (losses, optim)
    for name in module.__all__
}
_NAMES = {kind: name for name, kind in _CLASSES.items()}


class Outline(NamedTuple):
    steps: int
    fingerprint: str


def write(path: FilePath, stored: Stored, fingerprint: str) -> None:
    """The old file stays whole until the new one is on the disk."""
    described = {"format": _FORMAT, "fingerprint": fingerprint, **stored}
    model = described.pop("model")
    text, arrays = _to_json(described | {"settings": _without_code(stored["settings"])})
    try:
        with replacing(path) as draft, zipfile.ZipFile(draft, "x") as archive:
            archive.writestr(_JSON, text)
            archive.writestr(_MODEL, model)
            archive.writestr(_ARRAYS, safetensors.numpy.save(arrays))
    except OSError as error:
        message = f"Cannot save the checkpoint, and any earlier one is kept: {error.strerror}"
        raise type(error)(error.errno, message, os.fspath(path)) from error


def read(path: FilePath) -> Stored:
    with refusing(path):
        text, model, arrays = _members(path, _MODEL, _ARRAYS)
        return _from_json(text, safetensors.numpy.load(arrays)) | {"model": model}


def read_outline(path: FilePath) -> Outline:
    """As quick for a large model as for a small one."""
    with refusing(path):
        described = json.loads(*_members(path))
        return Outline(int(described["state"]["steps"]), described["fingerprint"])


def as_read_back(settings: Stored) -> Stored:
    """The settings as `read` would give them, to be compared with a file's."""
    return _from_json(*_to_json(_without_code(settings)))


@contextmanager
def refusing(path: FilePath) -> Iterator[None]:
    """Whatever a bad file makes its readers raise becomes one error that names the file."""
    try:
        yield
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).rstrip(".")
        # Our own errors state their reason. Those of the libraries need one.
        if not isinstance(error, ValueError) or isinstance(error, _NOT_JSON):
            reason = f"it is damaged, cut short, or no checkpoint ({reason})"
        raise ValueError(f"Cannot load the checkpoint {os.fspath(path)!r}: {reason}.") from error


def _members(path: FilePath, *names: str) -> list[bytes]:
    """The JSON, once it has shown the format and the version, and then those members."""
    if Path(path).is_dir():
        raise ValueError("it is a folder. Name one of the .ckpt files in it")
    # Opened once, since a fit may replace the file at any moment. Reading checks each CRC.
    with zipfile.ZipFile(path) as archive:
        text = archive.read(_JSON)
        header = json.loads(text)
        if header.get("format") != _FORMAT:
            raise ValueError("it is no checkpoint of ortdata")
        CHECKPOINT.check(header["version"], "it")
        return [text, *map(archive.read, names)]


def _without_code(settings: Stored) -> Stored:
    """A loss that is a function cannot be saved, so `load` must be given it again."""
    return settings if type(settings["loss"]) in _NAMES else settings | {"loss": None}


def _to_json(value: Any) -> tuple[str, Arrays]:
    arrays: Arrays = {}

    def encode(item: Any) -> Any:
        if isinstance(item, dict):
            return {_checked_key(key): encode(x) for key, x in item.items()}
        if isinstance(item, list | tuple):
            return [encode(x) for x in item]
        if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
            # safetensors saves wrong values for an array that is not contiguous.
            arrays[key := str(len(arrays))] = np.asarray(item, order="C")
            return {"$array": key}
        if type(item) in _NAMES:
            settings = {field.name: encode(getattr(item, field.name)) for field in fields(item)}
            return {"$class": _NAMES[type(item)], **settings}
        plain = item.item() if isinstance(item, np.generic) else item
        if not isinstance(plain, str | int | float | None):
            raise TypeError(_CANNOT_HOLD.format(repr(item)))
        return plain

    return json.dumps(encode(value), indent=1), arrays


def _checked_key(key: object) -> str:
    """JSON would quietly turn any other key into text."""
    if not isinstance(key, str) or key in ("$array", "$class"):
        raise TypeError(_CANNOT_HOLD.format(f"the key {key!r}"))
    return key


def _from_json(text: str | bytes, arrays: Arrays) -> Any:
    def decode(item: dict[str, Any]) -> Any:
        if "$array" in item:
            return arrays[item["$array"]]
        if "$class" in item:
            if (name := item.pop("$class")) not in _CLASSES:
                raise ValueError(f"it names {name!r}, which this ortdata does not have")
            settings = {key: tuple(x) if isinstance(x, list) else x for key, x in item.items()}
            return _CLASSES[name](**settings)
        return item

    return json.loads(text, object_hook=decode)
