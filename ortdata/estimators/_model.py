"""What an estimator asks of the thing that it fits, and the trainers that such things share."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import onnx

from ortdata._onnx.exporter import Head
from ortdata._runtime import default_threads
from ortdata.estimators._inputs import Order, Samples, Weights
from ortdata.estimators._tasks import Task
from ortdata.training import Trainer

# Trains a lent trainer by epochs, under scikit-learn's rules.
RunEpochs = Callable[[Trainer, Samples], None]

# Outside the estimators, so that neither a pickle nor a prediction touches their attributes.
_idle_trainers: "WeakKeyDictionary[Any, list[tuple[Hashable, Trainer]]]" = WeakKeyDictionary()


class EstimatorModel(Protocol):
    """A perceptron or a user's file, seen through an estimator's settings and learned attributes.

    It holds nothing itself, since users may change either between any two calls.
    """

    # Whether X and y may have more than two axes.
    takes_any_rank: ClassVar[bool]
    # Whether `verbose` shows a progress bar, in place of scikit-learn's lines.
    shows_bar: ClassVar[bool]
    # What to try when training diverges.
    advice: ClassVar[str]

    @property
    def is_started(self) -> bool: ...

    @property
    def schedule(self) -> str:
        """scikit-learn's `learning_rate`, where the solver follows it."""

    @property
    def weights(self) -> Weights:
        """Those that training may change."""

    def update(self, weights: Weights) -> None: ...

    def check_settings(self) -> None: ...

    def start(self, task: Task, samples: Samples, rng: np.random.RandomState) -> None:
        """Take the starting weights of a new fit."""

    def train(self, task: Task, samples: Samples, partial: bool, run: RunEpochs) -> None: ...

    def batches(self, trainer: Trainer, samples: Samples, order: Order) -> Iterable[Any]: ...

    def head(self, task: Task, dtype: np.dtype | None = None) -> Head:
        """That of what `to_onnx` gives."""

    def scores(self, task: Task, X: Any, in_training: Trainer | None = None) -> np.ndarray:
        """The output that the head reads: by the estimator's weights, or by those of a trainer."""

    def to_onnx(self, task: Task, dtype: np.dtype | None = None) -> onnx.ModelProto:
        """The model up to its scores, in this type where that can be chosen."""


@contextmanager
def lent_trainer(estimator: Any, recipe: object, make: Callable[[], Trainer]) -> Iterator[Trainer]:
    """A trainer that no other thread is using. It takes no lock, which a fork could strand."""
    key: Any = (recipe, estimator.device, estimator.threads or default_threads())
    idle = _idle_trainers.setdefault(estimator, [])
    try:
        found, trainer = idle.pop()
    except IndexError:
        found = None
    if found != key:
        trainer = make()
    yield trainer
    idle.append((key, trainer))


def release_trainers(estimator: Any) -> None:
    _idle_trainers.pop(estimator, None)
