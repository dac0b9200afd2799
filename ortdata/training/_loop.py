"""The one training loop. Stopping early, saving and showing progress are callbacks, outside it."""

import math
import sys
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ortdata._step import RunningLoss
from ortdata.callbacks import Callback, Checkpoint, Run
from ortdata.training._checkpoints import identity, plain_values, rerun
from ortdata.training._divergence import divergence
from ortdata.training._feed import NO_BATCHES
from ortdata.training._history import History
from ortdata.training._model import TrainableModel
from ortdata.training._plan import FitPlan
from ortdata.training._rank_positions import RankPositions
from ortdata.training._ranks import SharedError
from ortdata.training._record import FitRecord
from ortdata.training._shares import NO_WEIGHT
from ortdata.training._stepper import Stepper

# Bounds how far a diverged run continues, and how stale a progress bar gets.
_MAX_BLOCK = 256


class Loop(Run):
    """One call of `fit`: its epochs, its validation, and the events that callbacks hear.

    It is itself the `Run` that they are given. `trainer` is only for them.
    """

    def __init__(
        self, trainer: object, model: TrainableModel, record: FitRecord, plan: FitPlan
    ) -> None:
        self._model, self._record, self._plan, self._ranks = model, record, plan, model.ranks
        self._positions = RankPositions(plan.feed, model.ranks, plan.steps_per_epoch is not None)
        # A checkpoint holds the other callbacks' state, so it hears of each event last.
        self._callbacks = sorted(plan.callbacks, key=lambda each: isinstance(each, Checkpoint))
        self._identity, self._difference = identity.of_fit(model, plan)
        self._loss, self._first_rate, self._is_running = RunningLoss(), 0.0, False
        self._explained: set[str | None] = {None}
        self.trainer, self.history = trainer, History(loss=[], learning_rate=[])
        self.epoch, self.epochs, self.batch = 0, plan.epochs, 0
        self.batches: int | None = None
        self.stopped, self.rank, self.first_step = False, model.ranks.rank, model.state.steps
        self._validates = any(self._ranks.gather(plan.validation is not None))
        metrics = {f"val_{name}": metric for name, (metric, _) in plan.evaluator.metrics.items()}
        if self._validates:
            self.history.update({name: [] for name in ["val_loss", *metrics]})
        elif metrics:
            raise SharedError("Metrics are computed on the validation data: give `validation`.")
        self.maximized = {name for name, each in metrics.items() if each.higher_is_better}

    def fit(self) -> History:
        self._record.history, begun = self.history, []
        try:
            for callback in self._callbacks:
                callback.on_fit_begin(self)
                begun.append(callback)
            self._take_place()
            self._is_running = True
            while self.epoch < self.epochs and not self.stopped:
                self._epoch()
        finally:
            self._is_running = self._model.backend.outlook.repeats = False
            self._plan.feed.close()
            for callback in begun:
                callback.on_fit_end(self)
        self._record.position = self._plan.feed.state_dict()
        plain_values.follow_leader(self._model, self._record)
        return self.history

    def _epoch(self) -> None:
        state, outlook = self._model.state, self._model.backend.outlook
        outlook.repeats, outlook.ranks = self.epoch + 1 < self.epochs, self._ranks.size
        if self.batch == 0:
            self._loss = RunningLoss()
            self._positions.mark()
            self._announce_epoch()
            self._first_rate = self._model.learning_rate
        self._train()
        self.history["learning_rate"].append(self._first_rate)
        self.history["loss"].append(self._loss.mean())
        if self._validates:
            scores = self._plan.evaluator.score(self._plan.validation, self._ranks)
            for name, value in scores.items():
                self.history[f"val_{name}"].append(value)
        state.epochs += 1
        self._positions.mark()
        for callback in self._callbacks:
            callback.on_epoch_end(self)
        self.stopped, state.rate_scale = self._ranks.from_leader((self.stopped, state.rate_scale))
        self.epoch, self.batch = self.epoch + 1, 0

    def _announce_epoch(self) -> None:
        steps = self._plan.steps_per_epoch
        self.batches = steps * self._plan.accumulate if steps else self._plan.feed.length
        for callback in self._callbacks:
            callback.on_epoch_begin(self)

    def _train(self) -> None:
        state, stepper = self._model.state, Stepper(self._model, self._loss, self._plan.accumulate)
        with state.snapshot() as restore:
            self._steps(stepper)
            stepper.finish(self.stopped)
            if stepper.has_diverged():
                raise divergence(stepper, restore, f"from before epoch {self.epoch + 1}")
        if not any(self._ranks.gather(self.batch)):
            raise SharedError(NO_BATCHES)
        # A few steps of a stream may well meet no weight, but not a whole pass or a whole fit.
        is_whole = self._plan.steps_per_epoch is None or self.epoch + 1 == self.epochs
        is_idle = not (self._loss.weight or self.stopped) and state.steps == self.first_step
        if is_whole and all(self._ranks.gather(is_idle)):
            raise SharedError(NO_WEIGHT)

    def _steps(self, stepper: Stepper) -> None:
        is_cut = self._plan.steps_per_epoch is not None
        count = max(0, self.batches - self.batch) if is_cut and self.batches else None
        for batches in self._plan.feed.epoch(count, self._block_limit):
            stepper.run(batches)
            self.batch += len(batches.block.starts)
            if not self._continues(stepper):
                return
        if stepper.is_inside_step:
            stepper.end_step()
            self._continues(stepper)

    def _continues(self, stepper: Stepper) -> bool:
        """Tell the callbacks of a sound update, and say whether the epoch may continue."""
        if self._plan.verbose and (obstacle := self._model.backend.obstacle) not in self._explained:
            self._explained.add(obstacle)
            print(f"The step runs without a CUDA graph: {obstacle}.", file=sys.stderr)
        if stepper.is_halted or stepper.is_inside_step:
            return not stepper.is_halted
        with self._ranks.between_sums():
            for callback in self._callbacks:
                callback.on_batch_end(self)
                callback.on_block_end(self)
        return not self.stopped

    def _block_limit(self) -> int:
        needs = (callback.max_block(self) for callback in self._callbacks)
        return 1 if self.stopped else int(min([_MAX_BLOCK, *needs]))

    # What callbacks may ask.

    @property
    def loss(self) -> float:
        return self._loss.last

    def mean_loss(self, *, by_rows: bool = False) -> float:
        return self._loss.mean(by_rows=by_rows)

    def get_weights(self) -> dict[str, np.ndarray]:
        return self._model.state.read()

    def keep_weights(self) -> Mapping[str, np.ndarray]:
        return self._model.state.keep()

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        self._model.state.write(weights)

    def weights_are_finite(self) -> bool:
        return self._model.state.is_finite()

    def resume_from(self, checkpoints: Sequence[Path]) -> bool:
        return bool(checkpoints) and rerun.take_over(
            self._model, self._record, checkpoints, self.first_step, self._difference
        )

    def stop(self) -> None:
        self.stopped = self.stopped or self.rank == 0

    # Saving and resuming.

    def progress(self) -> dict[str, Any] | None:
        """All that is needed to resume from here, in JSON values and arrays."""
        if not self._is_running:
            return self._record.progress
        has_ended = len(self.history["loss"]) > self.epoch
        return {
            "first_step": self.first_step,
            "identity": self._identity,
            "earlier_epochs": self.epochs - self._plan.epochs,
            "history": dict(self.history),
            "stopped": self.stopped,
            "batch": 0 if has_ended else self.batch,
            "learning_rate": self._first_rate,
            "running_loss": asdict(self._loss),
            "data": self._positions.saved(),
            "callbacks": {name: callback.state_dict() for name, callback in self._named().items()},
        }

    def _named(self) -> dict[str, Callback]:
        kinds = [type(callback).__name__ for callback in self._callbacks]
        names = (f"{kind} {kinds[:index].count(kind)}" for index, kind in enumerate(kinds))
        return dict(zip(names, self._callbacks, strict=True))

    def _take_place(self) -> None:
        """Stand where a saved fit or an earlier one stopped, and where rank 0 stands."""
        record = self._record
        plain_values.follow_leader(self._model, record)
        if not (record.progress and self._resume(record.progress)):
            self._positions.start(record.position)
        record.progress = None
        self.stopped = self._ranks.from_leader(self.stopped)

    def _resume(self, saved: dict[str, Any]) -> bool:
        """Continue from what `progress` gave. False if this is a new fit, on other data."""
        # A Checkpoint gives back this very fit. Trainer.load gives one to add further epochs to.
        is_rerun = saved["first_step"] == self.first_step
        if refusal := self._positions.seek(saved["data"]):
            if is_rerun or saved["batch"]:
                raise SharedError(
                    f"The saved fit cannot resume with this data. {refusal} To train on other "
                    "data, load a checkpoint from the end of an epoch, and save into a new folder."
                )
            return False
        self.epoch, self.batch = len(saved["history"]["loss"]), saved["batch"]
        self.epochs += saved["earlier_epochs"] if is_rerun else self.epoch
        self.stopped = saved["stopped"] and is_rerun
        self._remind_callbacks(saved)
        if self.batch:
            self._reenter_epoch(saved)
        return True

    def _remind_callbacks(self, saved: dict[str, Any]) -> None:
        self.history.update(deepcopy(saved["history"]))
        for name, callback in self._named().items():
            if name in saved["callbacks"]:
                callback.load_state_dict(deepcopy(saved["callbacks"][name]))

    def _reenter_epoch(self, saved: dict[str, Any]) -> None:
        state, group = self._model.state, self._plan.accumulate
        # Callbacks hear the epoch begin again, but what they do then must not count twice.
        rate_scale = state.rate_scale
        with state.snapshot() as restore:
            self._announce_epoch()
            restore()
        state.rate_scale = rate_scale
        self._remind_callbacks(saved)
        self._loss = RunningLoss(**deepcopy(saved["running_loss"]))
        self._first_rate = saved["learning_rate"]
        # Rank 0's last update may have been made from fewer batches than the others gave.
        self._positions.enter_epoch(saved["data"], math.ceil(self.batch / group) * group)
