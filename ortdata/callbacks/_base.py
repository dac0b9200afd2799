"""The events of a fit, and what a callback is told with each."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np


@runtime_checkable
class Run(Protocol):
    """A fit under way, as callbacks are given it.

    Attributes
    ----------
    trainer : Trainer
    history : History
        The epochs that have ended. In `on_epoch_end` it includes the current one.
    epoch, epochs : int
        The current epoch, from 0, and how many this fit was asked for.
    batch : int
        How many batches of the current epoch are done.
    batches : int or None
        How many it has, if that is known.
    stopped : bool
        Whether `stop` was called.
    rank : int
        This process's MPI rank, or 0. Log and write files on rank 0 alone.
    maximized : set of str
        The keys of the history whose metrics are the better the higher they are.
    first_step : int
        The trainer's step count when this fit began. It tells the fit from the trainer's others.
    """

    trainer: Any
    history: Any
    epoch: int
    epochs: int
    batch: int
    batches: int | None
    stopped: bool
    rank: int
    maximized: set[str]
    first_step: int

    @property
    def loss(self) -> float:
        """The last batch's loss, before its update."""

    def mean_loss(self, *, by_rows: bool = False) -> float:
        """The mean loss of the epoch's batches so far, by their sample weights or their rows."""

    def get_weights(self) -> dict[str, np.ndarray]:
        """A copy of what training changes: trainable parameters and normalisation statistics."""

    def keep_weights(self) -> Mapping[str, np.ndarray]:
        """The same, to put back later. Past 64 MiB they wait in a temporary file."""

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Put back what `get_weights` gave. The optimizer's state stays."""

    def weights_are_finite(self) -> bool:
        """Inside an epoch they may not be: the fit itself checks when the epoch ends."""

    def resume_from(self, checkpoints: Sequence[Path]) -> bool:
        """In `on_fit_begin`, resume from the newest of these files if it is of this very fit.

        Files of the trainer's earlier fits give False. Any others raise ValueError.
        """

    def stop(self) -> None:
        """End the fit after the current batch. Under MPI only rank 0 is heard."""


class Callback:
    """Subclass this, and override the events to hear of."""

    def on_fit_begin(self, run: Run) -> None:
        """Called before the first epoch."""

    def on_epoch_begin(self, run: Run) -> None:
        """Called before an epoch's first batch, and again if a fit resumes inside the epoch."""

    def on_batch_end(self, run: Run) -> None:
        """Called after each update. It costs nothing unless some callback overrides it."""

    def on_block_end(self, run: Run) -> None:
        """Called after each block: up to 256 batches that run with no return to Python's loop."""

    def on_epoch_end(self, run: Run) -> None:
        """Called after an epoch's validation."""

    def on_fit_end(self, run: Run) -> None:
        """Called last, also after an error or Ctrl-C."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of this callback: JSON values and arrays."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called when a fit is resumed: after `on_fit_begin`, and before any batch.

        Inside an epoch it is called again after `on_epoch_begin`, which so does not count twice.
        """

    def max_block(self, run: Run) -> float:
        """How many batches the next block may have before this callback must hear of them."""
        listens = getattr(self.on_batch_end, "__func__", None) is not Callback.on_batch_end
        return 1 if listens else math.inf
