"""The standard optimizers, with PyTorch's formulas."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from ortdata._ir import Tensor
from ortdata._options import check_flag, check_number
from ortdata.optim._base import Optimizer, Tensors, Update
from ortdata.optim._schedules import Schedule, as_schedule


@dataclass(frozen=True)
class CheckedOptimizer(Optimizer):
    """An optimizer whose options are checked as it is made."""

    learning_rate: float | Schedule

    def __post_init__(self) -> None:
        as_schedule(self.learning_rate)
        for name, value in vars(self).items():
            if name in ("nesterov", "centered"):
                check_flag(name, value)
            elif name not in ("learning_rate", "betas"):
                check_number(name, value)


def _decayed(grad: Tensor, weight: Tensor, weight_decay: float) -> Tensor:
    return grad + weight * weight_decay if weight_decay else grad


@dataclass(frozen=True)
class SGD(CheckedOptimizer):
    """Stochastic gradient descent, as ``torch.optim.SGD``.

    Parameters
    ----------
    learning_rate : float or Schedule
    momentum : float
        The share of the velocity that each step keeps.
    nesterov : bool
        Look ahead along the velocity. It needs a momentum.
    weight_decay : float
        This share of each weight is added to its gradient.
    """

    learning_rate: float | Schedule = 1e-3
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov=True needs a momentum above 0.")

    def slots(self) -> dict[str, float]:
        return {"velocity": 0} if self.momentum else {}

    def update(self, weight: Tensor, grad: Tensor, slots: Tensors, factors: Tensors) -> Update:
        grad = _decayed(grad, weight, self.weight_decay)
        if not self.momentum:
            return weight - grad * factors["rate"], {}
        velocity = slots["velocity"] * self.momentum + grad
        direction = grad + velocity * self.momentum if self.nesterov else velocity
        return weight - direction * factors["rate"], {"velocity": velocity}


@dataclass(frozen=True)
class _WithMoments(CheckedOptimizer):
    """What Adam and its variants share."""

    learning_rate: float | Schedule = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            raise ValueError(f"betas is {self.betas!r}, but must be a pair of numbers.")
        for beta in self.betas:
            check_number("A beta", beta, 0, 1, below=True)

    def slots(self) -> dict[str, float]:
        # The moments divided by 1 - beta, which saves two passes over the weights.
        return {"first": 0, "second": 0}

    def factors(self, rate: Tensor, step: Tensor) -> Tensors:
        first, second = ((1 - beta ** (step + 1)) / (1 - beta) for beta in self.betas)
        return {"step_size": rate * second.sqrt() / first, "eps": second.sqrt() * self.eps}

    def _decays(self, weight: Tensor, factors: Tensors) -> list[Tensor]:
        return [weight.graph.constant(beta, weight.dtype) for beta in self.betas]

    def _descend(self, weight: Tensor, grad: Tensor, slots: Tensors, factors: Tensors) -> Update:
        betas = self._decays(weight, factors)
        first = slots["first"] * betas[0] + grad
        second = slots["second"] * betas[1] + grad * grad
        change = first / (second.sqrt() + factors["eps"]) * factors["step_size"]
        inputs = [
            weight,
            grad,
            slots["first"],
            slots["second"],
            *betas,
            factors["eps"],
            factors["step_size"],
        ]
        weight, first, second = weight.graph.composite(
            "Adam", inputs, {}, [weight - change, first, second]
        )
        return weight, {"first": first, "second": second}


@dataclass(frozen=True)
class Adam(_WithMoments):
    """Adam, as ``torch.optim.Adam``.

    Parameters
    ----------
    learning_rate : float or Schedule
    betas : pair of float
        The decay of the running means of the gradient and of its square.
    eps : float
        Is added to the divisor.
    weight_decay : float
        This share of each weight is added to its gradient.
    """

    weight_decay: float = 0.0

    def update(self, weight: Tensor, grad: Tensor, slots: Tensors, factors: Tensors) -> Update:
        return self._descend(weight, _decayed(grad, weight, self.weight_decay), slots, factors)


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay, as ``torch.optim.AdamW``.

    Parameters
    ----------
    learning_rate : float or Schedule
    betas, eps
        As for `Adam`.
    weight_decay : float
        Each step shrinks the weights by this share, times the rate.
    """

    weight_decay: float = 1e-2

    def factors(self, rate: Tensor, step: Tensor) -> Tensors:
        return super().factors(rate, step) | {"kept": 1 - rate * self.weight_decay}

    def update(self, weight: Tensor, grad: Tensor, slots: Tensors, factors: Tensors) -> Update:
        return self._descend(weight * factors["kept"], grad, slots, factors)


@dataclass(frozen=True)
class SparseAdam(_WithMoments):
    """Adam for embeddings, as ``torch.optim.SparseAdam``: only the rows that a batch used move.

    The other rows keep their moments too. A row, along a parameter's first axis, counts as used if
    any of its gradient is not zero. So a token that is only padding or only ignored stays still,
    where PyTorch would move it by its momentum.

    Parameters
    ----------
    learning_rate : float or Schedule
    betas : pair of float
        The decay of the running means of the gradient and of its square.
    eps : float
        Is added to the divisor, before the bias correction.
    """

    _is_by_row = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("eps", self.eps, above=True)

    def factors(self, rate: Tensor, step: Tensor) -> Tensors:
        eps = step.graph.constant(self.eps / (1 - self.betas[1]) ** 0.5, step.dtype)
        return super().factors(rate, step) | {"eps": eps}

    def update(self, weight: Tensor, grad: Tensor, slots: Tensors, factors: Tensors) -> Update:
        step_size = factors["used"] * factors["step_size"]
        return self._descend(weight, grad, slots, factors | {"step_size": step_size})

    def _decays(self, weight: Tensor, factors: Tensors) -> list[Tensor]:
        return [(1 - factors["used"]).maximum(beta) for beta in self.betas]


@dataclass(frozen=True)
class RMSprop(CheckedOptimizer):
    """RMSprop, as ``torch.optim.RMSprop``.

    Parameters
    ----------
    learning_rate : float or Schedule
    alpha : float
        The decay of the running mean of the squared gradient.
    eps : float
        Is added to the divisor.
    weight_decay : float
        This share of each weight is added to its gradient.
    momentum : float
        The share of the velocity that each step keeps.
    centered : bool
        Divide by the gradient's standard deviation, and not by its root mean square.
    """

    learning_rate: float | Schedule = 1e-2
    _: KW_ONLY
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("alpha", self.alpha, 0, 1)

    def slots(self) -> dict[str, float]:
        used = {"square": True, "mean": self.centered, "velocity": self.momentum}
        return {name: 0 for name, is_used in used.items() if is_used}

    def update(self, weight: Tensor, grad: Tensor, slots: Tensors, factors: Tensors) -> Update:
        grad = _decayed(grad, weight, self.weight_decay)
        kept = {"square": slots["square"] * self.alpha + grad * grad * (1 - self.alpha)}
        variance = kept["square"]
        if self.centered:
            kept["mean"] = slots["mean"] * self.alpha + grad * (1 - self.alpha)
            variance = (variance - kept["mean"] ** 2).maximum(0)
        direction = grad / (variance.sqrt() + self.eps)
        if self.momentum:
            direction = kept["velocity"] = slots["velocity"] * self.momentum + direction
        return weight - direction * factors["rate"], kept


@dataclass(frozen=True)
class Adagrad(CheckedOptimizer):
    """Adagrad, as ``torch.optim.Adagrad``.

    Parameters
    ----------
    learning_rate : float or Schedule
    lr_decay : float
        The rate is divided by ``1 + step * lr_decay``.
    weight_decay : float
        This share of each weight is added to its gradient.
    initial_accumulator_value : float
        Where the sum of squared gradients starts.
    eps : float
        Is added to the divisor.
    """

    learning_rate: float | Schedule = 1e-2
    _: KW_ONLY
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10

    def slots(self) -> dict[str, float]:
        return {"square": self.initial_accumulator_value}

    def factors(self, rate: Tensor, step: Tensor) -> Tensors:
        return {"rate": rate / (1 + step * self.lr_decay)}

    def update(self, weight: Tensor, grad: Tensor, slots: Tensors, factors: Tensors) -> Update:
        grad = _decayed(grad, weight, self.weight_decay)
        square = slots["square"] + grad * grad
        return weight - grad / (square.sqrt() + self.eps) * factors["rate"], {"square": square}
