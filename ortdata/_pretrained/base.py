"""From `fit` to a tuned trainer, with scikit-learn's conventions and fine-tuning's defaults."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from ortdata import optim
from ortdata._disk import FilePath
from ortdata._folders import Folder, locate
from ortdata._formats import PRETRAINED_PICKLE
from ortdata._options import check_number, check_verbose
from ortdata._passes.adapters import LoRA
from ortdata._pretrained.conventions import Estimator, not_fitted, sample_seed
from ortdata._pretrained.job import Job
from ortdata._runtime import check_threads, parse_device, with_available_device
from ortdata._step import quantized_weights
from ortdata.callbacks import Callback, EarlyStopping
from ortdata.data import Container, Dataset
from ortdata.training import History, Trainer, model_of

# "auto" holds out a tenth of the rows, up to the second number. Fewer than the first are too
# noisy to choose an epoch by.
_HELD_OUT = (200, 1000)


@dataclass
class _Opened:
    """A job and its trainer, which serves one thread at a time."""

    job: Job
    trainer: Trainer
    # The arguments that it was opened with, unless it was fitted.
    arguments: dict[str, Any] | None = None
    lock: Any = field(default_factory=threading.RLock)


@dataclass(eq=False, repr=False)
class PretrainedEstimator(Estimator):
    """The arguments that the four estimators share. Each of them supplies a `Job`."""

    model: FilePath
    _: KW_ONLY
    file: str | None = None
    epochs: int = 3
    batch_size: int = 16
    learning_rate: float | None = None
    trainable: Sequence[str] | None = None
    adapter: LoRA | Literal["auto"] | None = "auto"
    validation_fraction: float | Literal["auto"] = "auto"
    test_fraction: float = 0.0
    callbacks: Sequence[Callback] = ()
    random_state: Any = 0
    verbose: bool | int = False
    device: Any = "cpu"
    threads: int | None = None

    def _job(self, folder: Folder, y: Any) -> Job:
        """The task of these labels, or without any, the one that the folder states."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any = None, *, validation: Any = None) -> Self:
        """Fine-tune, starting from `model`.

        Parameters
        ----------
        X, y
            As the class describes.
        validation : optional
            ``(X, y)``, or X where there is no y, in place of `validation_fraction`.

        Raises
        ------
        ValueError
            If the input is bad, or training diverges. The estimator stays as it was.
        """
        self._check_settings()
        seed = sample_seed(self.random_state)
        file = locate(self.model, self.file)
        job = self._job(Folder.around(file), y)
        examples = job.examples(X, y)
        # These rows choose no epoch, which would flatter their score.
        examples, test = _split(
            job, examples, math.ceil(examples.n_rows * self.test_fraction), seed
        )
        if validation is None:
            examples, held_out = _split(job, examples, self._validation_rows(examples.n_rows), seed)
        else:
            held_out = _given(job, validation, has_y=y is not None)
        steps = self.epochs * math.ceil(examples.n_rows / self.batch_size)
        trainer = self._trainer(job, file, steps, seed)
        callbacks, checked = list(self.callbacks), None
        if held_out is not None:
            checked = job.batches(held_out, self.batch_size, None, trainer)
            if self.epochs > 1 and not any(isinstance(x, EarlyStopping) for x in callbacks):
                callbacks.append(EarlyStopping(self.epochs, monitor=f"val_{job.metric or 'loss'}"))
        tested = None if test is None else job.batches(test, self.batch_size, None, trainer)
        before = None if tested is None else _scores(job, trainer, tested)
        self.history_: History = trainer.fit(
            job.batches(examples, self.batch_size, seed, trainer),
            self.epochs,
            validation=checked,
            metrics=[job.metric] if job.metric and checked is not None else [],
            callbacks=callbacks,
            verbose=bool(self.verbose),
        )
        self.initial_scores_ = before
        self.scores_ = None if tested is None else _scores(job, trainer, tested)
        self.n_test_rows_ = 0 if test is None else test.n_rows
        self._columns = _column_names(X)
        # With the step goes its memory for gradients and activations.
        model_of(trainer).backend.programs.clear()
        self._state = _Opened(job, trainer)
        return self

    def save(self, folder: FilePath) -> None:
        """Write a folder that deploys, and that this class opens again as `model`."""
        save_with_notes(self, folder, {})

    def _check_settings(self) -> None:
        check_number("epochs", self.epochs, 1, whole=True)
        check_number("batch_size", self.batch_size, 1, whole=True)
        if self.learning_rate is not None:
            check_number("learning_rate", self.learning_rate, above=True)
        if self.validation_fraction != "auto":
            check_number("validation_fraction", self.validation_fraction, 0, 1, below=True)
        check_number("test_fraction", self.test_fraction, 0, 1, below=True)
        if not (self.adapter in ("auto", None) or isinstance(self.adapter, LoRA)):
            raise ValueError(
                f"adapter is {self.adapter!r:.80}, but must be a LoRA, 'auto' or None."
            )
        if isinstance(self.trainable, str):
            raise TypeError(f"trainable must be a list of patterns, such as [{self.trainable!r}].")
        check_verbose(self.verbose)
        check_threads(self.threads)

    def _validation_rows(self, rows: int) -> int:
        if self.validation_fraction != "auto":
            return math.ceil(rows * self.validation_fraction)
        least, most = _HELD_OUT
        return min(rows // 10, most) if rows // 10 >= least and self.epochs > 1 else 0

    def _trainer(self, job: Job, file: Path, steps: int, seed: int) -> Trainer:
        source = job.model(file, seed)

        def trainer(adapter: LoRA | None) -> Trainer:
            trainable, optimizer = self._recipe(job, steps, has_adapter=adapter is not None)
            options = self._options(job)
            options.update(trainable=trainable or None, adapter=adapter)
            return Trainer(source, job.loss, optimizer, seed=seed, **options)

        if self.adapter != "auto":
            return trainer(self.adapter)
        if self.trainable is not None:
            return trainer(None)
        if not job.needs_adapter:
            whole = trainer(None)
            if not quantized_weights(model_of(whole).objective.model):
                return whole
        return trainer(LoRA())

    def _recipe(self, job: Job, steps: int, has_adapter: bool) -> tuple[list[str], optim.Optimizer]:
        """What trains, and how."""
        patterns = list(self.trainable or ())
        if self.trainable is None and not has_adapter:
            patterns = [f"!{name}" for name in job.frozen]
        is_head_alone = self.trainable is not None and not (patterns or has_adapter)
        if is_head_alone and not job.head:
            raise ValueError("trainable is empty, but the model has no head to train alone.")
        is_light = has_adapter or is_head_alone
        # Patterns that only take out begin with everything, and so with the head.
        if any(each[:1] != "!" for each in patterns) or (is_light and not patterns):
            patterns += job.head
        peak = self.learning_rate or (job.adapter_learning_rate if is_light else job.learning_rate)
        optimizer = _adam(peak, steps)
        if job.head_learning_rate > peak and not (is_head_alone and self.learning_rate):
            body: dict[Any, optim.Optimizer] = (
                {} if is_head_alone else {tuple(f"!{each}" for each in job.head): optimizer}
            )
            optimizer = optim.Groups(body | {"*": _adam(job.head_learning_rate, steps)})
        return patterns, optim.ClipByGlobalNorm(optimizer, 1.0)

    def _options(self, job: Job) -> dict[str, Any]:
        return {"device": self.device, "threads": self.threads, "constants": job.constants}

    @contextmanager
    def _opened(self) -> Iterator[tuple[Job, Trainer]]:
        """What was fitted, or before any fit, `model` as it is."""
        state, arguments = vars(self).get("_state"), self.get_params()
        if state is None or state.arguments not in (None, arguments):
            self._check_settings()
            file = locate(self.model, self.file)
            job = self._job(Folder.around(file), None)
            trainer = Trainer(job.model(file, None), job.loss, optim.SGD(), **self._options(job))
            state = self._state = _Opened(job, trainer, arguments)
        with state.lock:
            yield state.job, state.trainer

    def _check_columns(self, X: Any) -> None:
        """A table's columns are read by their order, so another order is another task."""
        given, fitted = _column_names(X), getattr(self, "_columns", [])
        if given != fitted and {*given} == {*fitted}:
            raise ValueError(f"X has the columns {given}, but fit had them in the order {fitted}.")

    def _outputs(self, X: Any) -> np.ndarray:
        self._check_columns(X)
        with self._opened() as (job, trainer):
            return job.outputs(job.examples(X, None), self.batch_size, trainer)

    def _score(self, X: Any, y: Any = None) -> float:
        """The job's metric, or else minus its loss."""
        self._check_columns(X)
        with self._opened() as (job, trainer):
            batches = job.batches(job.examples(X, y), self.batch_size, None, trainer)
            (score,) = _scores(job, trainer, batches).values()
            return score if job.metric else -score

    def __getstate__(self) -> dict[str, Any]:
        """The attributes, and a fitted trainer. That holds the model and its folder's configs."""
        attributes: dict[str, Any] = vars(self) | {"device": str(parse_device(self.device))}
        if isinstance(self.model, Path):
            attributes["model"] = str(self.model)
        stored = {"version": PRETRAINED_PICKLE.version, "attributes": attributes}
        if (state := attributes.pop("_state", None)) is None or state.arguments is not None:
            return stored
        with state.lock:
            trainer = state.trainer.__getstate__()
        # No fit continues from here, and Adam's moments are twice the size of the weights.
        trainer["settings"]["optimizer"], trainer["state"]["slots"] = optim.SGD(), {}
        return stored | {"trainer": trainer, "classes": getattr(state.job, "classes", None)}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        PRETRAINED_PICKLE.check(stored["version"], "This pickled estimator")
        self.__dict__.update(stored["attributes"])
        if "trainer" in stored:
            self.__dict__.update(with_available_device(stored["attributes"], "This estimator"))
            trainer = Trainer.__new__(Trainer)
            trainer.__setstate__(stored["trainer"])
            folder = model_of(trainer).objective.model.folder
            self._state = _Opened(self._job(folder, stored["classes"]), trainer)


def save_with_notes(
    estimator: PretrainedEstimator, folder: FilePath, notes: dict[str, Any], **options: Any
) -> None:
    """`save`, with further JSON values for the manifest, and options of `Trainer.save_folder`."""
    # An interrupted fit, or a search, which fits copies, leaves an estimator that still predicts.
    if not hasattr(estimator, "history_"):
        raise not_fitted(
            f"This {type(estimator).__name__} has finished no fit, so it would save its model "
            "untuned. Call fit first, or after a search, save its best_estimator_."
        )
    with estimator._opened() as (job, trainer):
        job.save(trainer, folder, notes, **options)


def _split(
    job: Job, examples: Container, count: int, seed: int
) -> tuple[Container, Container | None]:
    """The rows that stay, and up to `count` others. Duplicates are never parted."""
    if not count:
        return examples, None
    _, groups, sizes = np.unique(job.checksums(examples), return_inverse=True, return_counts=True)
    spare, chosen = job.spare_rows(examples), []
    needed = {*np.delete(groups, spare)}
    for group in dict.fromkeys(groups[np.random.default_rng(seed).permutation(spare)]):
        if group not in needed and sizes[group] <= count:
            chosen.append(group)
            count -= sizes[group]
    is_held = np.isin(groups, chosen)
    return examples[~is_held], examples[is_held] if chosen else None


def _given(job: Job, validation: Any, has_y: bool) -> Container:
    if has_y and not (isinstance(validation, tuple) and len(validation) == 2):
        raise ValueError("validation must be a tuple (X, y).")
    try:
        return job.examples(*(validation if has_y else (validation, None)))
    except ValueError as error:
        raise ValueError(f"In validation: {error}") from error


def _column_names(X: Any) -> list[str]:
    return [name for name in getattr(X, "columns", ()) if isinstance(name, str)]


def _scores(job: Job, trainer: Trainer, batches: Dataset) -> dict[str, float]:
    if job.metric is None:
        return {"loss": trainer.evaluate(batches)}
    return trainer.score(batches, [job.metric])


def _adam(peak: float, steps: int) -> optim.Optimizer:
    """Its rate rises for a tenth of the steps, and then falls to 0."""
    rising = math.ceil(steps / 10)
    return optim.Adam(optim.WarmUp(optim.LinearDecay(peak, max(steps - rising, 1)), rising))
