"""scikit-learn's rules for the end of an epoch: what is recorded, and when to slow down or stop."""

import math
from typing import TYPE_CHECKING

from ortdata.callbacks import Callback, Run

if TYPE_CHECKING:
    from ortdata.estimators._base import Estimator
    from ortdata.estimators._inputs import Samples

_SMALLEST_RATE = 1e-6


class EpochRules(Callback):
    """Keeps the estimator's record, and with `held_out` rows, its best weights."""

    def __init__(self, estimator: "Estimator", held_out: "Samples | None", rows: int) -> None:
        self._estimator, self._held_out, self._rows = estimator, held_out, rows
        self._best_weights: dict = {}
        self.has_converged = False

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
        estimator = self._estimator
        estimator.n_iter_ += 1
        estimator.t_ += self._rows
        estimator.loss_ = run.mean_loss(by_rows=True)
        estimator.loss_curve_.append(estimator.loss_)
        estimator._say(f"Iteration {estimator.n_iter_}, loss = {estimator.loss_:.8f}")
        stalled = self._loss_stalled() if self._held_out is None else self._score_stalled(run)
        estimator._stalled_epochs = estimator._stalled_epochs + 1 if stalled else 0
        if (rate := estimator._next_rate()) is not None:
            run.trainer.learning_rate = rate
        if estimator._stalled_epochs > estimator.n_iter_no_change:
            self._slow_down_or_stop(run)

    def on_fit_end(self, run: Run) -> None:
        if self._best_weights:
            run.set_weights(self._best_weights)

    def _loss_stalled(self) -> bool:
        estimator = self._estimator
        best = _or(estimator.best_loss_, math.inf)
        estimator.best_loss_ = min(best, estimator.loss_)
        return estimator.loss_ > best - estimator.tol

    def _score_stalled(self, run: Run) -> bool:
        estimator = self._estimator
        assert self._held_out is not None
        assert estimator.validation_scores_ is not None
        weights, best = run.get_weights(), _or(estimator.best_validation_score_, -math.inf)
        scores = estimator._scores_in_training(run.trainer, weights, self._held_out.X)
        score = estimator._validation_score(scores, self._held_out)
        estimator.validation_scores_.append(score)
        estimator._say(f"Validation score: {score:f}")
        run.history.setdefault("val_score", []).append(score)
        if score > best:
            estimator.best_validation_score_, self._best_weights = score, weights
        return score < best + estimator.tol

    def _slow_down_or_stop(self, run: Run) -> None:
        estimator = self._estimator
        watched = "Training loss" if self._held_out is None else "Validation score"
        news = (
            f"{watched} did not improve more than tol={estimator.tol:f} for "
            f"{estimator.n_iter_no_change} consecutive epochs."
        )
        if estimator._is_adaptive() and run.trainer.learning_rate > _SMALLEST_RATE:
            run.trainer.learning_rate /= 5
            estimator._stalled_epochs = 0
            estimator._say(f"{news} Setting learning rate to {run.trainer.learning_rate:f}")
            return
        estimator._say(f"{news}{' Learning rate too small.' * estimator._is_adaptive()} Stopping.")
        self.has_converged = True
        run.stop()


def _or(value: float | None, default: float) -> float:
    return default if value is None else value
