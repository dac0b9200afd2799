"""What the two multi-layer perceptrons share."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import assert_all_finite

from ortdata._exporter import Head
from ortdata._options import check_flag, check_number
from ortdata.estimators._base import Estimator, Order, Weights
from ortdata.estimators._formulas import LOSS_AFTER, BatchL2, FixedEpsilonAdam, VelocitySGD
from ortdata.estimators._inputs import Samples, check_choice
from ortdata.estimators._lbfgs import Search
from ortdata.estimators._network import ACTIVATIONS, SCORES, Entry, Network
from ortdata.estimators._wide import NarrowedBatches, is_wide, narrowed
from ortdata.optim import SGD, Optimizer
from ortdata.training import Trainer


class _Learned:
    coefs_: list[np.ndarray]
    intercepts_: list[np.ndarray]
    n_layers_: int
    n_outputs_: int
    out_activation_: str
    # Each subclass takes these by position, in scikit-learn's order.
    hidden_layer_sizes: Any
    activation: str


@dataclass(eq=False, repr=False)
class MLP(_Learned, Estimator):
    _: KW_ONLY
    solver: str = "adam"
    alpha: float = 0.0001
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    max_fun: int = 15000

    _ADVICE = "Lower learning_rate_init, or scale the data."

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def _is_stochastic(self) -> bool:
        if self.solver == "lbfgs":
            raise AttributeError("partial_fit needs solver='adam' or 'sgd', but it is 'lbfgs'.")
        return True

    def _check_settings(self) -> None:
        super()._check_settings()
        for size in self._hidden_sizes():
            check_number("A size in hidden_layer_sizes", size, 1, whole=True)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("solver", self.solver, ("adam", "lbfgs", "sgd"))
        check_choice("learning_rate", self.learning_rate, ("adaptive", "constant", "invscaling"))
        check_flag("nesterovs_momentum", self.nesterovs_momentum)
        check_number("alpha", self.alpha)
        check_number("learning_rate_init", self.learning_rate_init, above=True)
        check_number("power_t", self.power_t)
        check_number("momentum", self.momentum, 0, 1)
        check_number("beta_1", self.beta_1, 0, 1, below=True)
        check_number("beta_2", self.beta_2, 0, 1, below=True)
        check_number("epsilon", self.epsilon, above=True)
        check_number("max_fun", self.max_fun, 1, whole=True)

    def _hidden_sizes(self) -> list[Any]:
        sizes = self.hidden_layer_sizes
        return list(sizes) if isinstance(sizes, Iterable) else [sizes]

    def _output_layer(self, y: np.ndarray) -> tuple[int, str]:
        """Its width and its activation."""
        raise NotImplementedError

    def _train(
        self, samples: Samples, rng: np.random.RandomState, is_first: bool, partial: bool
    ) -> None:
        if is_first:
            self._start(samples, rng)
        network, weights = self._network(), self._get_weights()
        for name, weight in () if is_first else weights.items():
            _check_finite(weight, name)
        if self.out_activation_ != "softmax":
            samples = samples._replace(y=self._checked_values(samples.y, network))
        entry: Entry = "narrowed" if is_wide(samples.X) else "rows"
        if self.solver == "lbfgs":
            self._search(network, entry, samples)
            return
        penalty = BatchL2(self.alpha / 2, ("coefs_*",))
        settings = {"optimizer": self._optimizer(), "penalty": penalty}
        recipe = (network, entry, self.out_activation_, settings)
        with self._lent_trainer(recipe, lambda: self._trainer(network, entry, settings)) as trainer:
            self._run_epochs(trainer, samples, rng, partial)
        if not partial:
            self._release_trainers()

    def _checked_values(self, y: np.ndarray, network: Network) -> np.ndarray:
        if y.shape[1] != network.units[-1]:
            raise ValueError(
                f"y has {y.shape[1]} columns, but the network was started with {network.units[-1]}."
            )
        if self.out_activation_ == "exp" and y.min() < 0:
            raise ValueError(f"y holds {y.min()}, but loss='poisson' needs no negative values.")
        with np.errstate(over="ignore"):
            y = y.astype(network.dtype, copy=False)
        _check_finite(y, "y")
        return y

    def _batches(self, samples: Samples, size: int, order: Order) -> Iterable[Any]:
        if not is_wide(samples.X):
            return super()._batches(samples, size, order)
        _check_finite(samples.X, "X")
        return NarrowedBatches(samples, size, order)

    def _start(self, samples: Samples, rng: np.random.RandomState) -> None:
        self.n_outputs_, self.out_activation_ = self._output_layer(samples.y)
        units = (samples.X.shape[1], *map(int, self._hidden_sizes()), self.n_outputs_)
        dtype = np.dtype(np.float32 if samples.X.dtype == np.float32 else np.float64)
        self.n_layers_, self.n_iter_, self.t_ = len(units), 0, 0
        self._set_weights(Network(units, self.activation, dtype).draw(rng))

    def _trainer(self, network: Network, entry: Entry, settings: dict[str, Any]) -> Trainer:
        model, loss = network.model(self._get_weights(), entry), LOSS_AFTER[self.out_activation_]
        return Trainer(model, loss, device=self.device, threads=self.threads, seed=0, **settings)

    def _optimizer(self) -> Optimizer:
        if self.solver == "sgd":
            return VelocitySGD(self.learning_rate_init, self.momentum, self.nesterovs_momentum)
        return FixedEpsilonAdam(self.learning_rate_init, (self.beta_1, self.beta_2), self.epsilon)

    def _search(self, network: Network, entry: Entry, samples: Samples) -> None:
        def parts() -> Iterable[Samples]:
            found = map(samples.take, network.parts(len(samples.y)))
            return map(narrowed, found) if entry == "narrowed" else found

        _check_finite(samples.X, "X")
        trainer = self._trainer(network, entry, {"optimizer": SGD()})
        search = Search(trainer, self._get_weights(), parts, self.alpha)
        try:
            search.run(self._say, maxiter=self.max_iter, maxfun=self.max_fun, gtol=self.tol)
        finally:
            self._set_weights({k: x.astype(network.dtype) for k, x in search.weights.items()})
            self.n_iter_, self.loss_ = search.iterations, search.loss

    def _network(self, *other_types: np.dtype) -> Network:
        """The network of `coefs_` and `intercepts_`, which users may have replaced."""
        shapes = [np.shape(x) for x in self._get_weights().values()]
        dtype = np.result_type(np.float32, np.asarray(self.coefs_[0]).dtype, *other_types)
        units = (*shapes[0][:1], *(shape[-1] for shape in shapes[::2]))
        network = Network(units, self.activation, dtype)
        if shapes != list(network.shapes().values()):
            raise ValueError(
                f"coefs_ has shapes {shapes[::2]} and intercepts_ {shapes[1::2]}, but each layer "
                "must have the shapes (inputs, outputs) and (outputs,), and feed the next."
            )
        return network

    def _get_weights(self) -> Weights:
        return {
            f"{kind}_{layer}": np.asarray(array)
            for layer, pair in enumerate(zip(self.coefs_, self.intercepts_, strict=True))
            for kind, array in zip(("coefs", "intercepts"), pair, strict=True)
        }

    def _set_weights(self, weights: Weights) -> None:
        layers = range(len(weights) // 2)
        self.coefs_ = [weights[f"coefs_{layer}"] for layer in layers]
        self.intercepts_ = [weights[f"intercepts_{layer}"] for layer in layers]

    def _get_head(self) -> Head:
        link: Any = self.out_activation_
        return Head(SCORES, link, self._network().dtype, (len(self.intercepts_[-1]),))

    def _scores(self, X: Any) -> np.ndarray:
        self._require_fit()
        X = self._checked_X(X, reset=False)
        _check_finite(X, "X")
        return self._network(X.dtype).scores(self._get_weights(), X, self.device, self.threads)

    def _scores_in_training(self, trainer: Trainer, weights: Weights, X: Any) -> np.ndarray:
        return self._network().scores(weights, X, self.device, self.threads)

    def _scoring_model(self) -> Any:
        network = self._network()
        return network.model(self._get_weights())

    def _next_rate(self) -> float | None:
        if (self.solver, self.learning_rate) == ("sgd", "invscaling"):
            return self.learning_rate_init / (self.t_ + 1) ** self.power_t
        return None

    def _is_adaptive(self) -> bool:
        return (self.solver, self.learning_rate) == ("sgd", "adaptive")


def _check_finite(array: Any, name: str) -> None:
    values = array.data if sparse.issparse(array) else array
    # scikit-learn's own check gives the message, but costs more than scoring a small batch.
    if values.size > 4096 or not np.isfinite(values).all():
        assert_all_finite(values, input_name=name)
