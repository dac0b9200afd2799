"""The trainer: a model, a loss and an optimizer, with the state that they share."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx

from ortdata._execution import (
    CursorStepper,
    Programs,
    Ranks,
    SharedError,
    SplitStepper,
    Stepper,
    Tally,
    batch_gradients,
    check_ahead,
    check_autodiff,
    check_batched,
    check_passes,
    check_precision,
    evaluate,
    feed_of,
    new_state,
    predict,
    scoring_feed,
    whole,
    with_available_autodiff,
    with_precision,
)
from ortdata._exporter import for_inference
from ortdata._formats import CHECKPOINT
from ortdata._importer import import_model
from ortdata._model import ModelSource
from ortdata._options import check_number
from ortdata._runtime import check_threads, require_device, with_available_device
from ortdata._step import Layout, LossSource, PenaltySource, Recipe, resolve, some_of
from ortdata.callbacks import Callback, ProgressBar
from ortdata.loader import check_seed, ingest
from ortdata.optim import Adam, Optimizer, check_optimizer
from ortdata.training._checkpoints import archive, exported_step, plain_values, rerun
from ortdata.training._history import History
from ortdata.training._loop import DivergenceError, Loop, Plan


class Trainer:
    """Trains an ONNX model on ONNX Runtime.

    Parameters
    ----------
    model : ModelProto, bytes or path
        It is never changed.
    loss : str, object from `ortdata.losses`, or function
        A loss or its name, the name of an output that is the loss, or a function
        ``(prediction, target) -> values`` of graph tensors.
    optimizer : object from `ortdata.optim`, optional
        By default ``optim.Adam()``.
    trainable : list of str, optional
        Names or glob patterns. By default every float initializer of rank 1 or more that reaches
        the loss, less normalisation statistics.
    output : str, optional
        The output to train and predict. By default the first of floats.
    penalty : losses.L1, losses.L2, or a list of them, optional
    device : str or OrtDevice
    threads : int, optional
        By default one in a pool's worker, else OMP_NUM_THREADS, else every usable core.
    seed : int, optional
        Fixes the dropout masks. By default one is drawn.
    comm : mpi4py communicator, optional
        Train one model on all its ranks, each on its share of every batch. The starting weights
        and the seed are rank 0's.
    autodiff : {"ortdata", "onnxruntime"}
        "onnxruntime" needs onnxruntime-training, and takes each operator's gradient from its
        builder wherever that is sound. The first gradient is checked numerically.
    precision : {"float16", "bfloat16"}, optional
        Train with matrix products and convolutions in 16 bits, on float32 weights. "float16"
        scales the loss, and skips an update whose gradients overflow.
    tf32 : bool
        Whether float32 products on CUDA may round their inputs to TensorFloat-32.

    Attributes
    ----------
    history : History
        That of the latest fit, even if it was interrupted.

    Examples
    --------
    >>> from ortdata import OrtDataLoader, layers, optim
    >>> X = np.linspace(-1, 1, 100).reshape(-1, 1)
    >>> trainer = Trainer(layers.sequential([layers.Linear(1)], 1), optimizer=optim.SGD(0.3))
    >>> history = trainer.fit(OrtDataLoader(X, 2 * X + 1), epochs=20)
    >>> round(trainer.predict([[3.0]]).item(), 2)
    7.0
    """

    __module__ = "ortdata"

    def __init__(
        self,
        model: ModelSource,
        loss: LossSource = "squared_error",
        optimizer: Optimizer | None = None,
        *,
        trainable: Sequence[str] | None = None,
        output: str | None = None,
        penalty: PenaltySource = None,
        device: Any = "cpu",
        threads: int | None = None,
        seed: int | None = None,
        comm: Any = None,
        autodiff: str = "ortdata",
        precision: str | None = None,
        tf32: bool = True,
    ) -> None:
        check_precision(precision, tf32)
        check_autodiff(autodiff)
        optimizer = Adam() if optimizer is None else optimizer
        check_optimizer(optimizer)
        check_threads(threads)
        device = require_device(device)
        objective = resolve(import_model(model), loss, output, trainable, penalty)
        weights = objective.model.weights
        _check_finite({name: weights[name] for name in objective.trainable})
        layout = Layout.of(weights, objective.trainable, objective.statistics, optimizer._slots())
        recipe = Recipe(objective, optimizer, layout, check_seed(seed), autodiff)
        recipe = with_precision(recipe, precision, device)
        self._options = {"threads": threads, "autodiff": autodiff}
        self._options |= {"precision": precision, "tf32": tf32}
        self._ranks = Ranks(comm)
        self._state = new_state(recipe.layout, weights, device)
        # The state now holds the trained weights, and the model needs only their shapes and types.
        for name in objective.trainable:
            weights[name] = np.broadcast_to(np.zeros((), weights[name].dtype), weights[name].shape)
        self._steppers: dict[bool, Stepper] = {}
        # The fit under way, where the last one left its data, and a saved one to go on with.
        self._loop: Loop | None = None
        self._position: Any = None
        self._progress: dict[str, Any] | None = None
        # These tell this trainer's checkpoints from another's of the same model.
        self._is_seeded = seed is not None
        self._folders: set[Path] = set()
        self.history = History(loss=[])
        with self._ranks.together("Trainer()"):
            fair_share = self._ranks.threads_each()
            threads = threads or fair_share
            self._programs = Programs(recipe, self._state, device, threads, tf32)
            _check_same_on_all_ranks(recipe, self._ranks)
            plain_values.follow_leader(self)

    def fit(
        self,
        data: Iterable[Any],
        epochs: int = 1,
        *,
        steps_per_epoch: int | None = None,
        validation: Any = None,
        callbacks: Iterable[Callback] = (),
        verbose: bool = False,
        accumulate: int = 1,
    ) -> History:
        """Train for `epochs` further epochs.

        Parameters
        ----------
        data : OrtDataLoader, batched Dataset, or iterable of batches
            A batch is ``(X, y)`` or ``(X, y, sample_weight)``.
        epochs : int
        steps_per_epoch : int, optional
            End an epoch after this many updates. The next goes on from there.
        validation : optional
            Anything that `evaluate` takes. It is scored after each epoch, as ``"val_loss"``.
        callbacks : list of Callback
        verbose : bool
            Show a progress bar, and on CUDA, say why a step cannot be captured as a graph.
        accumulate : int
            Make each update from this many batches, as if they were one.

        Raises
        ------
        ValueError
            If the data is bad, or training diverges. The last finite epoch's weights are kept.
        """
        check_batched(data)
        check_number("epochs", epochs, whole=True)
        check_number("accumulate", accumulate, 1, whole=True)
        if steps_per_epoch is not None:
            check_number("steps_per_epoch", steps_per_epoch, 1, whole=True)
        with self._ranks.together("fit"):
            feed, listeners = feed_of(data), _listeners(callbacks, verbose)
            feed = self._stepper_for(accumulate).feeding(feed, verbose)
            held_out = None if validation is None else scoring_feed(validation)
            check_passes(feed, held_out, epochs, steps_per_epoch)
            if held_out is not None:
                check_ahead(self._programs, held_out)
            plan = Plan(feed, held_out, epochs, steps_per_epoch, accumulate)
            return Loop(self, plan, listeners).fit()

    def step(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Update on one batch, and return its loss from before the update."""
        steps, tally = self._state.steps, Tally()
        with self._ranks.together("step"):
            stepper = self._stepper_for(1)
            stepper.begin(1)
            stepper.run(whole(ingest(X, y, sample_weight)), tally)
        if not (math.isfinite(tally.last) and self._state.is_finite()):
            # The other side of the state still holds what the step read.
            self._state.steps = steps
            raise DivergenceError.of(self, tally.last, "from before this step")
        return tally.last

    def gradients(
        self, X: Any, y: Any = None, sample_weight: Any = None
    ) -> tuple[float, dict[str, np.ndarray]]:
        """The loss and each trainable parameter's gradient, with penalties and before clipping."""
        return batch_gradients(self._programs, ingest(X, y, sample_weight))

    def evaluate(self, data: Any) -> float:
        """The mean loss in inference mode, without penalties.

        `data` is anything that `fit` takes, or arrays as ``(X, y)`` or ``(X, y, sample_weight)``.
        A loader gives each row once, and is not advanced. Under MPI, a loader with a shard is
        scored by all the ranks together, and anything else by this rank alone.
        """
        feed = scoring_feed(data)
        ranks = Ranks() if feed.shard is None else self._ranks
        with ranks.together("evaluate"):
            return evaluate(self._programs, feed, ranks)

    def predict(self, X: Any) -> np.ndarray:
        """The output in inference mode, for arrays, a loader's rows as stored, or a Dataset."""
        return predict(self._programs, X)

    def get_parameters(self) -> dict[str, np.ndarray]:
        """A copy of every parameter, frozen ones too, by its initializer's name."""
        objective, current = self._recipe.objective, self._state.read()
        return {
            name: current[name] if name in current else objective.model.weights[name].copy()
            for name in objective.parameters
        }

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Replace some or all of the parameters. The optimizer's state stays."""
        objective = self._recipe.objective
        known, weights = [*objective.parameters, *objective.statistics], objective.model.weights
        if unknown := [name for name in parameters if name not in known]:
            raise ValueError(f"There is no parameter {some_of(unknown)}, only {some_of(known)}.")
        arrays = {name: _like(weights[name], value, name) for name, value in parameters.items()}
        _check_finite({name: x for name, x in arrays.items() if np.isfinite(weights[name]).all()})
        self._state.write(arrays)
        changing = {*objective.trainable, *objective.statistics}
        if frozen := {name: array for name, array in arrays.items() if name not in changing}:
            weights.update(frozen)
            self._programs.clear()

    def to_onnx(self) -> onnx.ModelProto:
        """The model with its current weights, in inference mode."""
        return for_inference(self._recipe.objective.model, self._state.read())

    def export_step(self, folder: str | os.PathLike[str]) -> None:
        """Write the training step as plain ONNX, for any runtime to go on from here.

        The folder gets ``step.onnx``, ``predict.onnx``, ``state.safetensors`` and ``step.json``.
        A client feeds a batch and the state, and feeds the outputs back as the next state.
        """
        if self._ranks.is_leader:
            exported_step.write(folder, self._recipe, self._state)

    def load_state(self, state: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        """Go on from a state that the exported step has trained elsewhere.

        `state` is a safetensors file, the folder that holds it, or its arrays by name.
        """
        exported_step.load_state(state, self._recipe, self._state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint, atomically. Under MPI, only rank 0 does.

        From a callback, it also holds the data's position, the history and the callbacks' state.
        """
        if self._ranks.is_leader:
            progress = self._progress if self._loop is None else self._loop.progress()
            fingerprint = rerun.fingerprint(self._recipe.objective)
            archive.write(path, plain_values.capture(self, progress), fingerprint)
            self._note_folder(path)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: Any = None,
        threads: int | None = None,
        comm: Any = None,
        loss: LossSource | None = None,
    ) -> Self:
        """Open a checkpoint. This runs no code from the file.

        If it was saved during a fit, the next fit goes on from that very batch, and its history
        from the saved one. An epoch that was under way counts as the first of `epochs`.

        Parameters
        ----------
        path : path
            Under MPI, only rank 0 reads it.
        device, threads : optional
            In place of the saved ones.
        comm : mpi4py communicator, optional
        loss : optional
            In place of the saved one. A function is never saved, and must be given again.
        """
        ranks, given = Ranks(comm), {"device": device, "threads": threads, "loss": loss}
        stored = ranks.read_on_leader("Trainer.load", lambda: archive.read(path))
        check_threads(threads)
        if device is not None:
            require_device(device)
        with archive.refusing(path):
            settings = stored["settings"] | {k: v for k, v in given.items() if v is not None}
            if settings["loss"] is None:
                raise ValueError("its loss is a function, so give that as Trainer.load(loss=...)")
            trainer = cls.__new__(cls)
            trainer._rebuild(stored | {"settings": settings}, comm)
        trainer._note_folder(path)
        return trainer

    @property
    def epoch(self) -> int:
        """How many epochs have ended, in all fits."""
        return self._state.epochs

    @property
    def trainable(self) -> list[str]:
        """The names of the parameters that are trained."""
        return list(self._recipe.objective.trainable)

    @property
    def steps(self) -> int:
        """How many updates have been made."""
        return self._state.steps

    @property
    def device(self) -> str:
        """The device's canonical name."""
        return str(self._programs.device)

    @property
    def learning_rate(self) -> float:
        """The rate of the next update. Setting it scales the rest of a schedule alike."""
        return self._scheduled_rate() * self._state.rate_scale

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        check_number("learning_rate", rate)
        if not (scheduled := self._scheduled_rate()):
            raise ValueError("The optimizer's own rate is now 0, so it cannot be scaled.")
        self._state.rate_scale = float(rate) / scheduled

    def _scheduled_rate(self) -> float:
        return self._recipe.optimizer._schedule()(self._state.steps)

    @property
    def _recipe(self) -> Recipe:
        return self._programs.recipe

    def _stepper_for(self, accumulate: int) -> Stepper:
        is_split = accumulate > 1 or self._ranks.comm is not None
        if is_split not in self._steppers:
            programs, ranks = self._programs, self._ranks
            whole_steps = CursorStepper if programs.device.has_own_memory else Stepper
            self._steppers[is_split] = (
                SplitStepper(programs, ranks) if is_split else whole_steps(programs)
            )
        return self._steppers[is_split]

    def _note_folder(self, checkpoint: str | os.PathLike[str]) -> None:
        self._folders.add(Path(checkpoint).parent.resolve())

    def _take_over(self, checkpoints: Sequence[Path], first_step: int) -> bool:
        return rerun.take_over(self, checkpoints, first_step)

    def _rebuild(self, stored: dict[str, Any], comm: Any) -> None:
        settings = with_available_device(stored["settings"], "This trainer")
        Trainer.__init__(self, stored["model"], comm=comm, **with_available_autodiff(settings))
        plain_values.restore(self, stored["state"], self._state.read())
        self.history = History(stored["state"]["history"])

    def __getstate__(self) -> dict[str, Any]:
        return plain_values.capture(self, self._progress)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        CHECKPOINT.check(stored["version"], "This pickled trainer")
        self._rebuild(stored, None)


def _listeners(callbacks: Iterable[Callback], verbose: bool) -> list[Callback]:
    listeners: list[Callback] = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
    for callback in listeners:
        if not isinstance(callback, Callback):
            raise TypeError(f"callbacks has {callback!r}, which is not a callbacks.Callback.")
    if verbose and not any(isinstance(callback, ProgressBar) for callback in listeners):
        listeners.append(ProgressBar())
    return listeners


def _check_same_on_all_ranks(recipe: Recipe, ranks: Ranks) -> None:
    """Sums of different lengths would break the all-reduce, and other updates would drift apart."""
    weights = {name: (x.dtype, x.shape) for name, x in recipe.objective.model.weights.items()}
    own = {"model": weights, "trainable": recipe.objective.trainable, "optimizer": recipe.optimizer}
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


def _check_finite(weights: Mapping[str, np.ndarray]) -> None:
    for name, weight in weights.items():
        if not np.isfinite(weight).all():
            raise ValueError(f"Parameter {name!r} holds NaN or infinity, so it cannot be trained.")
