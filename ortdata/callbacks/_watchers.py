"""Callbacks that act when a quantity in the history stops improving."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from ortdata._options import check_number
from ortdata.callbacks._base import Callback, Run


class Watcher(Callback):
    """Counts the epochs since a quantity in the history last improved."""

    def __init__(self, patience: int, monitor: str | None, min_delta: float, mode: str) -> None:
        check_number("patience", patience, 1, whole=True)
        check_number("min_delta", min_delta)
        if mode not in ("auto", "min", "max"):
            raise ValueError(f"mode is {mode!r}, but must be 'auto', 'min' or 'max'.")
        self.patience, self.monitor, self.min_delta, self.mode = patience, monitor, min_delta, mode
        self._best, self._waited = math.inf, 0

    def on_fit_begin(self, run: Run) -> None:
        self._best, self._waited = math.inf, 0

    def state_dict(self) -> dict[str, Any]:
        return {"best": None if self._best == math.inf else self._best, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = math.inf if state["best"] is None else state["best"]
        self._waited = state["waited"]

    def _improved(self, run: Run) -> bool:
        name = self.monitor or ("val_loss" if "val_loss" in run.history else "loss")
        if not run.history.get(name):
            raise ValueError(
                f"{type(self).__name__} monitors {name!r}, but the history has only "
                f"{list(run.history)}. For 'val_loss', give `validation` to fit."
            )
        rises = name in run.maximized if self.mode == "auto" else self.mode == "max"
        value = run.history[name][-1] * (-1 if rises else 1)
        if value < self._best - self.min_delta:
            self._best, self._waited = value, 0
        else:
            self._waited += 1
        return self._waited == 0


class EarlyStopping(Watcher):
    """Stops after `patience` epochs with no improvement, and restores the best epoch's weights.

    Parameters
    ----------
    patience : int
    monitor : str, optional
        A key of the history: by default "val_loss" if there is one, else "loss".
    min_delta : float
        The least change that counts as an improvement.
    mode : {"auto", "min", "max"}
        Whether less or more is better. By default less, but for a metric such as "val_accuracy".
    restore_best : bool
        Whether the fit ends on the best weights, however it ends.

    Attributes
    ----------
    best_epoch : int or None
        The best epoch of the last fit, from 0.
    """

    def __init__(
        self,
        patience: int = 5,
        *,
        monitor: str | None = None,
        min_delta: float = 0.0,
        mode: Literal["auto", "min", "max"] = "auto",
        restore_best: bool = True,
    ) -> None:
        super().__init__(patience, monitor, min_delta, mode)
        self.restore_best = restore_best
        self.best_epoch: int | None = None
        self._weights: Mapping[str, Any] = {}

    def on_fit_begin(self, run: Run) -> None:
        super().on_fit_begin(run)
        self.best_epoch, self._weights = None, {}

    def on_epoch_end(self, run: Run) -> None:
        if self._improved(run):
            self.best_epoch = run.epoch
            # First, so that two copies are never held at once.
            self._weights = {}
            self._weights = run.keep_weights() if self.restore_best else {}
        elif self._waited >= self.patience:
            run.stop()

    def on_fit_end(self, run: Run) -> None:
        run.set_weights(self._weights)
        self._weights = {}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"best_epoch": self.best_epoch, "weights": {**self._weights}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.best_epoch, self._weights = state["best_epoch"], state["weights"]


class ReduceOnPlateau(Watcher):
    """Multiplies the learning rate by `factor` after `patience` epochs with no improvement.

    Parameters
    ----------
    patience : int
    factor : float
        Between 0 and 1.
    min_rate : float
        The rate is not taken below this.
    monitor, min_delta, mode
        As in `EarlyStopping`.
    """

    def __init__(
        self,
        patience: int = 5,
        *,
        factor: float = 0.1,
        min_rate: float = 0.0,
        monitor: str | None = None,
        min_delta: float = 0.0,
        mode: Literal["auto", "min", "max"] = "auto",
    ) -> None:
        super().__init__(patience, monitor, min_delta, mode)
        check_number("factor", factor, 0, 1, above=True, below=True)
        check_number("min_rate", min_rate)
        self.factor, self.min_rate = factor, min_rate

    def on_epoch_end(self, run: Run) -> None:
        if not self._improved(run) and self._waited >= self.patience:
            self._waited = 0
            if (rate := run.trainer.learning_rate) > self.min_rate:
                run.trainer.learning_rate = max(rate * self.factor, self.min_rate)
