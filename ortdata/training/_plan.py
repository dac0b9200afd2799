"""What one call of `fit` is asked to do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ortdata.callbacks import Callback, Checkpoint, ProgressBar
from ortdata.training._evaluation import Evaluator
from ortdata.training._feed import Feed, check_passes
from ortdata.training._ranks import Ranks, SharedError


@dataclass(frozen=True)
class FitPlan:
    feed: Feed
    validation: Feed | None
    evaluator: Evaluator
    callbacks: Sequence[Callback]
    epochs: int
    steps_per_epoch: int | None
    accumulate: int
    verbose: bool

    def check(self, ranks: Ranks) -> None:
        """Refuse now what would fail after some weights have changed, or differs between ranks."""
        check_passes(self.feed, self.validation, self.epochs, self.steps_per_epoch)
        if self.validation is not None:
            self.evaluator.check_ahead(self.validation)
        lengths = ranks.gather((self.epochs, self.steps_per_epoch, self.accumulate))
        if len(set(lengths)) > 1:
            raise SharedError(
                f"The ranks give fit {lengths} as (epochs, steps_per_epoch, accumulate), but all "
                "must give the same."
            )
        shards, count = ranks.gather(self.feed.shard), ranks.size
        if count > 1 and any(shards) and set(shards) != {(index, count) for index in range(count)}:
            raise SharedError(
                f"The ranks' loaders have the shards {shards}, which do not hold each row once. "
                "Give each `shard=(comm.rank, comm.size)`."
            )


def listed_callbacks(callbacks: Iterable[Callback], verbose: bool) -> list[Callback]:
    listed: list[Callback] = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
    for callback in listed:
        if not isinstance(callback, Callback):
            raise TypeError(f"callbacks has {callback!r:.200}, which is not a callbacks.Callback.")
    if verbose and not any(isinstance(callback, ProgressBar) for callback in listed):
        listed.append(ProgressBar())
    return listed


def checkpoint_folders(callbacks: Iterable[Callback]) -> list[Path]:
    return [each.folder for each in callbacks if isinstance(each, Checkpoint)]
