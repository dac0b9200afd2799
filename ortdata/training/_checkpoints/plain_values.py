"""A trainer as plain values, for pickles, checkpoints and other ranks. The keys are a promise."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ortdata._execution import Snapshot
from ortdata._exporter import with_weights
from ortdata._formats import CHECKPOINT
from ortdata._step import slot_name

if TYPE_CHECKING:
    from ortdata.training._trainer import Trainer

Stored = dict[str, Any]


def capture(trainer: "Trainer", progress: Stored | None) -> Stored:
    model = with_weights(trainer._recipe.objective.model, trainer._state.read())
    return {
        "version": CHECKPOINT.version,
        "model": model.SerializeToString(),
        "settings": settings_of(trainer),
        "state": _state(trainer, progress) | {"shapes": trainer._programs.shapes_seen()},
    }


def settings_of(trainer: "Trainer") -> Stored:
    """The constructor's arguments, less the model and the communicator."""
    recipe, objective = trainer._recipe, trainer._recipe.objective
    return {
        "loss": getattr(objective.loss, "function", objective.loss),
        "optimizer": recipe.optimizer,
        "trainable": objective.trainable,
        "output": objective.output,
        "penalty": [penalty for penalty, _ in objective.penalties],
        "device": trainer.device,
        "seed": recipe.seed,
        **trainer._options,
    }


def restore(trainer: "Trainer", state: Stored, weights: Mapping[str, np.ndarray]) -> None:
    """Set all that training changes, and those of the weights that it changes."""
    if {name: array.shape for name, array in state["slots"].items()} != _slots(trainer):
        raise ValueError("the optimizer's state is not that of this model and optimizer")
    own = trainer._state
    own.restore(Snapshot(state["steps"], {**weights, **state["slots"]}))
    own.epochs, own.rate_scale = state["epochs"], state["rate_scale"]
    trainer._position, trainer._progress = state["position"], state["progress"]
    if "shapes" in state:
        trainer._programs.recall_shapes(state["shapes"])


def set_constants(trainer: "Trainer", weights: Mapping[str, np.ndarray], seed: int) -> None:
    """Set what the graphs hold as constants: the seed, and those of the weights that are frozen."""
    programs, objective = trainer._programs, trainer._recipe.objective
    own, changing = objective.model.weights, {*objective.trainable, *objective.statistics}
    differing = {
        k: w for k, w in weights.items() if k not in changing and not np.array_equal(w, own[k])
    }
    if differing or seed != programs.recipe.seed:
        own.update(differing)
        programs.recipe = replace(programs.recipe, seed=seed)
        programs.clear()


def follow_leader(trainer: "Trainer") -> None:
    """Make this rank's trainer equal to rank 0's."""
    ranks, recipe = trainer._ranks, trainer._recipe
    if ranks.size == 1:
        return
    own = recipe.objective.model.weights
    if ranks.is_leader:
        weights = own | trainer._state.read()
        ranks.from_leader((_state(trainer, trainer._progress), weights, recipe.seed))
    else:
        state, weights, seed = ranks.from_leader(None)
        restore(trainer, state, weights)
        set_constants(trainer, weights, seed)


def _state(trainer: "Trainer", progress: Stored | None) -> Stored:
    state, slots = trainer._state, _slots(trainer)
    return {
        "slots": {name: x for name, x in state.read(slots=True).items() if name in slots},
        "steps": state.steps,
        "epochs": state.epochs,
        "rate_scale": state.rate_scale,
        "position": trainer._position,
        "history": dict(trainer.history),
        "progress": progress,
    }


def _slots(trainer: "Trainer") -> dict[str, tuple[int, ...]]:
    layout = trainer._recipe.layout
    return {
        slot_name(name, slot): shape
        for _, group, slot in layout.entries()
        if slot is not None
        for name, shape in group.members.items()
    }
