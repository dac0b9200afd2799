"""Checks of the numbers and flags that users give as options."""

import math
from numbers import Integral, Real

import numpy as np


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} is {value!r}, but must be True or False.")


def check_verbose(value: object) -> None:
    if not isinstance(value, Integral | np.bool_) or int(value) < 0:
        raise ValueError(f"verbose is {value!r}, but must be a bool or an integer of at least 0.")


def check_number(
    name: str,
    value: object,
    low: float = 0,
    high: float = math.inf,
    *,
    above: bool = False,
    below: bool = False,
    whole: bool = False,
) -> None:
    """Require a finite number from `low` to `high`. `above` and `below` exclude those ends."""
    if isinstance(value, Integral if whole else Real) and not isinstance(value, bool):
        number = float(value)
        fits_low = number > low if above else number >= low
        fits_high = number < high if below else number <= high
        if math.isfinite(number) and fits_low and fits_high:
            return
    wanted = f"{'an integer' if whole else 'a number'} {'above' if above else 'of at least'} {low}"
    if high < math.inf:
        wanted += f" and {'below' if below else 'at most'} {high}"
    raise ValueError(f"{name} is {value!r:.80}, but must be {wanted}.")
