"""A model in training: its weights, the optimizer's state, and the back end that changes them."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from ortdata._backends import Backend, CudaBackend, NativeBackend, PortableBackend, Profiler, State
from ortdata._checksums import unseeded_note
from ortdata._ir import is_float, operator_of
from ortdata._onnx.model import Model, ModelSource, all_nodes
from ortdata._onnx.parameters import some_of
from ortdata._runtime import require_device
from ortdata._step import Objective, Recipe, StateLayout, resolve, slot_name, update_plan
from ortdata.loader import check_seed, unmasked
from ortdata.training._checkpoints.base_file import BaseFile
from ortdata.training._conversion import InputConverter
from ortdata.training._exporting import LoadedAdapter, Trained
from ortdata.training._file_check import FileCheck
from ortdata.training._ranks import Ranks, SharedError
from ortdata.training._settings import TrainerSettings, tied
from ortdata.training._validation import InputValidator

Arrays = Mapping[str, np.ndarray]


class TrainableModel:
    """A trainer's model and its state: the recipe of its steps, and the back end that runs them.

    It knows nothing of epochs, callbacks or files.
    """

    backend: Backend

    def __init__(
        self,
        source: ModelSource | Model,
        settings: TrainerSettings,
        ranks: Ranks,
        first_steps: Mapping[str, int] | None = None,
        saved: Arrays | None = None,
    ) -> None:
        """The `saved` weights of a checkpoint or an adapter say which adapters to attach."""
        self.ranks, self._given = ranks, settings
        self._device, seed = require_device(settings.device), check_seed(settings.seed)
        self._library = settings.library()
        self.base_file: BaseFile | None = None
        if isinstance(source, Model):
            model = source
        else:
            self.base_file = BaseFile.of(source) if settings.adapter else None
            model = settings.imported(source, saved or ())
        self._file_check, model = FileCheck(model), replace(model, original=None)
        objective = resolve(
            model,
            settings.loss,
            settings.output,
            settings.trainable,
            settings.penalty,
            adapter=settings.adapter,
            seed=seed,
            saved=saved,
        )
        _check_finite({name: objective.model.weights[name] for name in objective.trainable})
        # The weights that may differ from the file's.
        self.changed: set[str] = set()
        self._notes = {stub.name: stub.doc_string for stub in model.skeleton.graph.initializer}
        for name in () if self.is_seeded else objective.model.weights.keys() - model.weights.keys():
            self._notes[name] = unseeded_note(objective.model.weights[name])
        recipe = self._recipe_for(objective, seed, first_steps or {})
        with ranks.together("Trainer()"):
            fair_share = ranks.threads_each()
            self._threads = settings.threads or fair_share
            self._start(recipe)

    @property
    def recipe(self) -> Recipe:
        return self.backend.recipe

    @property
    def objective(self) -> Objective:
        return self.recipe.objective

    @property
    def state(self) -> State:
        return self.backend.state

    @property
    def learning_rate(self) -> float:
        return self.recipe.optimizer.learning_rate(self.state.steps) * self.state.rate_scale

    @property
    def is_seeded(self) -> bool:
        """Whether the user chose the seed."""
        return self._given.seed is not None

    @property
    def settings(self) -> TrainerSettings:
        """Those that make this model again, with no default or pattern left to resolve."""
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
        model, adaptation = self.objective.model, self.objective.adaptation
        file = adaptation.base if adaptation else model
        return replace(file, weights={name: model.weights[name] for name in file.weights})

    @property
    def first_steps(self) -> dict[str, int]:
        """The step at which each parameter began to train, where that is not 0."""
        cohorts = self.recipe.optimizer.cohorts
        return {name: each.first_step for name, each in cohorts.items() if each.first_step}

    def weights(self) -> dict[str, np.ndarray]:
        """Every weight as it is now. Only the trained ones are copies."""
        return self.objective.model.weights | self.state.read()

    def trained(self) -> Trained:
        """To be read before the next step, as its weights are no copies."""
        objective = self.objective
        weights = objective.model.weights | self.state.views(slots=False)
        return Trained(objective.model, objective.adaptation, weights, self.changed)

    def slots(self) -> dict[str, np.ndarray]:
        """A copy of the optimizer's state."""
        keys = self.recipe.layout.initial_slots()
        return {name: x for name, x in self.state.read(slots=True).items() if name in keys}

    def get_parameters(self) -> dict[str, np.ndarray]:
        objective, current = self.objective, self.state.read()
        weights, nodes = objective.model.weights, all_nodes(objective.model.nodes)
        # No gradient reaches those of a layer in inference mode, but they belong to it too.
        statistics = (node.input[at] for node in nodes for at in operator_of(node).statistics)
        names = [*objective.parameters, *filter(weights.__contains__, statistics)]
        names += sorted(self.changed.difference(names))
        return {name: current[name] if name in current else weights[name].copy() for name in names}

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        weights = self.objective.model.weights
        # Any of these may be a parameter to another trainer of the same file.
        known = {name for name, x in weights.items() if is_float(x.dtype)}
        if unknown := [name for name in parameters if name not in known]:
            usual = some_of(self.objective.parameters)
            raise ValueError(f"There is no parameter {some_of(unknown)}, only {usual}.")
        arrays = {name: _like(weights[name], value, name) for name, value in parameters.items()}
        _check_finite({name: x for name, x in arrays.items() if np.isfinite(weights[name]).all()})
        self.state.write(arrays)
        self.set_constants(arrays, self.recipe.seed)

    def is_arbitrary(self, name: str, weight: np.ndarray) -> bool:
        """Whether the weight is as it was sampled with no seed, so that any other is as good."""
        return self._notes.get(name) == unseeded_note(weight)

    def restore(self, steps: int, weights: Arrays, slots: Arrays) -> None:
        """Set the optimizer's state, and those of the weights that training changes."""
        entries = self.recipe.layout.entries()
        each = [(g, name, slot) for _, g, slot in entries if slot for name in g.members]
        shapes = {group.key(name, slot): group.members[name] for group, name, slot in each}
        if slots.keys() != shapes.keys():
            # Version 1 let the key of a slot be a weight's name too.
            keys = {slot_name(name, slot): group.key(name, slot) for group, name, slot in each}
            slots = {keys.get(key, key): array for key, array in slots.items()}
        if {name: array.shape for name, array in slots.items()} != shapes:
            raise ValueError("the optimizer's state is not that of this model and optimizer")
        self.state.load(steps, {**weights, **slots})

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
            self.backend.set_recipe(replace(self.recipe, seed=seed))

    def choose(self, trainable: Sequence[str] | None) -> None:
        """Train other parameters from now on. Those that continue keep the optimizer's state."""
        old, before, shapes = self.objective, self.state, self.backend.programs.shapes_seen()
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
        self.state.load(before.steps, kept)
        self.state.epochs, self.state.rate_scale = before.epochs, before.rate_scale
        self.backend.programs.recall_shapes(shapes)

    def for_stored(self, source: ModelSource, saved: Arrays, unties: bool) -> "TrainableModel":
        """Another with the same settings, for the model and adapters of a checkpoint."""
        other = self._successor(source, saved, unties=unties)
        # Its weights say nothing of where its fit began.
        other._notes = {name: unseeded_note(x) for name, x in other.state.read().items()}
        return other

    def for_state(self, saved: Arrays, *, unties: bool) -> "TrainableModel":
        """Another that trains the `saved` weights and adapters, where the user has not chosen."""
        adaptation, weights = self.objective.adaptation, self.weights()
        base = adaptation.base if adaptation else replace(self.objective.model, weights=weights)
        held = [n for n in base.weights if n in saved and n not in self.objective.statistics]
        other = self._successor(
            base if unties else tied(base, saved),
            saved if adaptation and adaptation.lora.targets is None else None,
            trainable=held if self._given.trainable is None else self._given.trainable,
            unties=unties and self._given.unties,
        )
        own = other.file_model.weights
        other.set_parameters({name: weights[name] for name in self.changed if name in own})
        return other

    def with_adapter(self, loaded: LoadedAdapter) -> "TrainableModel":
        """Another that has this adapter, and starts its optimizer afresh."""
        base, lora, weights, trainable = loaded
        first_steps = dict.fromkeys([*weights, *trainable], self.state.steps)
        other = self._successor(base, weights, first_steps, adapter=lora, trainable=trainable)
        other.set_parameters(weights)
        return other

    def twin(self, profiler: Profiler) -> "TrainableModel":
        """Another for this rank alone, whose steps are timed and leave this one as it is."""
        twin = copy(self)
        twin.ranks, twin.backend = Ranks(), self.backend.twin(profiler)
        twin.validator = InputValidator(twin.backend, self._file_check)
        twin.prepare = twin.validator.prepare
        return twin

    def _successor(
        self,
        source: ModelSource | Model,
        saved: Arrays | None,
        first_steps: Mapping[str, int] | None = None,
        **settings: Any,
    ) -> "TrainableModel":
        """Another at the same step and with the same seed, with some other settings."""
        given = replace(self._given, **settings)
        other = TrainableModel(source, given, self.ranks, first_steps, saved)
        other.set_constants({}, self.recipe.seed)
        other.state.load(self.state.steps, {})
        other.state.epochs, other.state.rate_scale = self.state.epochs, self.state.rate_scale
        if isinstance(source, Model):
            other.base_file = self.base_file
            other._file_check = other.validator.file_check = self._file_check
        return other

    def _recipe_for(
        self, objective: Objective, seed: int, first_steps: Mapping[str, int]
    ) -> Recipe:
        given = self._given
        plan = update_plan(objective, given.optimizer, first_steps)
        weights, inputs = objective.model.weights, objective.model.inputs
        layout = StateLayout.of(
            weights, objective.trainable, objective.statistics, plan, inputs=inputs
        )
        recipe = Recipe(objective, plan, layout, seed, given.autodiff, recompute=given.recompute)
        is_native_cpu = self._library is not None and not self._device.has_own_memory
        recipe = replace(recipe, skips_work=is_native_cpu)
        return given.with_precision(recipe, self._device)

    def _start(self, recipe: Recipe) -> None:
        _check_same_on_all_ranks(recipe, self._library is not None, self.ranks)
        objective, weights = recipe.objective, recipe.objective.model.weights
        on_host = PortableBackend if self._library is None else NativeBackend
        kind: Any = CudaBackend if self._device.has_own_memory else on_host
        backend = kind(recipe, self._device, self._threads, self._given.tf32, self._library)
        # The state now holds the trained weights, and the model needs only their shapes and types.
        for name in objective.trainable:
            weights[name] = np.broadcast_to(np.zeros((), weights[name].dtype), weights[name].shape)
        self.backend, self.validator = backend, InputValidator(backend, self._file_check)
        self.prepare, self.convert = self.validator.prepare, InputConverter(objective)
        self.weight_count = sum(x.size for x in weights.values())
        self.changed.update(objective.changing, objective.adapter_parameters)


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
        array = np.array(unmasked(value, repr(name)), original.dtype, order="C")
    if array.shape != original.shape:
        raise ValueError(f"{name!r} has shape {original.shape}, but is given shape {array.shape}.")
    return array


def _check_finite(weights: Arrays) -> None:
    for name, weight in weights.items():
        if not np.isfinite(weight).all():
            raise ValueError(f"Parameter {name!r} holds NaN or infinity, so it cannot be trained.")
