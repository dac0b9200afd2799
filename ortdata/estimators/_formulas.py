"""scikit-learn's optimizers, losses and penalty, where they differ from PyTorch's."""

import math
from dataclasses import dataclass

import numpy as np

from ortdata import losses
from ortdata._ir import Tensor
from ortdata.losses import Domain
from ortdata.optim import Adam, CheckedOptimizer, Tensors, Update


@dataclass(frozen=True)
class FixedEpsilonAdam(Adam):
    """Adam with epsilon added before the bias correction."""

    def factors(self, rate: Tensor, step: Tensor) -> Tensors:
        eps = step.graph.constant(self.eps / math.sqrt(1 - self.betas[1]), step.dtype)
        return super().factors(rate, step) | {"eps": eps}


@dataclass(frozen=True)
class VelocitySGD(CheckedOptimizer):
    """SGD with the rate inside the velocity, so that a new rate takes hold gradually."""

    momentum: float
    nesterov: bool

    def slots(self) -> dict[str, float]:
        return {"velocity": 0} if self.momentum else {}

    def update(self, weight: Tensor, grad: Tensor, slots: Tensors, factors: Tensors) -> Update:
        descent = grad * factors["rate"]
        if not self.momentum:
            return weight - descent, {}
        velocity = slots["velocity"] * self.momentum - descent
        change = velocity * self.momentum - descent if self.nesterov else velocity
        return weight + change, {"velocity": velocity}


@dataclass(frozen=True)
class BatchL2(losses.L2):
    _per_sample_weight = True


@dataclass(frozen=True)
class HalfSquaredError(losses.SquaredError):
    """Reported as the mean over the outputs, and differentiated as their sum."""

    def _elements(self, prediction: Tensor, target: Tensor) -> Tensor:
        error, outputs = prediction - target, prediction.shape[1]
        return error.graph.alias(
            error * error * 0.5, [prediction], lambda _, grad: (error * (grad * outputs),)
        )


@dataclass(frozen=True)
class HalfPoissonDeviance(losses.Poisson):
    def _elements(self, prediction: Tensor, target: Tensor) -> Tensor:
        offset = target * (target.maximum(np.finfo(target.dtype).tiny).log() - 1)
        return (super()._elements(prediction, target) + offset) * prediction.shape[1]


@dataclass(frozen=True)
class BinaryLogLoss(losses.BinaryCrossEntropy):
    def _elements(self, prediction: Tensor, target: Tensor) -> Tensor:
        return _capped(super()._elements(prediction, target)) * prediction.shape[1]


@dataclass(frozen=True)
class LogLoss(losses.CrossEntropy):
    def _values(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Domain]:
        values, domain = super()._values(prediction, target)
        return _capped(values), domain


def _capped(log_loss: Tensor) -> Tensor:
    """scikit-learn clips probabilities in the loss that it reports, but not in the gradient."""
    capped = log_loss.minimum(-math.log(np.finfo(log_loss.dtype).eps))
    return log_loss.graph.alias(capped, [log_loss], lambda _, grad: (grad,))


LOSS_AFTER: dict[str, losses.Loss] = {
    "identity": HalfSquaredError(),
    "exp": HalfPoissonDeviance(),
    "logistic": BinaryLogLoss(),
    "softmax": LogLoss(),
}
