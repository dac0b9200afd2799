"""What a fit makes of the files in its Checkpoint's folder: its own past, or somebody else's."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ortdata._onnx.exporter import as_exported
from ortdata._onnx.importer import import_model
from ortdata._onnx.model import Model, ModelSource
from ortdata.training._checkpoints import archive, plain_values
from ortdata.training._learner import Learner
from ortdata.training._record import FitRecord

_ADVICE = "Give each fit a folder of its own"
# A program that is run again may change the device and the threads, but none of these.
_FIXED_SETTINGS = ("loss", "optimizer", "penalty", "output", "precision", "adapter")


def take_over(learner: Learner, record: FitRecord, paths: Sequence[Path], first_step: int) -> bool:
    """Go on from the newest file, if it is of the fit that began at that step, and say so.

    Files of the trainer's earlier fits are passed over. Any others are refused, since this fit
    would delete them, or pass their weights off as its own result.
    """
    outlines = {path: archive.read_outline(path) for path in paths}
    newest = max(paths, key=lambda path: outlines[path].steps)
    own, is_own_folder = fingerprint(learner), newest.parent.resolve() in record.folders
    # Those of an earlier stage, in which other parameters trained, count as the trainer's own.
    earlier = record.fingerprints - {own} if is_own_folder else set()
    # A fingerprint may change between releases, so one that differs is only a reason to look.
    for path in paths:
        if path != newest and outlines[path].fingerprint not in {own, *earlier}:
            _read_same_model(path, learner, own)
    steps = outlines[newest].steps
    if outlines[newest].fingerprint in earlier and steps <= learner.state.steps:
        return False
    stored, weights = _read_same_model(newest, learner, own)
    progress = stored["state"]["progress"]
    with archive.refusing(newest):
        if progress and progress["first_step"] == first_step and steps >= learner.state.steps:
            _check_settings(stored["settings"], learner)
            plain_values.restore(learner, record, stored["state"], weights)
            learner.set_constants(stored["weights"], stored["settings"]["seed"])
            record.note_checkpoint(newest, own)
            return True
        if steps > learner.state.steps or not is_own_folder:
            raise ValueError(
                f"it is at step {steps} of another fit than this one, which begins at step "
                f"{first_step}. {_ADVICE}, or go on from the file with Trainer.load"
            )
    return False


def as_stored(learner: Learner, record: FitRecord, folders: Iterable[Path]) -> Learner:
    """The learner that can resume the fit in one of these folders: this one, as a rule.

    An earlier release may have found other parameters in the same file, or other shapes for them.
    Its fit goes on with those.
    """
    ranks = learner.ranks
    files = (_imported_otherwise(learner, record, folder) for folder in folders)
    stored = ranks.from_leader(next(filter(None, files), None) if ranks.is_leader else None)
    if stored is None:
        return learner
    other = learner.for_model(plain_values.model_of(stored))
    return other if other.settings.trainable == stored["settings"]["trainable"] else learner


def _imported_otherwise(
    learner: Learner, record: FitRecord, folder: Path
) -> plain_values.Stored | None:
    """The newest checkpoint, if it holds the learner's own file under other guesses."""
    # `take_over` says what is wrong with a file.
    with suppress(OSError, ValueError):
        outlines = {path: archive.read_outline(path) for path in folder.glob("*.ckpt")}
        if learner.objective.adaptation or not outlines:
            return None
        newest, own = max(outlines, key=lambda path: outlines[path].steps), fingerprint(learner)
        if outlines[newest].fingerprint in {own, *record.fingerprints}:
            return None
        stored = archive.read(newest)
        progress, source = stored["state"]["progress"], plain_values.model_of(stored)
        if progress and progress["first_step"] == learner.state.steps:
            _check_settings(stored["settings"], learner)
            trained = {*stored["settings"]["trainable"], *learner.objective.changing}
            start = {name: x for name, x in learner.weights().items() if name in trained}
            if _hash(_imported_afresh(source, start), learner.objective.changing) == own:
                return stored
    return None


def _imported_afresh(stored: ModelSource, start: Mapping[str, np.ndarray]) -> Model:
    """The stored model with its starting weights back, as this release reads such a file."""
    model = import_model(stored)
    before = {n: np.broadcast_to(start[n], x.shape) for n, x in model.weights.items() if n in start}
    return import_model(as_exported(model, before))


def fingerprint(learner: Learner) -> str:
    """A hash of all in a model that training leaves as it is."""
    return _hash(learner.file_model, learner.objective.changing)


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
            plain = weight.astype(str) if weight.dtype == object else weight
            digest.update(np.ascontiguousarray(plain).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _read_same_model(
    path: Path, learner: Learner, own: str
) -> tuple[plain_values.Stored, dict[str, np.ndarray]]:
    """The file's values and weights, if it is of the learner's model and trains the same."""
    stored, base = archive.read(path), learner.base_file
    with archive.refusing(path):
        named = (stored["base"] or {}).get("sha256")
        moved_to = base.files[0] if base and base.sha256 == named else None
        model = import_model(plain_values.model_of(stored, moved_to))
        model.weights.update({n: x for n, x in stored["weights"].items() if n in model.weights})
        if _hash(model, learner.objective.changing) != own:
            raise ValueError(f"it is of another model, by its graph or frozen weights. {_ADVICE}")
        if stored["settings"]["trainable"] != learner.settings.trainable:
            raise ValueError(f"it trains other parameters of the model. {_ADVICE}")
    return stored, model.weights | stored["weights"]


def _check_settings(saved: plain_values.Stored, learner: Learner) -> None:
    own = archive.as_read_back(vars(learner.settings))
    for name in (*_FIXED_SETTINGS, "seed") if learner.is_seeded else _FIXED_SETTINGS:
        if saved.get(name) != own[name]:
            raise ValueError(
                f"it was trained with {name}={saved.get(name)!r}, but this trainer has "
                f"{name}={own[name]!r}. {_ADVICE}"
            )
