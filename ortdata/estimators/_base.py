"""What all four estimators do alike: a fit by epochs, its record, and pickling."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from ortdata._exporter import Head
from ortdata._formats import ESTIMATOR_PICKLE
from ortdata._options import check_flag, check_number
from ortdata._runtime import check_threads, default_threads, parse_device, require_device
from ortdata.estimators._epochs import EpochRules
from ortdata.estimators._inputs import CONVERSION, Samples, check_verbose, is_plain, samples_of
from ortdata.loader import OrtDataLoader, check_sparse
from ortdata.training import DivergenceError, Trainer

Weights = dict[str, np.ndarray]
Order = Callable[[int], np.ndarray] | None

_AUTO_BATCH = 200
# Outside the estimators, so that neither a pickle nor a prediction touches their attributes.
_idle_trainers: "WeakKeyDictionary[Estimator, list[tuple[Hashable, Trainer]]]" = WeakKeyDictionary()


class _Record:
    """Declared apart from the settings, which are the fields of a dataclass."""

    n_iter_: int
    t_: int
    loss_: float
    loss_curve_: list[float]
    best_loss_: float | None
    validation_scores_: list[float] | None
    best_validation_score_: float | None


@dataclass(eq=False, repr=False)
class Estimator(_Record, BaseEstimator):
    _: KW_ONLY
    batch_size: int | str = "auto"
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool | int = False
    warm_start: bool = False
    early_stopping: bool = False
    validation_fraction: float = 0.1
    n_iter_no_change: float = 10
    device: Any = "cpu"
    threads: int | None = None

    # What a fit learns, besides the attributes that end in an underscore.
    _PRIVATE_STATE: ClassVar[tuple[str, ...]] = ("_stalled_epochs", "_optimizer_state", "_y_form")
    _ADVICE: ClassVar[str]
    _ANY_RANK: ClassVar[bool] = False

    def __getstate__(self) -> dict[str, Any]:
        device = self.device if isinstance(self.device, str) else str(parse_device(self.device))
        return {"version": ESTIMATOR_PICKLE.version, "attributes": vars(self) | {"device": device}}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        ESTIMATOR_PICKLE.check(stored["version"], "This pickled estimator")
        self.__dict__.update(stored["attributes"])
        if self.__sklearn_is_fitted__():
            try:
                require_device(self.device)
            except RuntimeError as error:
                warnings.warn(f"This estimator now runs on the CPU: {error}", stacklevel=2)
                self.device = "cpu"

    def __sklearn_is_fitted__(self) -> bool:
        raise NotImplementedError

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for up to `max_iter` epochs.

        Parameters
        ----------
        X : array, DataFrame or sparse matrix
        y : array
            Labels or values. It may have a column for each of several labels or outputs.
        sample_weight : array, optional
            A finite, non-negative weight for each row.

        Raises
        ------
        ValueError
            If the input is bad, which leaves the estimator as it was, or if training diverges.
        """
        return self._learn(X, y, sample_weight, partial=False)

    def _learn(
        self, X: Any, y: Any, sample_weight: Any, *, partial: bool, classes: Any = None
    ) -> Self:
        """Bad input leaves the estimator as it was."""
        self._check_settings()
        if partial and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        before = dict(vars(self))
        is_first = not (self.__sklearn_is_fitted__() and (partial or self.warm_start))
        try:
            if is_first:
                self._forget()
            if y is None:
                raise ValueError(
                    f"{type(self).__name__} requires y to be passed, but the target y is None."
                )
            X = self._checked_X(X, reset=is_first)
            y = self._target(self._checked_y(y), is_first, partial, classes)
            samples = samples_of(X, y, sample_weight)
            self._train(samples, check_random_state(self.random_state), is_first, partial)
        except DivergenceError:
            raise
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(before)
            raise
        return self

    def _forget(self) -> None:
        for name in list(vars(self)):
            if name in self._PRIVATE_STATE or (name.endswith("_") and name[0] != "_"):
                delattr(self, name)

    def _check_settings(self) -> None:
        if self.batch_size != "auto":
            check_number("batch_size", self.batch_size, 1, whole=True)
        if self.n_iter_no_change != math.inf:
            check_number("n_iter_no_change", self.n_iter_no_change, 1, whole=True)
        check_number("max_iter", self.max_iter, 1, whole=True)
        check_number("tol", self.tol)
        check_number("validation_fraction", self.validation_fraction, 0, 1, below=True)
        for name in ("shuffle", "warm_start", "early_stopping"):
            check_flag(name, getattr(self, name))
        check_verbose(self.verbose)
        check_threads(self.threads)

    @contextmanager
    def _lent_trainer(self, recipe: object, make: Callable[[], Trainer]) -> Iterator[Trainer]:
        """A trainer that no other thread is using. It takes no lock, which a fork could strand."""
        key: Any = (recipe, self.device, self.threads or default_threads())
        idle = _idle_trainers.setdefault(self, [])
        try:
            found, trainer = idle.pop()
        except IndexError:
            found = None
        if found != key:
            trainer = make()
        yield trainer
        idle.append((key, trainer))

    def _release_trainers(self) -> None:
        _idle_trainers.pop(self, None)

    def _run_epochs(
        self, trainer: Trainer, samples: Samples, rng: np.random.RandomState, partial: bool
    ) -> None:
        rows, held_out = self._split(samples, rng)
        count = len(samples.y) if rows is None else len(rows)
        data = self._batches(samples, self._batch_rows(count), self._order(rows, count, rng))
        self._load_state(trainer, partial)
        rules = EpochRules(self, held_out, count)
        try:
            epochs = 1 if partial else self.max_iter
            trainer.fit(data, epochs, callbacks=[rules], verbose=self._shows_bar())
        except KeyboardInterrupt:
            warnings.warn("Training interrupted by user.", stacklevel=2)
        except DivergenceError:
            self._save_state(trainer)
            self._report_divergence(trainer)
        else:
            if not (partial or rules.has_converged):
                warnings.warn(
                    f"Stochastic Optimizer: Maximum iterations ({self.max_iter}) reached and the "
                    "optimization hasn't converged yet.",
                    ConvergenceWarning,
                    stacklevel=2,
                )
        self._save_state(trainer)

    def _split(
        self, samples: Samples, rng: np.random.RandomState
    ) -> tuple[np.ndarray | None, Samples | None]:
        """The numbers of the training rows, which stay where they are, and the other rows."""
        if not self.early_stopping:
            return None, None
        rows, others = train_test_split(
            np.arange(len(samples.y)),
            test_size=self.validation_fraction,
            random_state=rng,
            stratify=self._strata(samples.y),
        )
        if len(others) < 2:
            raise ValueError(
                "The validation set is too small. Increase 'validation_fraction' or the size of "
                "your dataset."
            )
        return rows, samples.take(others)

    def _order(self, rows: np.ndarray | None, count: int, rng: np.random.RandomState) -> Order:
        if rows is None and not self.shuffle:
            return None
        order = np.arange(count) if rows is None else rows

        def next_order(epoch: int) -> np.ndarray:
            if self.shuffle:
                rng.shuffle(order)
            return order

        return next_order

    def _batch_rows(self, count: int) -> int:
        if isinstance(self.batch_size, str):
            return _AUTO_BATCH
        if self.batch_size > count:
            warnings.warn(
                "Got `batch_size` less than 1 or larger than sample size. It is going to be "
                "clipped",
                stacklevel=2,
            )
        return self.batch_size

    def _batches(self, samples: Samples, size: int, order: Order) -> Iterable[Any]:
        return OrtDataLoader(*samples, size, self.device, False, seed=0, order=order)

    def _load_state(self, trainer: Trainer, partial: bool) -> None:
        """Only `partial_fit` goes on with the optimizer's state, and only with one of its kind."""
        state, saved = trainer._state, vars(self).get("_optimizer_state")
        self._stalled_epochs: int = vars(self).get("_stalled_epochs", 0)
        if partial and saved and saved["slots"] == list(state.layout.slots):
            state.steps, state.rate_scale, slots = saved["steps"], saved["rate"], saved["arrays"]
        else:
            state.steps, state.rate_scale = 0, 1.0
            slots = {
                f"{name}:{slot}": start
                for name in trainer.trainable
                for slot, start in state.layout.slots.items()
            }
        state.write(self._get_weights() | slots)

    def _save_state(self, trainer: Trainer) -> None:
        state = trainer._state
        arrays = state.read(slots=True)
        self._set_weights(
            {name: arrays.pop(name) for name in self._get_weights() if name in arrays}
        )
        self._optimizer_state = {
            "slots": list(state.layout.slots),
            "arrays": arrays,
            "steps": state.steps,
            "rate": state.rate_scale,
        }

    def _report_divergence(self, trainer: Trainer) -> None:
        kept = "best weights" if self.early_stopping else "weights from before that epoch"
        message = (
            f"Training diverged in epoch {self.n_iter_ + 1}, at a learning rate of "
            f"{trainer.learning_rate:g}: the loss or the parameter weights became non-finite. The "
            f"{kept} are kept. {self._ADVICE}"
        )
        if not self.early_stopping:
            raise DivergenceError(message) from None
        warnings.warn(message, ConvergenceWarning, stacklevel=2)

    def _checked_X(self, X: Any, reset: bool) -> Any:
        """X as an array or CSR matrix. Its values are left to the trainer, which checks them."""
        fits = is_plain(X) and X.shape[1] == getattr(self, "n_features_in_", None)
        if fits and not hasattr(self, "feature_names_in_"):
            return X
        check_sparse(X, "X")
        return validate_data(self, X, reset=reset, **CONVERSION)

    def _checked_y(self, y: Any) -> Any:
        if type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biuU":
            return y
        check_sparse(y, "y")
        y = check_array(
            y, "csr", dtype=None, ensure_2d=False, allow_nd=self._ANY_RANK, input_name="y"
        )
        return column_or_1d(y, warn=True) if y.shape[1:] == (1,) and not self._ANY_RANK else y

    def _target(self, y: Any, is_first: bool, partial: bool, classes: Any) -> np.ndarray:
        raise NotImplementedError

    def _scores(self, X: Any) -> np.ndarray:
        """The model's output, which `_get_link()` turns into probabilities or predictions."""
        raise NotImplementedError

    def _get_head(self) -> Head:
        raise NotImplementedError

    def _scoring_model(self) -> Any:
        raise NotImplementedError

    def _require_fit(self) -> None:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)

    def _train(
        self, samples: Samples, rng: np.random.RandomState, is_first: bool, partial: bool
    ) -> None:
        raise NotImplementedError

    def _get_weights(self) -> Weights:
        raise NotImplementedError

    def _set_weights(self, weights: Weights) -> None:
        raise NotImplementedError

    def _scores_in_training(self, trainer: Trainer, weights: Weights, X: Any) -> np.ndarray:
        raise NotImplementedError

    def _validation_score(self, scores: np.ndarray, held_out: Samples) -> float:
        raise NotImplementedError

    def _strata(self, y: np.ndarray) -> np.ndarray | None:
        return None

    def _next_rate(self) -> float | None:
        return None

    def _is_adaptive(self) -> bool:
        return False

    def _shows_bar(self) -> bool:
        return False

    def _say(self, line: str) -> None:
        if self.verbose and not self._shows_bar():
            print(line)
