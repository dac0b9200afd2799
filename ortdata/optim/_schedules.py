"""The learning rate as a function of the number of steps already taken."""

import math
from dataclasses import dataclass

import numpy as np

from ortdata._builder import Graph, Tensor
from ortdata._options import check_number


@dataclass(frozen=True)
class Schedule:
    def __call__(self, step: int) -> float:
        """The rate of the update that follows `step` others."""
        return self._rate(Graph().constant(step, np.float64)).scalar

    def _rate(self, step: Tensor) -> Tensor:
        raise NotImplementedError


def as_schedule(learning_rate: float | Schedule) -> Schedule:
    return learning_rate if isinstance(learning_rate, Schedule) else Constant(learning_rate)


@dataclass(frozen=True)
class _FromRate(Schedule):
    learning_rate: float

    def __post_init__(self) -> None:
        check_number("learning_rate", self.learning_rate)


@dataclass(frozen=True)
class Constant(_FromRate):
    """The same rate at every step. A plain number means this."""

    def _rate(self, step: Tensor) -> Tensor:
        return step.graph.constant(self.learning_rate, step.dtype)


@dataclass(frozen=True)
class InverseScaling(_FromRate):
    """``learning_rate / (step + 1) ** power``."""

    power: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("power", self.power)

    def _rate(self, step: Tensor) -> Tensor:
        return self.learning_rate / (step + 1) ** self.power


@dataclass(frozen=True)
class StepDecay(_FromRate):
    """Multiplies the rate by `gamma` after every `step_size` steps."""

    step_size: int
    gamma: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("step_size", self.step_size, 1, whole=True)
        check_number("gamma", self.gamma, above=True)

    def _rate(self, step: Tensor) -> Tensor:
        return self.gamma ** (step / self.step_size).op("Floor") * self.learning_rate


@dataclass(frozen=True)
class Cosine(_FromRate):
    """Falls along half a cosine to `final_rate` over `steps` steps, and stays there."""

    steps: int
    final_rate: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("steps", self.steps, 1, whole=True)
        check_number("final_rate", self.final_rate)

    def _rate(self, step: Tensor) -> Tensor:
        # (1 + cos(x)) / 2 as a squared sine, since onnxruntime 1.19 has no Cos for float64.
        left = 1 - (step / self.steps).minimum(1)
        height = (left * (math.pi / 2)).op("Sin") ** 2
        return height * (self.learning_rate - self.final_rate) + self.final_rate


@dataclass(frozen=True)
class WarmUp(Schedule):
    """Rises in `steps` equal steps to `learning_rate`. If that is a schedule, it then begins."""

    learning_rate: float | Schedule
    steps: int

    def __post_init__(self) -> None:
        as_schedule(self.learning_rate)
        check_number("steps", self.steps, 1, whole=True)

    def _rate(self, step: Tensor) -> Tensor:
        after = as_schedule(self.learning_rate)._rate((step - self.steps).maximum(0))
        return after * ((step + 1) / self.steps).minimum(1)
