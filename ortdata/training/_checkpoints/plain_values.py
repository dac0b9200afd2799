"""A trainer as plain values, for pickles, checkpoints and other ranks. The keys are a promise."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from ortdata._execution import Ranks, with_available_autodiff
from ortdata._formats import CHECKPOINT
from ortdata._onnx.exporter import embed, is_plain, with_weights
from ortdata._onnx.model import ModelSource
from ortdata._runtime import with_available_device
from ortdata.training._checkpoints.base_file import find_base
from ortdata.training._history import History
from ortdata.training._learner import Learner
from ortdata.training._record import FitRecord
from ortdata.training._settings import Settings

Stored = dict[str, Any]

# A protobuf message ends at 2 GB. Past this many bytes, large weights are stored beside it.
_MAX_EMBEDDED, _SMALL = 2**30, 1024


def capture(learner: Learner, record: FitRecord, *, may_refer: bool = False) -> Stored:
    """With `may_refer`, a base file that is still on the disk is named, and not held."""
    weights, base = learner.weights(), learner.base_file
    stored: Stored = {
        "version": CHECKPOINT.version,
        "settings": vars(learner.settings).copy(),
        "state": _state(learner, record) | {"shapes": learner.programs.shapes_seen()},
    }
    if may_refer and base is not None and base.is_unchanged:
        changed = {name: weights[name] for name in sorted(learner.changed)}
        return stored | {"model": None, "base": base.reference(), "weights": changed, "large": {}}
    model, large = learner.file_model, {}
    if sum(weights[name].nbytes for name in model.weights) > _MAX_EMBEDDED:
        stubs = (stub.name for stub in model.skeleton.graph.initializer)
        large = {n: x for n in stubs if is_plain(x := weights[n]) and x.nbytes > _SMALL}
    emptied = {name: np.empty(0, x.dtype) for name, x in large.items()}
    return stored | {
        "model": with_weights(model, weights | emptied).SerializeToString(),
        "base": None,
        "weights": {name: weights[name] for name in learner.objective.adapter_parameters},
        "large": large,
    }


def migrated(stored: Stored, subject: str) -> Stored:
    """Values of any version, as the current one has them."""
    if CHECKPOINT.check(stored["version"], subject) < 2:
        state = stored["state"] | {"first_steps": {}, "changed": []}
        stored = stored | {"base": None, "weights": {}, "large": {}, "state": state}
    return stored


def model_of(stored: Stored, moved_to: ModelSource | None = None) -> ModelSource:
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
) -> tuple[Learner, FitRecord]:
    settings = with_available_autodiff(with_available_device(stored["settings"], "This trainer"))
    state, source = stored["state"], model_of(stored, moved_to)
    given = Settings(**settings)
    given = replace(given, kernels=kernels) if kernels else given.with_available_kernels()
    learner = Learner(source, given, ranks, state["first_steps"])
    shapes = {name: x.shape for name, x in learner.objective.model.weights.items()}
    if any(shapes.get(name) != x.shape for name, x in stored["weights"].items()):
        raise ValueError("its weights are not those of its model")
    record = FitRecord(History(state["history"]))
    restore(learner, record, state, learner.state.read() | stored["weights"])
    learner.set_constants(stored["weights"], learner.recipe.seed)
    return learner, record


def restore(
    learner: Learner, record: FitRecord, state: Stored, weights: Mapping[str, np.ndarray]
) -> None:
    """Set all that training changes, and those of the weights that it changes."""
    learner.restore(state["steps"], weights, state["slots"])
    learner.state.epochs, learner.state.rate_scale = state["epochs"], state["rate_scale"]
    learner.changed.update(state["changed"])
    record.position, record.progress = state["position"], state["progress"]
    if "shapes" in state:
        learner.programs.recall_shapes(state["shapes"])


def follow_leader(learner: Learner, record: FitRecord) -> None:
    """Make this rank's trainer equal to rank 0's."""
    ranks = learner.ranks
    if ranks.size == 1:
        return
    if ranks.is_leader:
        ranks.from_leader((_state(learner, record), learner.weights(), learner.recipe.seed))
    else:
        state, weights, seed = ranks.from_leader(None)
        restore(learner, record, state, weights)
        learner.set_constants(weights, seed)


def _state(learner: Learner, record: FitRecord) -> Stored:
    return {
        "slots": learner.slots(),
        "first_steps": learner.first_steps,
        "changed": sorted(learner.changed),
        "steps": learner.state.steps,
        "epochs": learner.state.epochs,
        "rate_scale": learner.state.rate_scale,
        "position": record.position,
        "history": dict(record.history),
        "progress": record.progress,
    }
