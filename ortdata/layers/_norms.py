"""Normalisation layers."""

from dataclasses import dataclass

import numpy as np

from ortdata._ir import Tensor
from ortdata._options import check_number
from ortdata.layers._layer import Layer, Parameters


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Layer):
    """Standardises each channel (axis 1) over the batch, then scales and shifts it.

    Outside training it uses ``running_mean`` and ``running_var``, which each step moves by the
    share `momentum` towards the batch's.

    Parameters
    ----------
    momentum : float
        As in PyTorch, which is 1 minus ONNX's attribute.
    epsilon : float
        Is added to the variance.
    """

    momentum: float = 0.1
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        check_number("momentum", self.momentum, 0, 1)
        check_number("epsilon", self.epsilon)

    def _apply(self, x: Tensor, parameters: Parameters) -> Tensor:
        channels = self._fixed_length(x, 1)
        starts = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
        weights = [parameters.add(name, np.full(channels, fill)) for name, fill in starts.items()]
        # ONNX's momentum is the share that is kept.
        settings = {"epsilon": self.epsilon, "momentum": 1 - self.momentum, "training_mode": 1}
        shapes = [x.shape, [channels], [channels]]
        return x.graph.add_node("BatchNormalization", [x, *weights], settings, shapes)[0]


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Layer):
    """Standardises over the last axis, then scales and shifts each feature.

    Parameters
    ----------
    epsilon : float
        Is added to the variance.
    """

    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        check_number("epsilon", self.epsilon)

    def _apply(self, x: Tensor, parameters: Parameters) -> Tensor:
        features = self._fixed_length(x, -1)
        scale = parameters.add("weight", np.ones(features))
        bias = parameters.add("bias", np.zeros(features))
        return x.op("LayerNormalization", scale, bias, epsilon=self.epsilon)
