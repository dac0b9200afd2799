"""The trainer: a model, a loss and an optimizer, with the state that they share."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import onnx

from ortdata._backends import State, check_kernels
from ortdata._migrations.checkpoint import migrated
from ortdata._onnx.model import ModelSource
from ortdata._options import check_number
from ortdata._passes.adapters import LoRA
from ortdata._runtime import check_threads, parse_device, require_device
from ortdata._step import LossSource, PenaltySource, Recipe, RunningLoss, Summary, compares_rows
from ortdata.callbacks import Callback
from ortdata.metrics import MetricsSource
from ortdata.optim import Adam, Optimizer
from ortdata.training import _exporting
from ortdata.training._checkpoints import archive, exported_step, plain_values, rerun
from ortdata.training._divergence import divergence
from ortdata.training._evaluation import Evaluator, evaluation_feed, gradients, predict
from ortdata.training._feed import Feed, check_batched, whole
from ortdata.training._history import History
from ortdata.training._loop import Loop
from ortdata.training._model import TrainableModel
from ortdata.training._plan import FitPlan, checkpoint_folders, listed_callbacks
from ortdata.training._profile import Profile, profile
from ortdata.training._ranks import Ranks
from ortdata.training._record import FitRecord
from ortdata.training._saved_folder import save_folder
from ortdata.training._settings import TrainerSettings
from ortdata.training._stepper import Stepper


class Trainer:
    """Trains an ONNX model on ONNX Runtime.

    Parameters
    ----------
    model : ModelProto, bytes, path or str
        A model, its file, its folder, or a Hugging Face id. It is never changed. Of several ONNX
        files the plain one is taken; name another by its path, or as ``hf://owner/name/file``.
    loss : str, object from `ortdata.losses`, or function
        A loss or its name, the name of an output that is the loss, or a function
        ``(prediction, target) -> values`` of `losses.Tensor`, which may take no target. For
        several outputs, a dict from each to its loss or to ``(loss, weight)``; y is then a dict.
    optimizer : object from `ortdata.optim`, optional
        By default ``optim.Adam()``.
    trainable : list of str, optional
        Names or glob patterns, of initializers or of the source names that `summary` shows.
        ``"!pattern"`` takes matches out again. By default the model's learned parameters,
        and not its statistics, filters or tables: `summary` lists what stays fixed, and why.
    output : str, optional
        The output to train and predict. By default the first of floats.
    penalty : losses.L1, losses.L2, or a list of them, optional
    device : str or OrtDevice
    threads : int, optional
        By default one in a pool's worker, else OMP_NUM_THREADS, else every usable core.
    seed : int, optional
        Fixes dropout and the model's other random operators in training. By default it is random.
    comm : mpi4py communicator, optional
        Train one model on all its ranks, each on its share of every batch. The starting weights
        and the seed are rank 0's.
    autodiff : {"ortdata", "onnxruntime"}
        "onnxruntime" needs onnxruntime-training, and takes each operator's gradient from its
        builder wherever that is sound. The first gradient is checked numerically.
    precision : {"float16", "bfloat16"}, optional
        Train with matmuls in 16 bits, on float32 weights. "float16" takes convolutions
        too, scales the loss, and skips an update whose gradients overflow.
    tf32 : bool
        Whether float32 matmuls on CUDA may round their inputs to TensorFloat-32.
    kernels : {"auto", "native", "standard"}
        "native" runs ortdata's own kernels, and "standard" only ONNX Runtime's. "auto" is what
        ORTDATA_KERNELS says, or else "native" on the CPU, with a warning if that was not built.
        On CUDA it is "standard".
    adapter : LoRA, optional
        Train low-rank adapters. `trainable` then names what trains besides, by default nothing.
    recompute : bool
        Keep few activations, and compute the others again for the backward pass.
    constants : dict, optional
        A value for each input that is the same for all rows, such as ``{"sr": 16000}``.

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
    # The fit under way.
    _loop: Loop | None = None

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
        kernels: str = "auto",
        adapter: LoRA | None = None,
        recompute: bool = False,
        constants: Mapping[str, Any] | None = None,
    ) -> None:
        settings = TrainerSettings(
            loss=loss,
            optimizer=Adam() if optimizer is None else optimizer,
            trainable=trainable,
            output=output,
            penalty=penalty,
            device=device,
            threads=threads,
            seed=seed,
            autodiff=autodiff,
            precision=precision,
            tf32=tf32,
            kernels=kernels,
            adapter=adapter,
            recompute=recompute,
            constants=constants,
            unties=True,
        )
        self._model, self._record = TrainableModel(model, settings, Ranks(comm)), FitRecord()
        with self._ranks.together("Trainer()"):
            plain_values.follow_leader(self._model, self._record)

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
        metrics: MetricsSource = (),
    ) -> History:
        """Train for `epochs` further epochs.

        Parameters
        ----------
        data : OrtDataLoader, batched Dataset, or iterable of batches
            A batch is ``(X, y)`` or ``(X, y, sample_weight)``.
        epochs : int
        steps_per_epoch : int, optional
            End an epoch after this many updates. The next continues from there.
        validation : optional
            Anything that `evaluate` takes. It is scored after each epoch, as ``"val_loss"``.
        callbacks : list of Callback
        verbose : bool
            Show a progress bar, and on CUDA, say why a step cannot be captured as a graph.
        accumulate : int
            Make each update from this many batches, as if they were one.
        metrics : list, optional
            As for `score`. Each is computed on the validation data, as ``"val_<name>"``.

        Raises
        ------
        ValueError
            If the data is bad.
        DivergenceError
            If training diverges. The last finite epoch's weights are kept.
        """
        check_batched(data)
        check_number("epochs", epochs, whole=True)
        check_number("accumulate", accumulate, 1, whole=True)
        if steps_per_epoch is not None:
            check_number("steps_per_epoch", steps_per_epoch, 1, whole=True)
        with self._ranks.together("fit"):
            callbacks = listed_callbacks(callbacks, verbose)
            model = rerun.as_stored(self._model, self._record, checkpoint_folders(callbacks))
            in_pairs = compares_rows(model.objective)
            plan = FitPlan(
                Feed(data, model.convert, model.backend.staged, in_pairs=in_pairs),
                None if validation is None else evaluation_feed(model, validation),
                Evaluator(model, metrics),
                callbacks,
                epochs,
                steps_per_epoch,
                accumulate,
                verbose,
            )
            plan.check(self._ranks)
            self._model, self._loop = model, Loop(self, model, self._record, plan)
            try:
                return self._loop.fit()
            finally:
                self._loop = None

    def step(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Update on one batch, and return its loss from before the update."""
        model, steps, loss = self._model, self._state.steps, RunningLoss()
        with self._ranks.together("step"):
            stepper = Stepper(model, loss)
            stepper.run(whole(model.convert(X, y, sample_weight)))
        if stepper.has_diverged():
            # The side that the step has read is still whole.
            rewind = partial(setattr, model.state, "steps", steps)
            raise divergence(stepper, rewind, "from before this step")
        return loss.last

    def gradients(
        self, X: Any, y: Any = None, sample_weight: Any = None
    ) -> tuple[float, dict[str, np.ndarray]]:
        """The loss and each trainable parameter's gradient, with penalties and before clipping."""
        return gradients(self._model, self._model.convert(X, y, sample_weight))

    def profile(self, X: Any, y: Any = None) -> Profile:
        """Where a step on this batch spends its time, by layer and by kernel, as a table.

        It takes a few steps on a copy of the state, so the trainer stays as it is.
        """
        return profile(self._model, self._model.convert(X, y))

    def evaluate(self, data: Any) -> float:
        """The mean loss in inference mode, without penalties.

        `data` is anything that `fit` takes, or arrays as ``(X, y)`` or ``(X, y, sample_weight)``.
        A loader gives each row once, and is not advanced. Under MPI, a loader with a shard is
        scored by all the ranks together, and anything else by this rank alone.
        """
        return self._scores("evaluate", data, ())["loss"]

    def score(self, data: Any, metrics: MetricsSource) -> dict[str, float]:
        """Each metric by its name, for anything that `evaluate` takes.

        `metrics` lists names, objects from `ortdata.metrics`, or functions ``(prediction, y)`` of
        arrays. In a dict, a key is a metric's name, or the output that its metrics are for.
        """
        return {k: x for k, x in self._scores("score", data, metrics).items() if k != "loss"}

    def _scores(self, call: str, data: Any, metrics: MetricsSource) -> dict[str, float]:
        feed, evaluator = evaluation_feed(self._model, data), Evaluator(self._model, metrics)
        ranks = Ranks() if feed.shard is None else self._ranks
        with ranks.together(call):
            return evaluator.score(feed, ranks)

    def predict(self, X: Any) -> np.ndarray:
        """The output in inference mode, for arrays, a loader's rows as stored, or a Dataset."""
        return predict(self._model, X)

    def get_parameters(self) -> dict[str, np.ndarray]:
        """A copy of every parameter by its initializer's name, with frozen ones and statistics."""
        return self._model.get_parameters()

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Replace some or all of the parameters. The optimizer's state stays."""
        self._model.set_parameters(parameters)

    def summary(self) -> Summary:
        """A table of the parameters by layer: their source names, counts, and which ones train."""
        objective = self._recipe.objective
        return Summary.of(objective.model, objective.parameters, objective.trainable)

    def to_onnx(self, *, adapter_inputs: bool = False) -> onnx.ModelProto:
        """The model with its current weights, in inference mode.

        An adapter is merged into a float weight, and kept beside a quantized one. With
        `adapter_inputs` it is left out, and the model takes any ``.onnx_adapter`` as it runs.
        """
        return _exporting.inference_model(self._model.trained(), adapter_inputs)

    def save_onnx(self, path: str | os.PathLike[str], *, adapter_inputs: bool = False) -> None:
        """Write what `to_onnx` gives, atomically. Past 2 GB, the weights go to ``<path>.data``."""
        if self._ranks.is_leader:
            _exporting.save_model(self._model.trained(), path, adapter_inputs)

    def save_folder(
        self,
        folder: str | os.PathLike[str],
        *,
        labels: Iterable[Any] | None = None,
        configs: Mapping[str, Any] | None = None,
        adapter_inputs: bool = False,
    ) -> None:
        """Write the model's folder again, tuned: its tokenizer and configs, and no other weights.

        The model has the base's inputs and outputs. A head from `layers.with_head` stays, as the
        first output, only if it has weights. The write is atomic, and replaces only a folder that
        ortdata wrote and that is not the base.

        Parameters
        ----------
        folder : path
        labels : list, optional
            The name of each class, for ``config.json``.
        configs : dict, optional
            Keys to set in each JSON file, by its name. A list replaces it, and None leaves it out.
        adapter_inputs : bool
            Keep the adapter out of the model, as ``adapter.onnx_adapter``, for a runtime to switch.
        """
        if self._ranks.is_leader:
            save_folder(self._model.trained(), folder, labels, configs or {}, adapter_inputs)

    def save_adapter(self, path: str | os.PathLike[str]) -> None:
        """Write the adapter, and whatever else has trained, without the base model.

        ``<folder>/adapter_model.safetensors`` makes a folder that peft loads, with an
        ``adapter_config.json``. A path in ``.onnx_adapter`` gets ONNX Runtime's format, for the
        model that ``save_onnx(adapter_inputs=True)`` writes.
        """
        if self._ranks.is_leader:
            _exporting.save_adapter(self._model.trained(), path)

    def load_adapter(self, path: str | os.PathLike[str]) -> None:
        """Replace the trainer's adapter, if it has one, with what `save_adapter` or peft wrote.

        `path` is peft's folder, its safetensors file, or an ``.onnx_adapter``. The adapter keeps
        its own ranks and targets, and the optimizer's state starts afresh.
        """
        self._refuse_during_fit("The adapter")
        loaded = _exporting.load_adapter(self._model.trained(), path, self.trainable)
        self._model = self._model.with_adapter(loaded)
        # A saved fit's callbacks may hold weights of the old adapter.
        self._record.progress = None

    def export_step(self, folder: str | os.PathLike[str]) -> None:
        """Write the training step as plain ONNX, for any runtime to continue from here.

        The folder gets ``step.onnx``, ``predict.onnx``, ``state.safetensors`` and ``step.json``.
        A client feeds a batch and the state, and feeds the outputs back as the next state.
        """
        if self._ranks.is_leader:
            exported_step.write(folder, self._model)

    def load_state(self, state: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        """Continue from a state that the exported step has trained elsewhere.

        `state` is a safetensors file, the folder that holds it, or its arrays by name. A trainer
        that has taken no step, and has the default `trainable`, takes on the step's.
        """
        self._model = exported_step.load_state(state, self._model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint, atomically. Under MPI, only rank 0 does.

        From a callback, it also holds the data's position, the history and the callbacks' state.
        With an adapter, it holds the base file's path and hash in place of the model.
        """
        if self._ranks.is_leader:
            model, record = self._model, self._record
            now = record if self._loop is None else replace(record, progress=self._loop.progress())
            fingerprint = rerun.fingerprint(model)
            stored = plain_values.capture(model, now, may_refer=True)
            archive.write(path, stored, fingerprint, keep=model.objective.model.files)
            record.note_checkpoint(path, fingerprint)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: Any = None,
        threads: int | None = None,
        comm: Any = None,
        loss: LossSource | None = None,
        optimizer: Optimizer | None = None,
        kernels: str | None = None,
        model: ModelSource | None = None,
    ) -> Self:
        """Open a checkpoint. This runs no code from the file.

        If it was saved during a fit, the next fit resumes from that very batch, and its history
        from the saved one. An epoch that was under way counts as the first of `epochs`.

        Parameters
        ----------
        path : path
            Under MPI, only rank 0 reads it.
        device, threads, kernels : optional
            In place of the saved ones.
        comm : mpi4py communicator, optional
        loss, optimizer : optional
            In place of the saved ones. Your own code is never saved, and must be given again.
        model : path, optional
            Where an adapter's base file is now. A checkpoint that holds its model needs none.
        """
        ranks = Ranks(comm)
        stored = ranks.read_on_leader("Trainer.load", lambda: archive.read(path))
        check_threads(threads)
        if device is not None:
            require_device(device)
        if kernels is not None:
            check_kernels(kernels)
        given = {"device": device, "threads": threads, "loss": loss, "optimizer": optimizer}
        trainer = cls.__new__(cls)
        with archive.refusing(path):
            settings = stored["settings"] | {k: v for k, v in given.items() if v is not None}
            # To have asked for the CPU's kernels is not to have asked for CUDA's.
            was, now = (parse_device(each["device"]) for each in (stored["settings"], settings))
            if now.has_own_memory and not was.has_own_memory:
                settings["kernels"] = "auto"
            for name, kind in (("loss", "a function"), ("optimizer", "your own code")):
                if settings[name] is None:
                    raise ValueError(
                        f"its {name} is {kind}, so give that as Trainer.load({name}=...)"
                    )
            trainer._model, trainer._record = plain_values.rebuild(
                stored | {"settings": settings}, ranks, model, kernels
            )
        trainer._record.note_checkpoint(path, stored["fingerprint"])
        return trainer

    @property
    def history(self) -> History:
        """That of the latest fit, even if it was interrupted."""
        return self._record.history

    @history.setter
    def history(self, history: History) -> None:
        self._record.history = history

    @property
    def epoch(self) -> int:
        """How many epochs have ended, in all fits."""
        return self._state.epochs

    @property
    def trainable(self) -> list[str]:
        """The names of the parameters that are trained. Set it to patterns, between fits.

        What keeps training keeps the optimizer's state, and the rest starts afresh.
        """
        return list(self._recipe.objective.trainable)

    @trainable.setter
    def trainable(self, patterns: Sequence[str] | None) -> None:
        self._refuse_during_fit("`trainable`")
        self._model.choose(patterns)

    @property
    def steps(self) -> int:
        """How many updates have been made."""
        return self._state.steps

    @property
    def device(self) -> str:
        """The device's canonical name."""
        return str(self._model.backend.device)

    @property
    def kernels(self) -> str:
        """What runs the step: ``"native"`` or ``"standard"``."""
        return "standard" if self._model.backend.library is None else "native"

    @property
    def learning_rate(self) -> float:
        """The rate of the next update. Setting it scales the rest of a schedule alike."""
        return self._model.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        check_number("learning_rate", rate)
        if not (scheduled := self._recipe.optimizer.learning_rate(self.steps)):
            raise ValueError("The optimizer's own rate is now 0, so it cannot be scaled.")
        self._state.rate_scale = float(rate) / scheduled

    def _refuse_during_fit(self, subject: str) -> None:
        if self._loop is not None:
            raise ValueError(f"{subject} cannot change during a fit. Call fit once for each stage.")

    @property
    def _ranks(self) -> Ranks:
        return self._model.ranks

    @property
    def _recipe(self) -> Recipe:
        return self._model.recipe

    @property
    def _state(self) -> State:
        return self._model.state

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def __getstate__(self) -> dict[str, Any]:
        return plain_values.capture(self._model, self._record)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        stored = migrated(stored, "This pickled trainer")
        self._model, self._record = plain_values.rebuild(stored, Ranks())


def model_of(trainer: Trainer) -> TrainableModel:
    """For ortdata's other packages, which need more of a trainer than its users do."""
    return trainer._model
