"""Curves for TensorBoard."""

import os
from pathlib import Path
from typing import Any

from ortdata._extras import require
from ortdata._options import check_number
from ortdata._system import PortablePath
from ortdata.callbacks._base import Callback, Run


class TensorBoard(Callback):
    """Logs the fit for ``tensorboard --logdir folder``. It needs the ``tensorboard`` extra.

    Each key of the history is logged after each epoch, as ``epoch/<key>``. All curves are over the
    trainer's steps, so a later or resumed fit continues them. Under MPI only rank 0 writes.

    Parameters
    ----------
    folder : path
    every_steps : int or None
        After every so many updates, also log ``step/loss``, which is the last batch's, and
        ``step/learning_rate``, which is the next update's.
    """

    def __init__(self, folder: str | os.PathLike[str], *, every_steps: int | None = 10) -> None:
        if every_steps is not None:
            check_number("every_steps", every_steps, 1, whole=True)
        self.folder: Path = PortablePath(folder)
        self.every_steps = every_steps
        self._writer: Any = None

    def on_fit_begin(self, run: Run) -> None:
        if run.rank == 0:
            self._writer = require("tensorboard.summary", "tensorboard").Writer(str(self.folder))

    def on_block_end(self, run: Run) -> None:
        if self.every_steps and run.trainer.steps % self.every_steps == 0:
            self._log(run, "step", {"loss": run.loss, "learning_rate": run.trainer.learning_rate})

    def on_epoch_end(self, run: Run) -> None:
        self._log(run, "epoch", {key: values[-1] for key, values in run.history.items() if values})
        if self._writer:
            self._writer.flush()

    def on_fit_end(self, run: Run) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None

    def max_block(self, run: Run) -> float:
        every, most = self.every_steps, super().max_block(run)
        return min(every - run.trainer.steps % every, most) if every else most

    def _log(self, run: Run, group: str, values: dict[str, float]) -> None:
        for name, value in values.items() if self._writer else ():
            self._writer.add_scalar(f"{group}/{name}", value, run.trainer.steps)
