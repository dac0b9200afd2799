"""A model in training: its weights, the optimizer's state, and the programs that change them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ortdata._execution import (
    CursorStepper,
    DeviceSplitStepper,
    Programs,
    Ranks,
    SharedError,
    Snapshot,
    SplitStepper,
    Stepper,
    new_state,
    with_precision,
)
from ortdata._onnx.model import Model, ModelSource
from ortdata._onnx.parameters import some_of
from ortdata._runtime import require_device
from ortdata._step import Group, Layout, Objective, Recipe, resolve, slot_name, update_plan
from ortdata.loader import check_seed
from ortdata.training._checkpoints.base_file import BaseFile
from ortdata.training._settings import Settings

Arrays = Mapping[str, np.ndarray]


class Learner:
    """Wires a model and its settings into a recipe, a state and programs, and keeps them in step.

    It knows nothing of epochs, callbacks or files.
    """

    def __init__(
        self,
        source: ModelSource,
        settings: Settings,
        ranks: Ranks,
        first_steps: Mapping[str, int] | None = None,
    ) -> None:
        self.ranks, self._given = ranks, settings
        self._device, seed = require_device(settings.device), check_seed(settings.seed)
        self._library = settings.library()
        self.base_file = BaseFile.of(source) if settings.adapter else None
        model = settings.imported(source)
        self._file = replace(model, weights={})
        objective = resolve(
            model,
            settings.loss,
            settings.output,
            settings.trainable,
            settings.penalty,
            adapter=settings.adapter,
            seed=seed,
        )
        del model
        _check_finite({name: objective.model.weights[name] for name in objective.trainable})
        # The weights that may differ from the file's.
        self.changed: set[str] = set()
        recipe = self._recipe_for(objective, seed, first_steps or {})
        with ranks.together("Trainer()"):
            fair_share = ranks.threads_each()
            self._threads = settings.threads or fair_share
            self._start(recipe)

    @property
    def recipe(self) -> Recipe:
        return self.programs.recipe

    @property
    def objective(self) -> Objective:
        return self.recipe.objective

    @property
    def is_seeded(self) -> bool:
        """Whether the user chose the seed."""
        return self._given.seed is not None

    @property
    def settings(self) -> Settings:
        """Those that make this learner again, with no default or pattern left to resolve."""
        objective = self.objective
        frozen = [name for name in objective.adapter_parameters if name not in objective.trainable]
        return replace(
            self._given,
            loss=objective.loss_source,
            trainable=[*objective.trainable, *(f"!{name}" for name in frozen)],
            output=objective.output,
            penalty=[penalty for penalty, _ in objective.penalties],
            device=str(self._device),
            seed=self.recipe.seed,
        )

    @property
    def file_model(self) -> Model:
        """The model without adapters. Its trained weights are placeholders."""
        model, adapters = self.objective.model, set(self.objective.adapter_parameters)
        weights = {name: x for name, x in model.weights.items() if name not in adapters}
        return replace(self._file, weights=weights)

    @property
    def first_steps(self) -> dict[str, int]:
        """The step at which each parameter began to train, where that is not 0."""
        cohorts = self.recipe.optimizer.cohorts
        return {name: each.first_step for name, each in cohorts.items() if each.first_step}

    def weights(self) -> dict[str, np.ndarray]:
        """Every weight as it is now. Only the trained ones are copies."""
        return self.objective.model.weights | self.state.read()

    def slots(self) -> dict[str, np.ndarray]:
        """A copy of the optimizer's state."""
        shapes = self._slot_shapes()
        return {name: x for name, x in self.state.read(slots=True).items() if name in shapes}

    def get_parameters(self) -> dict[str, np.ndarray]:
        current, weights = self.state.read(), self.objective.model.weights
        names = self.objective.parameters
        return {name: current[name] if name in current else weights[name].copy() for name in names}

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        objective = self.objective
        known, weights = [*objective.parameters, *objective.statistics], objective.model.weights
        if unknown := [name for name in parameters if name not in known]:
            raise ValueError(f"There is no parameter {some_of(unknown)}, only {some_of(known)}.")
        arrays = {name: _like(weights[name], value, name) for name, value in parameters.items()}
        _check_finite({name: x for name, x in arrays.items() if np.isfinite(weights[name]).all()})
        self.state.write(arrays)
        self.set_constants(arrays, self.recipe.seed)

    def restore(self, steps: int, weights: Arrays, slots: Arrays) -> None:
        """Set the optimizer's state, and those of the weights that training changes."""
        if slots.keys() != self._slot_shapes().keys():
            # Version 1 let the key of a slot be a weight's name too.
            keys = {slot_name(name, slot): g.key(name, slot) for g, name, slot in self._each_slot()}
            slots = {keys.get(key, key): array for key, array in slots.items()}
        if {name: array.shape for name, array in slots.items()} != self._slot_shapes():
            raise ValueError("the optimizer's state is not that of this model and optimizer")
        self.state.restore(Snapshot(steps, {**weights, **slots}))

    def set_constants(self, weights: Arrays, seed: int) -> None:
        """Set what the graphs hold as constants: the seed, and those weights that are frozen."""
        own, changing = self.objective.model.weights, self.objective.changing
        differing = {
            name: weight
            for name, weight in weights.items()
            if name not in changing and weight is not own[name]
            if not np.array_equal(weight, own[name])
        }
        if differing or seed != self.recipe.seed:
            own.update(differing)
            self.changed.update(differing)
            self.programs.recipe = replace(self.recipe, seed=seed)
            self.programs.clear()

    def choose(self, trainable: Sequence[str] | None) -> None:
        """Train other parameters from now on. Those that go on keep the optimizer's state."""
        old, before, shapes = self.objective, self.state, self.programs.shapes_seen()
        objective = old.training(trainable)
        self._given = replace(self._given, trainable=trainable)
        if objective.trainable == old.trainable:
            return
        objective = replace(objective, model=replace(old.model, weights=self.weights()))
        _check_finite({name: objective.model.weights[name] for name in objective.trainable})
        thawed = dict.fromkeys(set(objective.trainable).difference(old.trainable), before.steps)
        recipe = self._recipe_for(objective, self.recipe.seed, self.first_steps | thawed)
        kept = {name: objective.model.weights[name] for name in objective.changing} | self.slots()
        with self.ranks.together("trainable"):
            self._start(recipe)
        self.state.restore(Snapshot(before.steps, self.state.read(slots=True) | kept))
        self.state.epochs, self.state.rate_scale = before.epochs, before.rate_scale
        self.programs.recall_shapes(shapes)

    def for_model(self, source: ModelSource) -> "Learner":
        """A new learner at the same step, with the settings that this one was given."""
        learner = Learner(source, self._given, self.ranks)
        learner.state.steps = self.state.steps
        return learner

    def stepper(self, accumulate: int) -> Stepper:
        is_split = accumulate > 1 or self.ranks.comm is not None
        if is_split not in self._steppers:
            programs, is_on_device = self.programs, self.programs.device.has_own_memory
            whole = CursorStepper if is_on_device else Stepper
            split = DeviceSplitStepper if is_on_device else SplitStepper
            self._steppers[is_split] = split(programs, self.ranks) if is_split else whole(programs)
        return self._steppers[is_split]

    def _recipe_for(
        self, objective: Objective, seed: int, first_steps: Mapping[str, int]
    ) -> Recipe:
        given = self._given
        plan = update_plan(objective, given.optimizer, first_steps)
        weights, inputs = objective.model.weights, objective.model.inputs
        layout = Layout.of(weights, objective.trainable, objective.statistics, plan, inputs=inputs)
        recipe = Recipe(objective, plan, layout, seed, given.autodiff, recompute=given.recompute)
        return with_precision(recipe, given.precision, self._device)

    def _start(self, recipe: Recipe) -> None:
        _check_same_on_all_ranks(recipe, self._library is not None, self.ranks)
        objective, weights = recipe.objective, recipe.objective.model.weights
        device, library = self._device, self._library
        state = new_state(recipe.layout, weights, device, in_place=library is not None)
        programs = Programs(recipe, state, device, self._threads, self._given.tf32, library)
        # The state now holds the trained weights, and the model needs only their shapes and types.
        for name in objective.trainable:
            weights[name] = np.broadcast_to(np.zeros((), weights[name].dtype), weights[name].shape)
        self.state, self.programs = state, programs
        self._steppers: dict[bool, Stepper] = {}
        self.changed.update(objective.changing, objective.adapter_parameters)

    def _each_slot(self) -> list[tuple[Group, str, str]]:
        entries = self.recipe.layout.entries()
        return [(group, name, slot) for _, group, slot in entries if slot for name in group.members]

    def _slot_shapes(self) -> dict[str, tuple[int, ...]]:
        return {g.key(name, slot): g.members[name] for g, name, slot in self._each_slot()}


def _check_same_on_all_ranks(recipe: Recipe, is_native: bool, ranks: Ranks) -> None:
    """Sums of different lengths would break the all-reduce, and other updates would drift apart."""
    weights = {name: (x.dtype, x.shape) for name, x in recipe.objective.model.weights.items()}
    own = {"model": weights, "trainable": recipe.objective.trainable, "optimizer": recipe.optimizer}
    own["kernels"] = is_native
    leader, *others = ranks.gather(own)
    for rank, other in enumerate(others, 1):
        if differing := [name for name in own if other[name] != leader[name]]:
            raise SharedError(f"Rank {rank} gives Trainer another `{differing[0]}` than rank 0.")


def _like(original: np.ndarray, value: Any, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        array = np.array(value, original.dtype, order="C")
    if array.shape != original.shape:
        raise ValueError(f"{name!r} has shape {original.shape}, but is given shape {array.shape}.")
    return array


def _check_finite(weights: Arrays) -> None:
    for name, weight in weights.items():
        if not np.isfinite(weight).all():
            raise ValueError(f"Parameter {name!r} holds NaN or infinity, so it cannot be trained.")
