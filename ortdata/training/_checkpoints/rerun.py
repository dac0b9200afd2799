"""What a fit makes of the files in its Checkpoint's folder: its own past, or somebody else's."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from ortdata._ir import Kind, operator_of
from ortdata._onnx.exporter import as_exported
from ortdata._onnx.importer import import_model
from ortdata._onnx.model import Model, ModelSource, copy_of, input_at
from ortdata.training._checkpoints import archive, plain_values
from ortdata.training._model import Arrays, TrainableModel
from ortdata.training._record import FitRecord

_ADVICE = "Give each fit a folder of its own, or continue from the file with Trainer.load"
# A program that is run again may change the device and the threads, but none of these.
_FIXED_SETTINGS = ("loss", "optimizer", "penalty", "output", "precision", "adapter", "constants")


def take_over(
    model: TrainableModel,
    record: FitRecord,
    paths: Sequence[Path],
    first_step: int,
    difference: str | None,
) -> bool:
    """Resume from the newest file, if it is of the fit that began at that step, and say so.

    Files of the trainer's earlier fits are passed over. Any others are refused, since this fit
    would delete them, or pass their weights off as its own result. `difference` is that between
    the two fits' identities.
    """
    outlines = [archive.read_outline(path) for path in paths]
    newest, own = max(outlines, key=lambda outline: outline.steps), fingerprint(model)
    is_own_folder, steps = newest.path.parent.resolve() in record.folders, model.state.steps
    # Those of an earlier stage, in which other parameters trained, count as the trainer's own.
    earlier = record.fingerprints - {own} if is_own_folder else set()
    # A fingerprint may change between releases, so one that differs is only a reason to look.
    for outline in outlines:
        if outline is not newest and outline.fingerprint not in {own, *earlier}:
            _read_same_model(outline.path, model, own)
    if newest.fingerprint in earlier and newest.steps <= steps:
        return False
    stored, weights = _read_same_model(newest.path, model, own)
    with archive.refusing(newest.path):
        if newest.first_step == first_step and newest.steps >= steps:
            _check_settings(stored["settings"], model)
            if difference:
                raise ValueError(f"{difference}. {_ADVICE}")
            plain_values.restore(model, record, stored["state"], weights)
            model.set_constants(stored["weights"], stored["settings"]["seed"])
            record.note_checkpoint(newest.path, own)
            return True
        if newest.steps > steps or not is_own_folder:
            raise ValueError(
                f"it is at step {newest.steps} of another fit than this one, which begins at step "
                f"{first_step}. {_ADVICE}"
            )
    return False


def as_stored(model: TrainableModel, record: FitRecord, folders: Iterable[Path]) -> TrainableModel:
    """The model that can resume the fit in one of these folders: this one, as a rule.

    An earlier release may have found other parameters in the same file, or other shapes for them.
    Its fit continues with those.
    """
    newest = archive.newest(folders) if model.ranks.is_leader else None
    found = model.ranks.from_leader(newest and _imported_otherwise(model, record, newest))
    if found is None:
        return model
    source, stored = found
    other = model.for_stored(source, stored["weights"], stored["settings"]["unties"])
    return other if other.settings.trainable == stored["settings"]["trainable"] else model


def _imported_otherwise(
    model: TrainableModel, record: FitRecord, newest: archive.Outline
) -> tuple[ModelSource, plain_values.Stored] | None:
    """The checkpoint's model and values, if it found other parameters in the same file."""
    if newest.first_step != model.state.steps or newest.fingerprint in record.fingerprints:
        return None
    own, base = fingerprint(model), model.base_file
    # A fingerprint leaves out the adapters, whose default targets have changed since format 2.
    if newest.fingerprint == own and (newest.identity or not model.objective.adaptation):
        return None
    # `take_over` says what is wrong with a file.
    with suppress(OSError, ValueError):
        stored = archive.read(newest.path)
        _check_settings(stored["settings"], model)
        trainable = stored["settings"]["trainable"]
        if newest.fingerprint == own and trainable == model.settings.trainable:
            return None
        source = plain_values.source_of(stored, base.files[0] if base else None)
        trained = {*trainable, *model.objective.changing}
        start = {name: x for name, x in model.weights().items() if name in trained}
        # A file that is named has shown its hash.
        if stored["base"] is not None and base is not None and newest.identity is None:
            return source, stored
        theirs, changing = _imported_afresh(source, start), model.objective.changing
        if _hash(theirs, changing) == own or (
            newest.identity is None and _is_freed_otherwise(theirs, model.file_model, changing)
        ):
            return source, stored
    return None


def _imported_afresh(stored: ModelSource, start: Arrays) -> Model:
    """The stored model with its starting weights back, as this release reads such a file."""
    model = import_model(stored)
    before = {n: np.broadcast_to(start[n], x.shape) for n, x in model.weights.items() if n in start}
    return import_model(as_exported(model, before))


def _is_freed_otherwise(a: Model, b: Model, changing: Collection[str]) -> bool:
    """Whether two models differ only in the nodes that were added to free a batch axis."""
    common = {node.output[0] for node in a.nodes} & {node.output[0] for node in b.nodes}

    def without_edits(model: Model) -> Model:
        kept, sources = [], dict[str, str]()
        for node in map(copy_of, model.nodes):
            node.input[:] = [sources.get(name, name) for name in node.input]
            kind, name = operator_of(node).kind, node.output[0]
            if name in common or kind not in Kind.MOVEMENT | Kind.SHAPE | Kind.GENERATOR:
                kept.append(node)
            else:
                sources[name] = input_at(node, 0)
        return replace(model, nodes=kept)

    return _hash(without_edits(a), changing) == _hash(without_edits(b), changing)


def fingerprint(model: TrainableModel) -> str:
    """A hash of all in a model that training leaves as it is."""
    return _hash(model.file_model, model.objective.changing)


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
    path: Path, model: TrainableModel, own: str
) -> tuple[plain_values.Stored, dict[str, np.ndarray]]:
    """The file's values and weights, if it is of the same model and trains the same."""
    stored, base = archive.read(path), model.base_file
    with archive.refusing(path):
        named = (stored["base"] or {}).get("sha256")
        moved_to = base.files[0] if base and base.sha256 == named else None
        settings = replace(model.settings, unties=stored["settings"]["unties"])
        theirs = settings.imported(plain_values.source_of(stored, moved_to), stored["weights"])
        theirs.weights.update({n: x for n, x in stored["weights"].items() if n in theirs.weights})
        if _hash(theirs, model.objective.changing) != own:
            raise ValueError(f"it is of another model, by its graph or frozen weights. {_ADVICE}")
        if stored["settings"]["trainable"] != model.settings.trainable:
            raise ValueError(f"it trains other parameters of the model. {_ADVICE}")
    return stored, theirs.weights | stored["weights"]


def _check_settings(saved: plain_values.Stored, model: TrainableModel) -> None:
    own = archive.as_read_back(vars(model.settings))
    for name in (*_FIXED_SETTINGS, "seed") if model.is_seeded else _FIXED_SETTINGS:
        if saved.get(name) != own[name]:
            raise ValueError(
                f"it was trained with {name}={saved.get(name)!r}, but this trainer has "
                f"{name}={own[name]!r}. {_ADVICE}"
            )
