"""The learning rate as a function of the number of steps already taken."""

import math
from dataclasses import dataclass

import numpy as np

from ortdata._autodiff import call_user
from ortdata._ir import Graph, Tensor
from ortdata._options import check_number


class Schedule:
    """The base of all schedules. A subclass defines `rate`, in arithmetic on a `losses.Tensor`.

    Examples
    --------
    >>> class Halving(optim.Schedule):
    ...     def rate(self, step):
    ...         return 0.5**step
    >>> Halving()(2)
    0.25
    """

    def __call__(self, step: int) -> float:
        """The rate of the update that follows `step` others."""
        return computed(call_user(self.rate, Graph().constant(step, np.float64))).item()

    def rate(self, step: Tensor) -> Tensor:
        """The rate of the update that follows `step` others, as a formula."""
        raise NotImplementedError(f"{type(self).__name__} must define `rate`.")


def computed(scalar: Tensor) -> np.ndarray:
    """The value of a formula over the step count, which is worked out ahead of the steps."""
    if not isinstance(scalar, Tensor) or scalar.value is None:
        raise TypeError(
            "A schedule's rate and an optimizer's factors must be tensors, computed from the step "
            "by arithmetic, comparisons, where, minimum, maximum, exp, log, sqrt, Floor and Sin."
        )
    return scalar.value


def as_schedule(learning_rate: float | Schedule) -> Schedule:
    return learning_rate if isinstance(learning_rate, Schedule) else Constant(learning_rate)


@dataclass(frozen=True)
class _FromRate(Schedule):
    learning_rate: float

    def __post_init__(self) -> None:
        check_number("learning_rate", self.learning_rate)


@dataclass(frozen=True)
class Constant(_FromRate):
    """The same rate at every step. A plain number means this.

    Parameters
    ----------
    learning_rate : float
    """

    def rate(self, step: Tensor) -> Tensor:
        return step.graph.constant(self.learning_rate, step.dtype)


@dataclass(frozen=True)
class InverseScaling(_FromRate):
    """``learning_rate / (step + 1) ** power``.

    Parameters
    ----------
    learning_rate : float
        The rate of the first step.
    power : float
    """

    power: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("power", self.power)

    def rate(self, step: Tensor) -> Tensor:
        return self.learning_rate / (step + 1) ** self.power


@dataclass(frozen=True)
class StepDecay(_FromRate):
    """Multiplies the rate by `gamma` after every `step_size` steps.

    Parameters
    ----------
    learning_rate : float
        The rate of the first step.
    step_size : int
        In updates, and not in epochs.
    gamma : float
    """

    step_size: int
    gamma: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("step_size", self.step_size, 1, whole=True)
        check_number("gamma", self.gamma, above=True)

    def rate(self, step: Tensor) -> Tensor:
        return self.gamma ** (step / self.step_size).op("Floor") * self.learning_rate


@dataclass(frozen=True)
class Cosine(_FromRate):
    """Falls along half a cosine to `final_rate` over `steps` steps, and stays there.

    Parameters
    ----------
    learning_rate : float
        The rate of the first step.
    steps : int
        In updates, and not in epochs.
    final_rate : float
    """

    steps: int
    final_rate: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("steps", self.steps, 1, whole=True)
        check_number("final_rate", self.final_rate)

    def rate(self, step: Tensor) -> Tensor:
        # (1 + cos(x)) / 2 as a squared sine, since onnxruntime 1.19 has no Cos for float64.
        left = 1 - (step / self.steps).minimum(1)
        height = (left * (math.pi / 2)).op("Sin") ** 2
        return height * (self.learning_rate - self.final_rate) + self.final_rate


@dataclass(frozen=True)
class LinearDecay(_FromRate):
    """Falls in a straight line to 0 over `steps` steps, and stays there.

    Parameters
    ----------
    learning_rate : float
        The rate of the first step.
    steps : int
        In updates, and not in epochs.
    """

    steps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("steps", self.steps, 1, whole=True)

    def rate(self, step: Tensor) -> Tensor:
        return (1 - (step / self.steps).minimum(1)) * self.learning_rate


@dataclass(frozen=True)
class WarmUp(Schedule):
    """Rises in `steps` equal steps to `learning_rate`. If that is a schedule, it then begins.

    Parameters
    ----------
    learning_rate : float or Schedule
    steps : int
        In updates. A schedule counts its own steps from the end of these.
    """

    learning_rate: float | Schedule
    steps: int

    def __post_init__(self) -> None:
        as_schedule(self.learning_rate)
        check_number("steps", self.steps, 1, whole=True)

    def rate(self, step: Tensor) -> Tensor:
        after = as_schedule(self.learning_rate).rate((step - self.steps).maximum(0))
        return after * ((step + 1) / self.steps).minimum(1)
