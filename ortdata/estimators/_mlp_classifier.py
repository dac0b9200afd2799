"""The drop-in for scikit-learn's MLPClassifier."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils.metaestimators import available_if

from ortdata.estimators._mlp import MLP
from ortdata.estimators._tasks import Classifier


@dataclass(eq=False, repr=False)
class OrtMLPClassifier(Classifier, MLP):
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

    partial_fit = available_if(MLP._is_stochastic)(Classifier.partial_fit)

    def _output_layer(self, y: np.ndarray) -> tuple[int, str]:
        if self._y_form == "labels" and len(self.classes_) > 2:
            return len(self.classes_), "softmax"
        return y.shape[1], "logistic"
