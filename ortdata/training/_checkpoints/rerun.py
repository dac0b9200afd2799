"""What a fit makes of the files in its Checkpoint's folder: its own past, or somebody else's."""

import hashlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ortdata._importer import import_model
from ortdata._model import Model
from ortdata._step import Objective
from ortdata.training._checkpoints import archive, plain_values

if TYPE_CHECKING:
    from ortdata.training._trainer import Trainer

_ADVICE = "Give each fit a folder of its own"
# A program that is run again may change the device and the threads, but none of these.
_FIXED_SETTINGS = ("loss", "optimizer", "penalty", "output", "precision")


def take_over(trainer: "Trainer", paths: Sequence[Path], first_step: int) -> bool:
    """Go on from the newest file, if it is of the fit that began at that step, and say so.

    Files of the trainer's earlier fits are passed over. Any others are refused, since this fit
    would delete them, or pass their weights off as its own result.
    """
    outlines = {path: archive.read_outline(path) for path in paths}
    newest = max(paths, key=lambda path: outlines[path].steps)
    own = fingerprint(trainer._recipe.objective)
    # A fingerprint may change between releases, so one that differs is only a reason to look.
    for path in paths:
        if path != newest and outlines[path].fingerprint != own:
            _read_same_model(path, trainer, own)
    stored, model = _read_same_model(newest, trainer, own)
    steps, progress = stored["state"]["steps"], stored["state"]["progress"]
    with archive.refusing(newest):
        if progress and progress["first_step"] == first_step and steps >= trainer.steps:
            _check_settings(stored["settings"], trainer)
            plain_values.restore(trainer, stored["state"], model.weights)
            plain_values.set_constants(trainer, {}, stored["settings"]["seed"])
            trainer._note_folder(newest)
            return True
        if steps > trainer.steps or newest.parent.resolve() not in trainer._folders:
            raise ValueError(
                f"it is at step {steps} of another fit than this one, which begins at step "
                f"{first_step}. {_ADVICE}, or go on from the file with Trainer.load"
            )
    return False


def fingerprint(objective: Objective) -> str:
    """A hash of all in a model that training leaves as it is."""
    return _hash(objective.model, {*objective.trainable, *objective.statistics})


def _hash(model: Model, changing: Collection[str]) -> str:
    digest = hashlib.sha256(repr(model.inputs).encode())
    # Exporters make up the names of inner values, so those count only by their order.
    numbers = {name: index for index, name in enumerate([*model.inputs, *sorted(model.weights)])}
    for node in model.nodes:
        wiring = [numbers.setdefault(name, len(numbers)) for name in (*node.input, *node.output)]
        options = sorted(attribute.SerializeToString() for attribute in node.attribute)
        digest.update(f"{node.op_type} {wiring} ".encode() + b"".join(options))
    for name, weight in sorted(model.weights.items()):
        digest.update(f"{name} {weight.dtype} {weight.shape}".encode())
        if name not in changing:
            is_text = weight.dtype == object
            digest.update((weight.astype(str) if is_text else weight).tobytes())
    return digest.hexdigest()


def _read_same_model(path: Path, trainer: "Trainer", own: str) -> tuple[plain_values.Stored, Model]:
    stored, objective = archive.read(path), trainer._recipe.objective
    with archive.refusing(path):
        model, trainable = import_model(stored["model"]), stored["settings"]["trainable"]
        if _hash(model, {*objective.trainable, *objective.statistics}) != own:
            raise ValueError(f"it is of another model, by its graph or frozen weights. {_ADVICE}")
        if trainable != objective.trainable:
            raise ValueError(f"it trains other parameters of the model. {_ADVICE}")
    return stored, model


def _check_settings(saved: plain_values.Stored, trainer: "Trainer") -> None:
    own = archive.as_read_back(plain_values.settings_of(trainer))
    for name in (*_FIXED_SETTINGS, "seed") if trainer._is_seeded else _FIXED_SETTINGS:
        if saved[name] != own[name]:
            raise ValueError(
                f"it was trained with {name}={saved[name]!r}, but this trainer has "
                f"{name}={own[name]!r}. {_ADVICE}"
            )
