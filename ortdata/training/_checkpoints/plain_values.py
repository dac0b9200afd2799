"""A trainer as plain values, for pickles, checkpoints and other ranks. The keys are a promise."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from ortdata._formats import CHECKPOINT
from ortdata._onnx.exporter import embed, is_plain, with_weights
from ortdata._onnx.model import ModelSource
from ortdata.training._checkpoints.base_file import find_base
from ortdata.training._history import History
from ortdata.training._model import TrainableModel
from ortdata.training._ranks import Ranks
from ortdata.training._record import FitRecord
from ortdata.training._settings import TrainerSettings

Stored = dict[str, Any]

# A protobuf message ends at 2 GB. Past this many bytes, large weights are stored beside it.
_MAX_EMBEDDED, _SMALL = 2**30, 1024


def capture(model: TrainableModel, record: FitRecord, *, may_refer: bool = False) -> Stored:
    """With `may_refer`, a base file that is still on the disk is named, and not held."""
    weights, base = model.weights(), model.base_file
    stored: Stored = {
        "version": CHECKPOINT.version,
        "settings": vars(model.settings).copy(),
        "state": _state(model, record) | {"shapes": model.backend.programs.shapes_seen()},
    }
    file, changed, large = model.file_model, {}, {}
    if adaptation := model.objective.adaptation:
        # The base keeps the file's own values, for `adapter_inputs` and for other adapters.
        changed = {name: weights[name] for name in sorted(model.changed)}
        weights = adaptation.base.weights
    if may_refer and base is not None and base.is_unchanged:
        return stored | {"model": None, "base": base.reference(), "weights": changed, "large": {}}
    if sum(weights[name].nbytes for name in file.weights) > _MAX_EMBEDDED:
        stubs = (stub.name for stub in file.skeleton.graph.initializer)
        large = {n: x for n in stubs if is_plain(x := weights[n]) and x.nbytes > _SMALL}
    emptied = {name: np.empty(0, x.dtype) for name, x in large.items()}
    content = with_weights(file, weights | emptied).SerializeToString()
    return stored | {"model": content, "base": None, "weights": changed, "large": large}


def source_of(stored: Stored, moved_to: ModelSource | None = None) -> ModelSource:
    """The model that the values hold or name."""
    if stored["base"] is not None:
        return find_base(stored["base"], moved_to)
    if not stored["large"]:
        return stored["model"]
    model = onnx.load_from_string(stored["model"])
    for stub in model.graph.initializer:
        if stub.name in stored["large"]:
            embed(stub, stored["large"][stub.name])
    return model


def rebuild(
    stored: Stored, ranks: Ranks, moved_to: ModelSource | None = None, kernels: str | None = None
) -> tuple[TrainableModel, FitRecord]:
    settings = TrainerSettings.restored(stored["settings"], kernels)
    state, source = stored["state"], source_of(stored, moved_to)
    model = TrainableModel(source, settings, ranks, state["first_steps"], stored["weights"])
    shapes = {name: x.shape for name, x in model.objective.model.weights.items()}
    if any(shapes.get(name) != x.shape for name, x in stored["weights"].items()):
        raise ValueError("its weights are not those of its model")
    record = FitRecord(History(state["history"]))
    restore(model, record, state, model.state.read() | stored["weights"])
    model.set_constants(stored["weights"], model.recipe.seed)
    return model, record


def restore(
    model: TrainableModel, record: FitRecord, state: Stored, weights: Mapping[str, np.ndarray]
) -> None:
    """Set all that training changes, and those of the weights that it changes."""
    model.restore(state["steps"], weights, state["slots"])
    model.state.epochs, model.state.rate_scale = state["epochs"], state["rate_scale"]
    model.changed.update(state["changed"])
    record.position, record.progress = state["position"], state["progress"]
    if "shapes" in state:
        model.backend.programs.recall_shapes(state["shapes"])


def follow_leader(model: TrainableModel, record: FitRecord) -> None:
    """Make this rank's trainer equal to rank 0's."""
    ranks = model.ranks
    if ranks.size == 1:
        return
    if ranks.is_leader:
        ranks.from_leader((_state(model, record), model.weights(), model.recipe.seed))
    else:
        state, weights, seed = ranks.from_leader(None)
        restore(model, record, state, weights)
        model.set_constants(weights, seed)


def _state(model: TrainableModel, record: FitRecord) -> Stored:
    return {
        "slots": model.slots(),
        "first_steps": model.first_steps,
        "changed": sorted(model.changed),
        "steps": model.state.steps,
        "epochs": model.state.epochs,
        "rate_scale": model.state.rate_scale,
        "position": record.position,
        "history": dict(record.history),
        "progress": record.progress,
    }
