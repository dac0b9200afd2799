"""The drop-ins for scikit-learn's MLPClassifier and MLPRegressor."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from sklearn.utils.metaestimators import available_if

from ortdata.estimators._base import Classifier, Regressor
from ortdata.estimators._perceptron import Perceptron


class _Learned:
    """Declared apart from the arguments, which are the fields of a dataclass."""

    coefs_: list[np.ndarray]
    intercepts_: list[np.ndarray]
    n_layers_: int
    n_outputs_: int
    out_activation_: str


@dataclass(eq=False, repr=False)
class _MLPArguments(_Learned):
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

    _kind_of_model = Perceptron

    def _is_stochastic(self) -> bool:
        if self.solver == "lbfgs":
            raise AttributeError("partial_fit needs solver='adam' or 'sgd', but it is 'lbfgs'.")
        return True


@dataclass(eq=False, repr=False)
class OrtMLPClassifier(_MLPArguments, Classifier):
    """A multi-layer perceptron classifier, trained on ONNX Runtime.

    It takes the arguments and sets the attributes of `sklearn.neural_network.MLPClassifier`, and
    for the same `random_state` it learns the same weights, to rounding.

    Parameters
    ----------
    device : str or OrtDevice
    threads : int, optional
        By default one in a pool's worker, else OMP_NUM_THREADS, else every usable core.

    Examples
    --------
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], ["low", "low", "high", "high"]
    >>> OrtMLPClassifier(solver="lbfgs", random_state=0).fit(X, y).predict([[2.5]]).tolist()
    ['high']
    """

    __module__ = "ortdata"

    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"
    loss = "log_loss"

    partial_fit = available_if(_MLPArguments._is_stochastic)(Classifier.partial_fit)


@dataclass(eq=False, repr=False)
class OrtMLPRegressor(_MLPArguments, Regressor):
    """A multi-layer perceptron regressor, trained on ONNX Runtime.

    It takes the arguments and sets the attributes of `sklearn.neural_network.MLPRegressor`, and
    for the same `random_state` it learns the same weights, to rounding. `device` and `threads` are
    as in `OrtMLPClassifier`.

    Examples
    --------
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0]
    >>> regressor = OrtMLPRegressor(hidden_layer_sizes=(), solver="lbfgs").fit(X, y)
    >>> regressor.predict([[4.0]]).round(1).tolist()
    [9.0]
    """

    __module__ = "ortdata"

    loss: str = "squared_error"
    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"

    partial_fit = available_if(_MLPArguments._is_stochastic)(Regressor.partial_fit)
