"""A fit by epochs, under scikit-learn's rules: what is recorded, and when to slow down or stop."""

import math
import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split

from ortdata.callbacks import Callback, Run
from ortdata.estimators._inputs import Order, Samples, Weights
from ortdata.estimators._model import EstimatorModel
from ortdata.estimators._tasks import Task
from ortdata.training import DivergenceError, Trainer, model_of

_SMALLEST_RATE = 1e-6


class EpochFit(Callback):
    """One call of `fit` or `partial_fit`.

    It reads the estimator's arguments, and writes its record, such as `loss_curve_`.
    """

    # What one call hands on to the next, besides the weights and that record.
    stalled_epochs = 0
    # "slots" names the kind of optimizer, and "arrays", "steps" and "rate" are its state.
    optimizer_state: dict[str, Any] | None = None

    def __init__(
        self, estimator: Any, task: Task, model: EstimatorModel, rng: Any, partial: bool
    ) -> None:
        self._estimator, self._task, self._model = estimator, task, model
        self._rng, self._partial = rng, partial
        self._best_weights: Weights = {}
        self._has_converged = False

    def run(self, trainer: Trainer, samples: Samples) -> None:
        estimator, model = self._estimator, self._model
        rows, self._held_out = self._split(samples)
        order = Order(len(samples.y), rows, self._rng if estimator.shuffle else None)
        self._rows, data = len(order), model.batches(trainer, samples, order)
        self._load_state(trainer)
        try:
            epochs = 1 if self._partial else estimator.max_iter
            shows_bar = bool(estimator.verbose) and model.shows_bar
            trainer.fit(data, epochs, callbacks=[self], verbose=shows_bar)
        except KeyboardInterrupt:
            warnings.warn("Training interrupted by user.", stacklevel=2)
        except DivergenceError as error:
            self._save_state(trainer)
            self._report_divergence(error)
        else:
            if not (self._partial or self._has_converged):
                warnings.warn(
                    f"Stochastic Optimizer: Maximum iterations ({estimator.max_iter}) reached and "
                    "the optimization hasn't converged yet.",
                    ConvergenceWarning,
                    stacklevel=2,
                )
        self._save_state(trainer)

    def on_fit_begin(self, run: Run) -> None:
        # The lists are copied, so that a failed fit leaves the earlier ones as they were.
        estimator, known = self._estimator, vars(self._estimator)
        estimator.n_iter_, estimator.t_ = 0, known.get("t_", 0)
        estimator.loss_curve_ = list(known.get("loss_curve_", ()))
        if self._held_out is None:
            estimator.validation_scores_ = estimator.best_validation_score_ = None
            estimator.best_loss_ = _or(known.get("best_loss_"), math.inf)
        else:
            estimator.validation_scores_ = list(known.get("validation_scores_") or ())
            estimator.best_validation_score_ = _or(known.get("best_validation_score_"), -math.inf)
            estimator.best_loss_ = None
            # A warm start that never beats the earlier score ends on its last weights.
            if estimator.best_validation_score_ == -math.inf:
                self._best_weights = run.get_weights()

    def on_epoch_end(self, run: Run) -> None:
        estimator, held_out = self._estimator, self._held_out
        estimator.n_iter_ += 1
        estimator.t_ += self._rows
        estimator.loss_ = run.mean_loss(by_rows=True)
        estimator.loss_curve_.append(estimator.loss_)
        self._say(f"Iteration {estimator.n_iter_}, loss = {estimator.loss_:.8f}")
        stalled = self._loss_stalled() if held_out is None else self._score_stalled(run, held_out)
        self.stalled_epochs = self.stalled_epochs + 1 if stalled else 0
        if self._model.schedule == "invscaling":
            decay = (estimator.t_ + 1) ** estimator.power_t
            run.trainer.learning_rate = estimator.learning_rate_init / decay
        if self.stalled_epochs > estimator.n_iter_no_change:
            self._slow_down_or_stop(run)

    def on_fit_end(self, run: Run) -> None:
        if self._best_weights:
            run.set_weights(self._best_weights)

    def _split(self, samples: Samples) -> tuple[np.ndarray | None, Samples | None]:
        """The numbers of the training rows, which stay where they are, and the other rows."""
        if not self._estimator.early_stopping:
            return None, None
        rows, others = train_test_split(
            np.arange(len(samples.y)),
            test_size=self._estimator.validation_fraction,
            random_state=self._rng,
            stratify=self._task.strata(samples.y),
        )
        if len(others) < 2:
            raise ValueError(
                "The validation set is too small. Increase 'validation_fraction' or the size of "
                "your dataset."
            )
        return rows, samples.take(others)

    def _load_state(self, trainer: Trainer) -> None:
        """Only `partial_fit` continues with the optimizer's state, if that is of its kind."""
        state, saved = model_of(trainer).state, self.optimizer_state
        if not (self._partial and saved and saved["slots"] == list(state.layout.slots)):
            saved = {"arrays": {}, "steps": 0, "rate": 1.0}
        slots = state.layout.initial_slots() | saved["arrays"]
        state.load(saved["steps"], slots | self._model.weights)
        state.rate_scale = saved["rate"]

    def _save_state(self, trainer: Trainer) -> None:
        state = model_of(trainer).state
        arrays = state.read(slots=True)
        self._model.update({n: arrays.pop(n) for n in self._model.weights if n in arrays})
        self.optimizer_state = {
            "slots": list(state.layout.slots),
            "arrays": arrays,
            "steps": state.steps,
            "rate": state.rate_scale,
        }

    def _report_divergence(self, error: DivergenceError) -> None:
        estimator = self._estimator
        kept = "best weights" if estimator.early_stopping else "weights from before that epoch"
        message = (
            f"Training diverged in epoch {estimator.n_iter_ + 1}, and values became non-finite: "
            f"{error.finding}. The {kept} are kept. {error.other_advice or self._model.advice}"
        )
        if not estimator.early_stopping:
            raise DivergenceError(message) from None
        warnings.warn(message, ConvergenceWarning, stacklevel=2)

    def _loss_stalled(self) -> bool:
        estimator = self._estimator
        best = estimator.best_loss_
        estimator.best_loss_ = min(best, estimator.loss_)
        return estimator.loss_ > best - estimator.tol

    def _score_stalled(self, run: Run, held_out: Samples) -> bool:
        estimator, task, model = self._estimator, self._task, self._model
        best = estimator.best_validation_score_
        score = task.score(model.head(task), model.scores(task, held_out.X, run.trainer), held_out)
        estimator.validation_scores_.append(score)
        self._say(f"Validation score: {score:f}")
        run.history.setdefault("val_score", []).append(score)
        if score > best:
            estimator.best_validation_score_, self._best_weights = score, run.get_weights()
        return score < best + estimator.tol

    def _slow_down_or_stop(self, run: Run) -> None:
        estimator, slows = self._estimator, self._model.schedule == "adaptive"
        watched = "Training loss" if self._held_out is None else "Validation score"
        news = (
            f"{watched} did not improve more than tol={estimator.tol:f} for "
            f"{estimator.n_iter_no_change} consecutive epochs."
        )
        if slows and run.trainer.learning_rate > _SMALLEST_RATE:
            run.trainer.learning_rate /= 5
            self.stalled_epochs = 0
            self._say(f"{news} Setting learning rate to {run.trainer.learning_rate:f}")
            return
        self._say(f"{news}{' Learning rate too small.' * slows} Stopping.")
        self._has_converged = True
        run.stop()

    def _say(self, line: str) -> None:
        if self._estimator.verbose and not self._model.shows_bar:
            print(line)


def _or(value: float | None, default: float) -> float:
    return default if value is None else value
