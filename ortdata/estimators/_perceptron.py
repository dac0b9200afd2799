"""The model of the two MLP estimators, which lives in their `coefs_` and `intercepts_`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from scipy import sparse
from sklearn.base import RegressorMixin
from sklearn.utils import assert_all_finite

from ortdata._onnx.exporter import Head
from ortdata._options import check_flag, check_number
from ortdata.estimators._formulas import LOSS_AFTER, BatchL2, FixedEpsilonAdam, VelocitySGD
from ortdata.estimators._inputs import Order, Samples, Weights, batch_rows, check_choice
from ortdata.estimators._lbfgs import Search
from ortdata.estimators._model import RunEpochs, lent_trainer, release_trainers
from ortdata.estimators._network import ACTIVATIONS, SCORES, Entry, Network
from ortdata.estimators._tasks import Regression, Task
from ortdata.estimators._wide import NarrowedBatches, is_wide, narrowed
from ortdata.optim import SGD, Optimizer
from ortdata.training import Trainer

_OUTPUT_ACTIVATIONS = {"squared_error": "identity", "poisson": "exp"}


class Perceptron:
    """An `EstimatorModel` that is scikit-learn's multi-layer perceptron, to rounding."""

    takes_any_rank = shows_bar = False
    advice = "Lower learning_rate_init, or scale the data."

    def __init__(self, estimator: Any) -> None:
        self._mlp = estimator

    @property
    def is_started(self) -> bool:
        return hasattr(self._mlp, "coefs_")

    @property
    def weights(self) -> Weights:
        return {
            f"{kind}_{layer}": np.asarray(array)
            for layer, pair in enumerate(zip(self._mlp.coefs_, self._mlp.intercepts_, strict=True))
            for kind, array in zip(("coefs", "intercepts"), pair, strict=True)
        }

    def update(self, weights: Weights) -> None:
        layers = range(len(weights) // 2)
        self._mlp.coefs_ = [weights[f"coefs_{layer}"] for layer in layers]
        self._mlp.intercepts_ = [weights[f"intercepts_{layer}"] for layer in layers]

    def check_settings(self) -> None:
        mlp = self._mlp
        for size in self._hidden_sizes():
            check_number("A size in hidden_layer_sizes", size, 1, whole=True)
        if isinstance(mlp, RegressorMixin):
            check_choice("loss", mlp.loss, _OUTPUT_ACTIVATIONS)
        check_choice("activation", mlp.activation, ACTIVATIONS)
        check_choice("solver", mlp.solver, ("adam", "lbfgs", "sgd"))
        check_choice("learning_rate", mlp.learning_rate, ("adaptive", "constant", "invscaling"))
        check_flag("nesterovs_momentum", mlp.nesterovs_momentum)
        check_number("alpha", mlp.alpha)
        check_number("learning_rate_init", mlp.learning_rate_init, above=True)
        check_number("power_t", mlp.power_t)
        check_number("momentum", mlp.momentum, 0, 1)
        check_number("beta_1", mlp.beta_1, 0, 1, below=True)
        check_number("beta_2", mlp.beta_2, 0, 1, below=True)
        check_number("epsilon", mlp.epsilon, above=True)
        check_number("max_fun", mlp.max_fun, 1, whole=True)

    def start(self, task: Task, samples: Samples, rng: np.random.RandomState) -> None:
        mlp, width = self._mlp, samples.y.shape[1]
        if isinstance(task, Regression):
            mlp.n_outputs_, mlp.out_activation_ = width, _OUTPUT_ACTIVATIONS[mlp.loss]
        elif task.is_multilabel or len(task.classes) <= 2:
            mlp.n_outputs_, mlp.out_activation_ = width, "logistic"
        else:
            mlp.n_outputs_, mlp.out_activation_ = len(task.classes), "softmax"
        units = (samples.X.shape[1], *map(int, self._hidden_sizes()), mlp.n_outputs_)
        dtype = np.dtype(np.float32 if samples.X.dtype == np.float32 else np.float64)
        mlp.n_layers_, mlp.n_iter_, mlp.t_ = len(units), 0, 0
        self.update(Network(units, mlp.activation, dtype).initial_weights(rng))

    def train(self, task: Task, samples: Samples, partial: bool, run: RunEpochs) -> None:
        mlp, network = self._mlp, self._network()
        for name, weight in self.weights.items():
            _check_finite(weight, name)
        if mlp.out_activation_ != "softmax":
            samples = samples._replace(y=self._checked_values(samples.y, network))
        entry: Entry = "narrowed" if is_wide(samples.X) else "rows"
        if mlp.solver == "lbfgs":
            self._search(network, entry, samples)
            return
        settings = {"optimizer": self._optimizer(), "penalty": BatchL2(mlp.alpha / 2, ("coefs_*",))}
        recipe = (network, entry, mlp.out_activation_, settings)
        with lent_trainer(mlp, recipe, lambda: self._trainer(network, entry, settings)) as trainer:
            run(trainer, samples)
        if not partial:
            release_trainers(mlp)

    def batches(self, trainer: Trainer, samples: Samples, order: Order) -> Iterable[Any]:
        size = batch_rows(self._mlp.batch_size, len(order))
        if not is_wide(samples.X):
            return samples.loader(size, order, self._mlp.device)
        _check_finite(samples.X, "X")
        return NarrowedBatches(samples, size, order)

    @property
    def schedule(self) -> str:
        return self._mlp.learning_rate if self._mlp.solver == "sgd" else "constant"

    def head(self, task: Task, dtype: np.dtype | None = None) -> Head:
        mlp, dtype = self._mlp, self._dtype() if dtype is None else dtype
        return Head(SCORES, mlp.out_activation_, dtype, (len(mlp.intercepts_[-1]),))

    def scores(self, task: Task, X: Any, in_training: Trainer | None = None) -> np.ndarray:
        if in_training is None:
            _check_finite(X, "X")
            network, weights = self._network(self._dtype(X.dtype)), self.weights
        else:
            network, weights = self._network(), in_training.get_parameters()
        return network.scores(weights, X, self._mlp.device, self._mlp.threads)

    def to_onnx(self, task: Task, dtype: np.dtype | None = None) -> onnx.ModelProto:
        return self._network(dtype).model(self.weights)

    def _hidden_sizes(self) -> list[Any]:
        sizes = self._mlp.hidden_layer_sizes
        return list(sizes) if isinstance(sizes, Iterable) else [sizes]

    def _dtype(self, *others: np.dtype) -> np.dtype:
        return np.result_type(np.float32, np.asarray(self._mlp.coefs_[0]).dtype, *others)

    def _network(self, dtype: np.dtype | None = None) -> Network:
        """The network of `coefs_` and `intercepts_`, which users may have replaced."""
        shapes = [np.shape(x) for x in self.weights.values()]
        units = (*shapes[0][:1], *(shape[-1] for shape in shapes[::2]))
        network = Network(units, self._mlp.activation, self._dtype() if dtype is None else dtype)
        if shapes != list(network.shapes().values()):
            raise ValueError(
                f"coefs_ has shapes {shapes[::2]} and intercepts_ {shapes[1::2]}, but each layer "
                "must have the shapes (inputs, outputs) and (outputs,), and feed the next."
            )
        return network

    def _checked_values(self, y: np.ndarray, network: Network) -> np.ndarray:
        if y.shape[1] != network.units[-1]:
            raise ValueError(
                f"y has {y.shape[1]} columns, but the network was started with {network.units[-1]}."
            )
        if self._mlp.out_activation_ == "exp" and y.min() < 0:
            raise ValueError(f"y holds {y.min()}, but loss='poisson' needs no negative values.")
        with np.errstate(over="ignore"):
            y = y.astype(network.dtype, copy=False)
        _check_finite(y, "y")
        return y

    def _trainer(self, network: Network, entry: Entry, settings: dict[str, Any]) -> Trainer:
        mlp, weights = self._mlp, self.weights
        model, loss = network.model(weights, entry), LOSS_AFTER[mlp.out_activation_]
        place = {"device": mlp.device, "threads": mlp.threads}
        return Trainer(model, loss, trainable=list(weights), seed=0, **place, **settings)

    def _optimizer(self) -> Optimizer:
        mlp = self._mlp
        if mlp.solver == "sgd":
            return VelocitySGD(mlp.learning_rate_init, mlp.momentum, mlp.nesterovs_momentum)
        return FixedEpsilonAdam(mlp.learning_rate_init, (mlp.beta_1, mlp.beta_2), mlp.epsilon)

    def _search(self, network: Network, entry: Entry, samples: Samples) -> None:
        def parts() -> Iterable[Samples]:
            found = map(samples.take, network.parts(len(samples.y)))
            return map(narrowed, found) if entry == "narrowed" else found

        _check_finite(samples.X, "X")
        mlp, trainer = self._mlp, self._trainer(network, entry, {"optimizer": SGD()})
        search = Search(trainer, self.weights, parts, mlp.alpha)
        try:
            search.run(bool(mlp.verbose), maxiter=mlp.max_iter, maxfun=mlp.max_fun, gtol=mlp.tol)
        finally:
            self.update({name: x.astype(network.dtype) for name, x in search.weights.items()})
            mlp.n_iter_, mlp.loss_ = search.iterations, search.loss


def _check_finite(array: Any, name: str) -> None:
    values = array.data if sparse.issparse(array) else array
    # scikit-learn's own check gives the message, but costs more than scoring a small batch.
    if values.size > 4096 or not np.isfinite(values).all():
        assert_all_finite(values, input_name=name)
