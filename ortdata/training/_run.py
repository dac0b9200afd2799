"""The trainer's side of what callbacks are given."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ortdata._execution import Tally
from ortdata.callbacks import Run
from ortdata.training._checkpoints import rerun
from ortdata.training._history import History

if TYPE_CHECKING:
    from ortdata.training._trainer import Trainer


class FitRun(Run):
    """Answers callbacks from the trainer's state, and from the current epoch's `tally`."""

    def __init__(self, trainer: "Trainer", epochs: int) -> None:
        super().__init__(trainer, History(loss=[], learning_rate=[]), epochs)
        self._learner, self._record = trainer._learner, trainer._record
        self.rank = self._learner.ranks.rank
        self.tally = Tally()

    @property
    def loss(self) -> float:
        return self.tally.last

    def mean_loss(self, *, by_rows: bool = False) -> float:
        if not by_rows:
            return self.tally.mean
        return self.tally.total_by_rows / self.tally.rows if self.tally.rows else 0.0

    def get_weights(self) -> dict[str, np.ndarray]:
        return self._learner.state.read()

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        self._learner.state.write(weights)

    def weights_are_finite(self) -> bool:
        return self._learner.state.is_finite()

    def resume_from(self, checkpoints: Sequence[Path]) -> bool:
        if not checkpoints:
            return False
        return rerun.take_over(self._learner, self._record, checkpoints, self.first_step)
