"""Saving a fit as it goes, and resuming it."""

import math
import os
import re
from pathlib import Path
from typing import Any, Literal

from ortdata._options import check_number
from ortdata._system import PortablePath
from ortdata.callbacks._base import Run
from ortdata.callbacks._watchers import Watcher

_BEST = "best.ckpt"


class Checkpoint(Watcher):
    """Saves the fit into a folder as it goes, and resumes it from there.

    Run the same program again after a kill, and the fit resumes from the newest file to the
    epoch that it was first asked for. So give each fit a folder of its own: the files of another
    model, or of a fit with other data, starting weights or settings, are refused.

    Parameters
    ----------
    folder : path
        It gets ``step-<steps>.ckpt`` files and ``best.ckpt``, which `Trainer.load` opens.
    every_steps : int, optional
        Save inside epochs too, after every so many updates.
    every_epochs : int or None
        Save after every so many epochs. The last one is always saved.
    keep : int
        How many of the newest files to keep.
    keep_best : bool
        Also keep the epoch that is best by `monitor` and `mode`, as in `EarlyStopping`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        every_steps: int | None = None,
        every_epochs: int | None = 1,
        keep: int = 3,
        keep_best: bool = True,
        monitor: str | None = None,
        mode: Literal["auto", "min", "max"] = "auto",
    ) -> None:
        super().__init__(1, monitor, 0, mode)
        check_number("keep", keep, 1, whole=True)
        for name, count in (("every_steps", every_steps), ("every_epochs", every_epochs)):
            if count is not None:
                check_number(name, count, 1, whole=True)
        self.folder: Path = PortablePath(folder)
        self.every_steps, self.every_epochs = every_steps, every_epochs
        self.keep, self.keep_best = keep, keep_best

    def on_fit_begin(self, run: Run) -> None:
        super().on_fit_begin(run)
        if run.rank == 0:
            self._open_folder(run)
        self._saved_at = run.trainer.steps

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # In a new folder there is no best file to beat.
        if (self.folder / _BEST).exists():
            super().load_state_dict(state)

    def on_epoch_end(self, run: Run) -> None:
        if self.keep_best and self._improved(run):
            self._write(run, _BEST)
        is_due = self.every_epochs and (run.epoch + 1) % self.every_epochs == 0
        if is_due or run.stopped or run.epoch + 1 == run.epochs:
            self._save(run)

    def on_block_end(self, run: Run) -> None:
        steps = run.trainer.steps
        is_due = self.every_steps and steps % self.every_steps == 0 and steps != self._saved_at
        if is_due and not run.stopped and run.weights_are_finite():
            self._save(run)

    def max_block(self, run: Run) -> float:
        every = self.every_steps
        until_due = every - run.trainer.steps % every if every else math.inf
        return min(until_due, super().max_block(run))

    def _open_folder(self, run: Run) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._known = files = self._files()
        resumes = run.resume_from(files)
        for abandoned in self.folder.glob(".*.ckpt.*.partial"):
            abandoned.unlink()
        # A kill can come between an epoch's best file and its step file.
        if resumes and self.folder / _step_file(run) not in files:
            self._save(run)

    def _save(self, run: Run) -> None:
        self._saved_at = run.trainer.steps
        self._write(run, _step_file(run))
        if run.rank == 0:
            for old in self._step_files()[: -self.keep]:
                old.unlink()

    def _write(self, run: Run, name: str) -> None:
        if run.rank == 0:
            if strange := set(self._files()).difference(self._known):
                raise ValueError(
                    f"{str(min(strange))!r} has appeared since this fit began, so another is "
                    "saving there too. Give each fit a folder of its own."
                )
            run.trainer.save(self.folder / name)
            self._known = self._files()

    def _files(self) -> list[Path]:
        return [*self._step_files(), *self.folder.glob(_BEST)]

    def _step_files(self) -> list[Path]:
        """Oldest first."""
        found = (re.fullmatch(r"step-(\d+)\.ckpt", name) for name in os.listdir(self.folder))
        numbered = sorted((int(match[1]), match[0]) for match in found if match)
        return [self.folder / name for _, name in numbered]


def _step_file(run: Run) -> str:
    return f"step-{run.trainer.steps:09}.ckpt"
