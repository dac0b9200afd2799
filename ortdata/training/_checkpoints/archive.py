"""The checkpoint file: a zip of ONNX, safetensors and JSON, so that opening it runs no code."""

import io
import json
import os
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from ortdata import losses, optim
from ortdata._disk import FilePath, replacing
from ortdata._excerpts import quote_path, shorten
from ortdata._formats import CHECKPOINT
from ortdata._migrations.checkpoint import migrated
from ortdata._passes.adapters import LoRA
from ortdata.training._checkpoints.plain_values import Stored

Arrays = dict[str, np.ndarray]

_FORMAT = "ortdata checkpoint"
_JSON, _MODEL, _ARRAYS = "checkpoint.json", "model.onnx", "state.safetensors"
_LARGE = "large/{}.npy"
_OWN_FILES = ("step-*[0-9].ckpt", "best.ckpt")
_CANNOT_HOLD = "A checkpoint holds JSON values and arrays of numbers, and cannot hold {}."
# Each file holds the whole history, and as text that would make a long fit's saves ever slower.
_MOST_FLOATS_AS_TEXT = 32
_FLOATS = {float, np.float64, np.float32}
_NOT_JSON = (UnicodeError, json.JSONDecodeError)
# The only classes that a file can name.
_CLASSES: dict[str, Any] = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (losses, optim)
    for name in module.__all__
    if is_dataclass(getattr(module, name))
} | {"ortdata.LoRA": LoRA}
_NAMES = {kind: name for name, kind in _CLASSES.items()}


class Outline(NamedTuple):
    """What is known of a checkpoint without its arrays."""

    path: Path
    steps: int
    fingerprint: str
    # Of the fit that was under way, if any.
    first_step: int | None
    identity: dict[str, Any] | None


def write(path: FilePath, stored: Stored, fingerprint: str, keep: Sequence[Path]) -> None:
    """The old file stays whole until the new one is on the disk. It may not be one to `keep`."""
    described = {"format": _FORMAT, "fingerprint": fingerprint, **stored}
    model, large = described.pop("model"), stored["large"]
    settings = _without_code(stored["settings"])
    text, arrays = _to_json(described | {"settings": settings, "large": list(large)})
    try:
        with replacing(path, keep) as draft, zipfile.ZipFile(draft, "x") as archive:
            archive.writestr(_JSON, text)
            if model is not None:
                archive.writestr(_MODEL, model)
            archive.writestr(_ARRAYS, safetensors.numpy.save(arrays))
            for index, weight in enumerate(large.values()):
                with archive.open(_LARGE.format(index), "w", force_zip64=True) as member:
                    np.save(member, weight, allow_pickle=False)
    except OSError as error:
        message = f"Cannot save the checkpoint, and any earlier one is kept: {error.strerror}"
        raise type(error)(error.errno, message, os.fspath(path)) from error


def read(path: FilePath) -> Stored:
    with refusing(path), _opened(path) as (archive, text):
        stored = migrated(_from_json(text, safetensors.numpy.load(archive.read(_ARRAYS))), "it")
        large = {}
        for index, name in enumerate(stored["large"]):
            large[name] = np.load(io.BytesIO(archive.read(_LARGE.format(index))))
        return stored | {"model": None if stored["base"] else archive.read(_MODEL), "large": large}


def read_outline(path: FilePath) -> Outline:
    """As quick for a large model as for a small one."""
    with refusing(path), _opened(path) as (_, text):
        described = json.loads(text)
        steps, progress = int(described["state"]["steps"]), described["state"]["progress"] or {}
        fit = progress.get("first_step"), progress.get("identity")
        return Outline(Path(path), steps, described["fingerprint"], *fit)


def newest(folders: Iterable[Path]) -> Outline | None:
    """Of the files that Checkpoint callbacks have left. Resuming says what is wrong with one."""
    with suppress(OSError, ValueError):
        paths = [path for each in folders for name in _OWN_FILES for path in each.glob(name)]
        return max(map(read_outline, paths), key=lambda outline: outline.steps)
    return None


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
        reason = shorten(error, 600).rstrip(".")
        # Our own errors state their reason. Those of the libraries need one.
        if not isinstance(error, ValueError) or isinstance(error, _NOT_JSON):
            reason = f"it is damaged, cut short, or no checkpoint ({reason})"
        raise ValueError(f"Cannot load the checkpoint {quote_path(path)}: {reason}.") from error


@contextmanager
def _opened(path: FilePath) -> Iterator[tuple[zipfile.ZipFile, bytes]]:
    """The archive and its JSON, once that has shown the format and the version."""
    if Path(path).is_dir():
        raise ValueError("it is a folder. Name one of the .ckpt files in it")
    # Opened once, since a fit may replace the file at any moment. Reading checks each CRC.
    with zipfile.ZipFile(path) as archive:
        text = archive.read(_JSON)
        header = json.loads(text)
        if header.get("format") != _FORMAT:
            raise ValueError("it is no checkpoint of ortdata")
        CHECKPOINT.check(header["version"], "it")
        yield archive, text


def _without_code(settings: Stored) -> Stored:
    """A loss or an optimizer with a user's code in it is left out, to be given to `load` again."""
    return settings | {name: None for name in ("loss", "optimizer") if has_code(settings[name])}


def has_code(value: Any) -> bool:
    try:
        _to_json(value)
    except TypeError:
        return True
    return False


def _to_json(value: Any) -> tuple[str, Arrays]:
    arrays: Arrays = {}

    def stored(array: np.ndarray) -> str:
        # safetensors saves wrong values for an array that is not contiguous.
        arrays[key := str(len(arrays))] = np.asarray(array, order="C")
        return key

    def encode(item: Any) -> Any:
        if isinstance(item, dict):
            return {_checked_key(key): encode(x) for key, x in item.items()}
        if isinstance(item, list | tuple):
            if len(item) > _MOST_FLOATS_AS_TEXT and {*map(type, item)} <= _FLOATS:
                return {"$floats": stored(np.array(item, np.float64))}
            return [encode(x) for x in item]
        if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
            return {"$array": stored(item)}
        if type(item) in _NAMES:
            settings = {field.name: encode(getattr(item, field.name)) for field in fields(item)}
            return {"$class": _NAMES[type(item)], **settings}
        plain = item.item() if isinstance(item, np.generic) else item
        if not isinstance(plain, str | int | float | None):
            raise TypeError(_CANNOT_HOLD.format(shorten(repr(item))))
        return plain

    return json.dumps(encode(value), indent=1), arrays


def _checked_key(key: object) -> str:
    """JSON would quietly turn any other key into text."""
    if not isinstance(key, str) or key in ("$array", "$floats", "$class"):
        raise TypeError(_CANNOT_HOLD.format(f"the key {key!r}"))
    return key


def _from_json(text: str | bytes, arrays: Arrays) -> Any:
    def decode(item: dict[str, Any]) -> Any:
        if "$array" in item:
            return arrays[item["$array"]]
        if "$floats" in item:
            return arrays[item["$floats"]].tolist()
        if "$class" in item:
            if (name := item.pop("$class")) not in _CLASSES:
                raise ValueError(f"it names {name!r}, which this ortdata does not have")
            settings = {key: tuple(x) if isinstance(x, list) else x for key, x in item.items()}
            return _CLASSES[name](**settings)
        return item

    return json.loads(text, object_hook=decode)
