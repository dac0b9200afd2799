"""Activation functions."""

from dataclasses import dataclass
from typing import ClassVar

from ortdata._ir import Tensor
from ortdata.layers._layer import Layer, Parameters


@dataclass(frozen=True)
class _Activation(Layer):
    _op: ClassVar[str]

    def _apply(self, x: Tensor, parameters: Parameters) -> Tensor:
        return x.op(self._op, **vars(self))


@dataclass(frozen=True)
class ReLU(_Activation):
    """``max(x, 0)``."""

    _op = "Relu"


@dataclass(frozen=True)
class LeakyReLU(_Activation):
    """``x`` where it is positive, and ``alpha * x`` elsewhere.

    Parameters
    ----------
    alpha : float
        The derivative below zero.
    """

    alpha: float = 0.01
    _op = "LeakyRelu"


@dataclass(frozen=True)
class GELU(_Activation):
    """``x`` times the normal distribution function of ``x``."""

    _op = "Gelu"


@dataclass(frozen=True)
class Tanh(_Activation):
    """The hyperbolic tangent."""

    _op = "Tanh"


@dataclass(frozen=True)
class Sigmoid(_Activation):
    """``1 / (1 + exp(-x))``."""

    _op = "Sigmoid"


@dataclass(frozen=True)
class Softmax(_Activation):
    """Turns scores into probabilities along an axis.

    Parameters
    ----------
    axis : int
        That of the classes.
    """

    axis: int = -1
    _op = "Softmax"
