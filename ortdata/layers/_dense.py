"""Layers on rows of features."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from ortdata._ir import Tensor, product
from ortdata._options import check_number
from ortdata.layers._layer import Layer, Parameters


@dataclass(frozen=True)
class Linear(Layer):
    """``x @ weight + bias`` over the last axis, started as PyTorch starts it.

    Parameters
    ----------
    features : int
        The length of the output's last axis.
    bias : bool
    """

    features: int
    _: KW_ONLY
    bias: bool = True

    def __post_init__(self) -> None:
        check_number("features", self.features, 1, whole=True)

    def _apply(self, x: Tensor, parameters: Parameters) -> Tensor:
        fan_in = self._fixed_length(x, -1)
        x = x @ parameters.uniform("weight", (fan_in, self.features), fan_in)
        return x + parameters.uniform("bias", (self.features,), fan_in) if self.bias else x


@dataclass(frozen=True)
class Flatten(Layer):
    """Joins all axes but the first."""

    def _apply(self, x: Tensor, parameters: Parameters) -> Tensor:
        return x.reshape([x.shape[0], product(x.shape[1:])])


@dataclass(frozen=True)
class Embedding(Layer):
    """A vector of `features` for each integer from 0 to ``count - 1``, sampled from N(0, 1).

    As the first layer, it gives the model an input of int64.

    Parameters
    ----------
    count : int
        The size of the vocabulary.
    features : int
    """

    count: int
    features: int

    def __post_init__(self) -> None:
        check_number("count", self.count, 1, whole=True)
        check_number("features", self.features, 1, whole=True)

    def _apply(self, x: Tensor, parameters: Parameters) -> Tensor:
        if x.is_float:
            raise ValueError(f"Embedding needs integers, but gets {x.dtype}. Put it first.")
        table = parameters.add("weight", parameters.rng.normal(size=(self.count, self.features)))
        return table.op("Gather", x)


@dataclass(frozen=True)
class Dropout(Layer):
    """While training, zeroes each element with probability `rate`, and scales up the rest.

    Parameters
    ----------
    rate : float
        At least 0, and below 1.
    """

    rate: float = 0.5

    def __post_init__(self) -> None:
        check_number("rate", self.rate, 0, 1, below=True)

    def _apply(self, x: Tensor, parameters: Parameters) -> Tensor:
        return x.op("Dropout", x.graph.constant(self.rate, np.float32), x.graph.constant(True))
