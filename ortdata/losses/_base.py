"""What every loss is, and the two that wrap what users bring."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, TypeVar

import numpy as np

from ortdata._autodiff import call_user
from ortdata._ir import Shape, ShapeError, Tensor, is_static
from ortdata.losses._targets import ANY_NUMBER, Domain

Target = TypeVar("Target", np.ndarray, Tensor)


class TargetUse(Enum):
    NEEDED = auto()
    OPTIONAL = auto()
    NONE = auto()


class Loss:
    """The base of all losses. A subclass defines `values`, which needs no gradient.

    Examples
    --------
    >>> class FirstColumn(losses.Loss):
    ...     def values(self, prediction, target):
    ...         return abs(prediction[:, 0] - target[:, 0])
    >>> trainer = Trainer(layers.sequential([layers.Linear(2)], 1), FirstColumn())
    >>> trainer.set_parameters({"0.bias": [1.0, 9.0]})
    >>> trainer.step([[0.0]], [4.0])
    3.0
    """

    _name: ClassVar[str]
    # What else than divergence makes it infinite, as a sentence.
    _if_infinite: ClassVar[str] = ""

    def values(self, prediction: Any, target: Any) -> Any:
        """The loss of each row or element, as a formula over `Tensor`. `target` may be left out."""
        raise NotImplementedError(f"{type(self).__name__} must define `values`.")

    @property
    def _target_use(self) -> TargetUse:
        return _target_use(self.values)

    @property
    def _ignored(self) -> int | None:
        """The label of positions that do not count towards the mean."""
        return None

    def _labels(self, target: Target) -> Target:
        """What each position of the output is held against, from an array or a tensor of y."""
        return target

    def _values(self, prediction: Tensor, target: Any) -> tuple[Tensor, Domain]:
        """The loss of each row or element, and the values that the target may hold."""
        return _user_values(self.values, prediction, target), ANY_NUMBER

    def _usual_target(self, prediction: Tensor) -> tuple[np.dtype, Shape]:
        """The target's type and shape, for a step that is exported before it has met one."""
        return prediction.dtype, prediction.shape


@dataclass(frozen=True)
class ModelOutput(Loss):
    """A loss that the model computes itself: a scalar, or values with a leading axis of rows.

    y, if given, feeds the one input that X does not. The output's bare name also serves.

    Parameters
    ----------
    name : str
        The output that holds the loss.
    """

    name: str
    _target_use = TargetUse.NONE

    def _values(self, prediction: Tensor, target: None) -> tuple[Tensor, Domain]:
        return prediction, ANY_NUMBER


@dataclass(frozen=True)
class FunctionLoss(Loss):
    """A user's function in place of `values`."""

    function: Callable[..., Any]

    @property
    def _target_use(self) -> TargetUse:
        return _target_use(self.function)

    def _values(self, prediction: Tensor, target: Any) -> tuple[Tensor, Domain]:
        return _user_values(self.function, prediction, target), ANY_NUMBER


def _target_use(function: Callable[..., Any]) -> TargetUse:
    signature = inspect.signature(function)

    def takes(count: int) -> bool:
        try:
            signature.bind(*range(count))
        except TypeError:
            return False
        return True

    if not takes(2):
        return TargetUse.NONE
    is_open = any(each.kind is each.VAR_POSITIONAL for each in signature.parameters.values())
    return TargetUse.OPTIONAL if takes(1) and not is_open else TargetUse.NEEDED


def _user_values(function: Callable[..., Any], prediction: Tensor, target: Tensor | None) -> Tensor:
    if target is not None and prediction.rank == 1 and target.shape[1:] == (1,):
        target = target.squeeze(1)
    targets = [] if target is None else [target.cast(prediction.dtype)]
    try:
        values = call_user(function, prediction, *targets)
    except TypeError as error:
        if is_static(prediction.shape):
            raise
        # It may want a length as a number, as `np.arange` does. Each shape then gets its own graph.
        raise ShapeError(f"The loss fails on shape {prediction.shape}: {error}") from error
    if not isinstance(values, Tensor) or not values.is_float:
        raise TypeError(f"The loss function gave {values!r}, but must give a tensor of floats.")
    return values
