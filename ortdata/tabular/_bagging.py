"""Trains an ensemble in which each member holds out a fold of the rows.

The result is a running average of the weights. That does what a falling rate would, but at any
epoch, which matters since most runs stop long before their rate has fallen.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from ortdata import callbacks, losses, optim
from ortdata._backends import serialize
from ortdata._ir import Graph, Tensor
from ortdata._runtime import Session
from ortdata.tabular._card import Target
from ortdata.tabular._examples import Examples, random_subset
from ortdata.tabular._model import FEATURES, weight_inputs, with_weights
from ortdata.tabular._network import SCALES, Ensemble, Weights
from ortdata.tabular._targets import row_losses

LOSS, FOLD, _TARGET = "ortdata:loss", "ortdata:fold", "ortdata:wanted"

_LEAST_FOLDS, _MAX_HELD_OUT, _PART_ROWS = 8, 2**15, 512
_WARM_UP_STEPS, _FINAL_RATE, _WEIGHT_DECAY, _SPARSITY = 20, 0.05, 0.1, 2.0
# A step counts in the average by its number to this power.
_AVERAGING_POWER = 3
# Training stops after this long with no gain, or half as long as it took to reach its best.
_PATIENCE_EPOCHS, _PATIENCE_STEPS = 4, 250


def batch_size(rows: int) -> int:
    return int(np.clip(2 ** round(math.log2(3 * math.sqrt(rows))), 16, 512))


def learning_rate(rows: int) -> float:
    return 1e-2 if rows < 10_000 else 6e-3


def most_epochs(rows: int) -> int:
    """A larger table gets more steps, but fewer epochs."""
    return int(np.clip(18_000 * rows**-0.6, 4, 300))


def optimizer(rate: float, rows: int, size: int) -> optim.Optimizer:
    """The rate falls over the usual epochs, not the given ones, so that a run can be extended."""
    steps = most_epochs(rows) * math.ceil(rows / size)
    schedule = optim.WarmUp(optim.Cosine(rate, steps, rate * _FINAL_RATE), _WARM_UP_STEPS)
    return optim.AdamW(schedule, betas=(0.9, 0.95), weight_decay=_WEIGHT_DECAY)


def penalty(members: int, rows: int) -> losses.L1:
    """Draws the scales of useless inputs to zero. As a prior, it fades with the rows."""
    return losses.L1(_SPARSITY / (members * rows), SCALES)


def _averaging_interval(steps: int) -> int:
    """The average spans more steps as a run gets longer, so the weights are read less often."""
    return int(np.clip(2 ** steps.bit_length() // 512, 4, 64))


class Folds:
    """Which member holds out each training row. Each class is spread evenly over the members."""

    def __init__(self, examples: Examples, y: np.ndarray, members: int, seed: int) -> None:
        count = min(max(len(y) * members // max(members, _LEAST_FOLDS), 1), _MAX_HELD_OUT)
        held_out = random_subset(examples.training, count, seed)
        # The held-out rows' places in the table, and among the training rows.
        self.rows, self.places = map(np.flatnonzero, (held_out, held_out[examples.training]))
        order = np.random.RandomState(seed).permutation(count)
        if y.ndim == 1:
            order = order[np.argsort(y[self.places[order]], kind="stable")]
        self._members = members
        self.member_of = np.full(len(y), -1, np.int8)
        self.member_of[self.places[order]] = np.arange(count) % members

    def parts(self) -> Iterator[tuple[int, np.ndarray]]:
        """A member, with indices into `rows` and `places` of some rows that it holds out."""
        owners = self.member_of[self.places]
        for member in range(self._members):
            own = np.flatnonzero(owners == member)
            for start in range(0, len(own), _PART_ROWS):
                yield member, own[start : start + _PART_ROWS]


class Bagging(callbacks.Callback):
    """Averages the weights, scores each row by the member that holds it out, and stops early.

    `best` is the average of the epoch with the least such loss.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        targets: Sequence[Target],
        data: tuple[np.ndarray, np.ndarray, np.ndarray | None],
        folds: Folds,
        start: Weights,
        threads: int | None,
    ) -> None:
        self._ensemble, self._targets, self._folds = ensemble, targets, folds
        self._features, self._y, self._row_weights = data
        self.best, self._average, self._averaged_at = start, start, 0
        scores, by_row = self._scores_and_losses({name: w[:1] for name, w in start.items()})
        model = serialize({"ortdata:scores": scores, LOSS: by_row}).model
        self._one_member = Session(model.SerializeToString(), threads=threads)

    def training_model(self) -> onnx.ModelProto:
        """Its output is each row's loss, over the members that do not hold the row out."""
        _, by_row = self._scores_and_losses(self.best)
        members, folds = self._ensemble.members, self._folds
        fold = by_row.graph.input(FOLD, np.int32, ["rows"]).cast(np.float32)
        learns = abs(fold - np.arange(members)[:, None]).minimum(1)
        usual_count = members - len(folds.rows) / len(folds.member_of)
        return with_weights({LOSS: (by_row * learns).sum(0) * (1 / usual_count)}, self.best)

    def out_of_fold(self, weights: Weights) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Some of the held-out rows, as `Folds.parts` gives them, with their scores and losses."""
        for member, part in self._folds.parts():
            places = self._folds.places[part]
            feeds = {name: weight[member : member + 1] for name, weight in weights.items()}
            feeds |= {FEATURES: self._features[places], _TARGET: self._y[places]}
            (scores,), (by_row,) = self._one_member.run(feeds)
            yield part, scores, by_row

    def max_block(self, run: callbacks.Run) -> float:
        interval = _averaging_interval(run.trainer.steps)
        return interval - run.trainer.steps % interval

    def on_block_end(self, run: callbacks.Run) -> None:
        if run.trainer.steps % _averaging_interval(run.trainer.steps) == 0:
            self._update_average(run)

    def on_epoch_end(self, run: callbacks.Run) -> None:
        self._update_average(run)
        curve = run.history.setdefault("val_loss", [])
        curve.append(self._validation_loss())
        best_epoch = int(np.argmin(curve))
        if best_epoch == run.epoch:
            self.best = self._average
        patience = max(_PATIENCE_EPOCHS, _PATIENCE_STEPS / run.batch, best_epoch / 2)
        if run.epoch - best_epoch >= patience:
            run.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "average": self._average, "averaged_at": self._averaged_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self._average = state["best"], state["average"]
        self._averaged_at = state["averaged_at"]

    def _scores_and_losses(self, weights: Weights) -> tuple[Tensor, Tensor]:
        graph = Graph()
        features = graph.input(FEATURES, np.float32, ["rows", self._ensemble.width])
        wanted = graph.input(_TARGET, self._y.dtype, ["rows", *self._y.shape[1:]])
        scores = self._ensemble.scores(features, weight_inputs(graph, weights))
        return scores, row_losses(self._targets, scores, wanted)

    def _update_average(self, run: callbacks.Run) -> None:
        steps = run.trainer.steps
        if steps > self._averaged_at:
            share = 1 - (self._averaged_at / steps) ** (_AVERAGING_POWER + 1)
            weights = run.get_weights()
            # The fit itself reports weights that are no longer finite.
            with np.errstate(invalid="ignore", over="ignore"):
                for name, weight in weights.items():
                    weight -= self._average[name]
                    weight *= share
                    weight += self._average[name]
            self._average, self._averaged_at = weights, steps

    def _validation_loss(self) -> float:
        by_row = np.empty(len(self._folds.rows))
        for part, _, own in self.out_of_fold(self._average):
            by_row[part] = own
        weights = None if self._row_weights is None else self._row_weights[self._folds.places]
        loss = float(np.average(by_row, weights=weights))
        return loss if math.isfinite(loss) else math.inf
