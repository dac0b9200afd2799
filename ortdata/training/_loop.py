"""The one training loop. Stopping early, saving and showing progress are callbacks, outside it."""

import math
from collections.abc import Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from ortdata._execution import (
    NO_BATCHES,
    NO_WEIGHT,
    Feed,
    Ranks,
    Scorer,
    SharedError,
    SplitStepper,
    Tally,
)
from ortdata.callbacks import Callback, Checkpoint
from ortdata.training._checkpoints import plain_values
from ortdata.training._history import History
from ortdata.training._rank_positions import RankPositions
from ortdata.training._run import FitRun

if TYPE_CHECKING:
    from ortdata.training._trainer import Trainer

# Bounds how far a diverged run goes on, and how stale a progress bar gets.
_MAX_BLOCK = 256


class DivergenceError(SharedError):
    """The loss or a weight stopped being finite. The trainer keeps its last finite weights."""

    __module__ = "ortdata"

    @classmethod
    def _of(cls, trainer: "Trainer", loss: float, kept: str) -> "DivergenceError":
        found = "a weight is no longer finite" if math.isfinite(loss) else f"the loss is {loss}"
        terms = trainer._recipe.objective.terms if loss == math.inf else []
        hints = "".join(f" {hint}" for hint in {term.loss._if_infinite for term in terms} if hint)
        return cls(
            f"Training diverged: {found}, at a learning rate of {trainer.learning_rate:g}. The "
            f"weights {kept} are kept. Lower the learning rate, scale the inputs, or clip the "
            f"gradients with optim.ClipByGlobalNorm.{hints}"
        )


@dataclass(frozen=True)
class Plan:
    feed: Feed
    validation: Feed | None
    epochs: int
    steps_per_epoch: int | None
    accumulate: int
    scorer: Scorer


class Loop:
    """One call of `fit`: its epochs, its validation, and the events that callbacks hear."""

    def __init__(self, trainer: "Trainer", plan: Plan, callbacks: Sequence[Callback]) -> None:
        self._trainer, self._plan, self._ranks = trainer, plan, trainer._ranks
        _check_agreement(plan, self._ranks)
        self._stepper = trainer._learner.stepper(plan.accumulate)
        self._positions = RankPositions(plan.feed, self._ranks, plan.steps_per_epoch is not None)
        # A checkpoint holds the other callbacks' state, so it hears of each event last.
        self._callbacks = sorted(callbacks, key=lambda callback: isinstance(callback, Checkpoint))
        self._run = FitRun(trainer, plan.epochs)
        self._validates = any(self._ranks.gather(plan.validation is not None))
        metrics = {f"val_{name}": metric for name, metric in plan.scorer.metrics.items()}
        if self._validates:
            self._run.history.update({name: [] for name in ["val_loss", *metrics]})
        elif metrics:
            raise SharedError("Metrics are computed on the validation data: give `validation`.")
        self._run.maximized = {name for name, each in metrics.items() if each.higher_is_better}
        self._first_rate = 0.0

    def fit(self) -> History:
        trainer, run, begun = self._trainer, self._run, []
        trainer.history = run.history
        try:
            for callback in self._callbacks:
                callback.on_fit_begin(run)
                begun.append(callback)
            self._take_place()
            trainer._loop = self
            while run.epoch < run.epochs and not run.stopped:
                self._epoch()
        finally:
            trainer._loop = None
            self._plan.feed.close()
            for callback in begun:
                callback.on_fit_end(run)
        trainer._record.position = self._plan.feed.state_dict()
        plain_values.follow_leader(trainer._learner, trainer._record)
        return run.history

    def progress(self) -> dict[str, Any]:
        """All that is needed to go on from here, in JSON values and arrays."""
        run = self._run
        has_ended = len(run.history["loss"]) > run.epoch
        return {
            "first_step": run.first_step,
            "earlier_epochs": run.epochs - self._plan.epochs,
            "history": dict(run.history),
            "stopped": run.stopped,
            "batch": 0 if has_ended else run.batch,
            "learning_rate": self._first_rate,
            "tally": asdict(run.tally),
            "data": self._positions.saved(),
            "callbacks": {name: callback.state_dict() for name, callback in self._named().items()},
        }

    def _named(self) -> dict[str, Callback]:
        kinds = [type(callback).__name__ for callback in self._callbacks]
        names = (f"{kind} {kinds[:index].count(kind)}" for index, kind in enumerate(kinds))
        return dict(zip(names, self._callbacks, strict=True))

    def _take_place(self) -> None:
        """Stand where a saved fit or an earlier one stopped, and where rank 0 stands."""
        trainer, run = self._trainer, self._run
        plain_values.follow_leader(trainer._learner, trainer._record)
        if not (trainer._record.progress and self._resume(trainer._record.progress)):
            self._positions.start(trainer._record.position)
        trainer._record.progress = None
        run.stopped = self._ranks.from_leader(run.stopped)

    def _resume(self, saved: dict[str, Any]) -> bool:
        """Go on from what `progress` gave. False if this is a new fit, on other data."""
        run = self._run
        # A Checkpoint gives back this very fit. Trainer.load gives one to add further epochs to.
        is_rerun = saved["first_step"] == run.first_step
        if refusal := self._positions.seek(saved["data"]):
            if is_rerun or saved["batch"]:
                raise SharedError(
                    f"The saved fit cannot go on with this data. {refusal} To train on other data, "
                    "load a checkpoint from the end of an epoch, and save into a new folder."
                )
            return False
        run.epoch, run.batch = len(saved["history"]["loss"]), saved["batch"]
        run.epochs += saved["earlier_epochs"] if is_rerun else run.epoch
        run.stopped = saved["stopped"] and is_rerun
        self._remind_callbacks(saved)
        if run.batch:
            self._reenter_epoch(saved)
        return True

    def _remind_callbacks(self, saved: dict[str, Any]) -> None:
        self._run.history.update(deepcopy(saved["history"]))
        for name, callback in self._named().items():
            if name in saved["callbacks"]:
                callback.load_state_dict(deepcopy(saved["callbacks"][name]))

    def _reenter_epoch(self, saved: dict[str, Any]) -> None:
        run, state, group = self._run, self._trainer._state, self._plan.accumulate
        # Callbacks hear the epoch begin again, but what they do then must not count twice.
        rate_scale = state.rate_scale
        with closing(state.snapshot()) as before:
            self._announce_epoch()
            state.restore(before)
        state.rate_scale = rate_scale
        self._remind_callbacks(saved)
        run.tally, self._first_rate = Tally(**saved["tally"]), saved["learning_rate"]
        # Rank 0's last update may have been made from fewer batches than the others gave.
        self._positions.enter_epoch(saved["data"], math.ceil(run.batch / group) * group)

    def _announce_epoch(self) -> None:
        plan, run = self._plan, self._run
        steps = plan.steps_per_epoch
        run.batches = steps * plan.accumulate if steps else plan.feed.length
        for callback in self._callbacks:
            callback.on_epoch_begin(run)

    def _epoch(self) -> None:
        run, state = self._run, self._trainer._state
        if run.batch == 0:
            run.tally = Tally()
            self._positions.mark()
            self._announce_epoch()
            self._first_rate = self._trainer.learning_rate
        self._train()
        self._record()
        state.epochs += 1
        self._positions.mark()
        for callback in self._callbacks:
            callback.on_epoch_end(run)
        run.stopped, state.rate_scale = self._ranks.from_leader((run.stopped, state.rate_scale))
        run.epoch, run.batch = run.epoch + 1, 0

    def _record(self) -> None:
        history = self._run.history
        history["learning_rate"].append(self._first_rate)
        history["loss"].append(self._run.tally.mean)
        if self._validates:
            for name, value in self._plan.scorer.score(self._plan.validation, self._ranks).items():
                history[f"val_{name}"].append(value)

    def _train(self) -> None:
        run, state = self._run, self._trainer._state
        with closing(state.snapshot()) as last_finite:
            self._stepper.begin(self._plan.accumulate)
            self._steps()
            self._stepper.finish(run.tally, halt=run.stopped)
            if not (math.isfinite(run.tally.total) and state.is_sound()):
                state.restore(last_finite)
                kept = f"from before epoch {run.epoch + 1}"
                raise DivergenceError._of(self._trainer, run.tally.total, kept)
        if not any(self._ranks.gather(run.batch)):
            raise SharedError(NO_BATCHES)
        # A few steps of a stream may well meet no weight, but not a whole pass or a whole fit.
        is_whole = self._plan.steps_per_epoch is None or run.epoch + 1 == run.epochs
        is_idle = not (run.tally.weight or run.stopped) and state.steps == run.first_step
        if is_whole and all(self._ranks.gather(is_idle)):
            raise SharedError(NO_WEIGHT)

    def _steps(self) -> None:
        run, plan, stepper = self._run, self._plan, self._stepper
        count = max(0, run.batches - run.batch) if plan.steps_per_epoch and run.batches else None
        for batches in plan.feed.epoch(count, self._block_limit):
            stepper.run(batches, run.tally)
            run.batch += len(batches.block.starts)
            if not self._goes_on():
                return
        if isinstance(stepper, SplitStepper) and stepper.is_inside_step:
            stepper.end_step(run.tally)
            self._goes_on()

    def _goes_on(self) -> bool:
        """Tell the callbacks of a sound update, and say whether the epoch may continue."""
        run, stepper = self._run, self._stepper
        if stepper.is_halted or not math.isfinite(run.tally.total):
            return False
        if stepper.is_inside_step:
            return True
        with self._ranks.between_sums():
            for callback in self._callbacks:
                callback.on_batch_end(run)
                callback.on_block_end(run)
        return not run.stopped

    def _block_limit(self) -> int:
        needs = (callback.max_block(self._run) for callback in self._callbacks)
        return 1 if self._run.stopped else int(min([_MAX_BLOCK, *needs]))


def _check_agreement(plan: Plan, ranks: Ranks) -> None:
    lengths = ranks.gather((plan.epochs, plan.steps_per_epoch, plan.accumulate))
    if len(set(lengths)) > 1:
        raise SharedError(
            f"The ranks give fit {lengths} as (epochs, steps_per_epoch, accumulate), but all must "
            "give the same."
        )
    shards, count = ranks.gather(plan.feed.shard), ranks.size
    if count > 1 and any(shards) and set(shards) != {(index, count) for index in range(count)}:
        raise SharedError(
            f"The ranks' loaders have the shards {shards}, which do not hold each row once. Give "
            "each `shard=(comm.rank, comm.size)`."
        )
