"""Penalties on the size of the weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ortdata._options import check_number


@dataclass(frozen=True)
class Penalty:
    strength: float
    parameters: Sequence[str] | None = None
    # The penalty is `strength * sum(abs(w) ** degree)`.
    _degree: ClassVar[int]
    # scikit-learn divides its penalty by each batch's total sample weight.
    _per_sample_weight: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_number("strength", self.strength)


@dataclass(frozen=True)
class L1(Penalty):
    """Adds ``strength * sum(abs(w))`` to the loss.

    Parameters
    ----------
    strength : float
    parameters : list of str, optional
        Patterns, as for `trainable`. By default every trainable parameter.
    """

    _degree = 1


@dataclass(frozen=True)
class L2(Penalty):
    """Adds ``strength * sum(w ** 2)`` to the loss.

    Parameters
    ----------
    strength : float
    parameters : list of str, optional
        Patterns, as for `trainable`. By default every trainable parameter.
    """

    _degree = 2
