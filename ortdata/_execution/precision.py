"""Checks the trainer's `precision` and `tf32`, and puts the first into its recipe."""

from dataclasses import replace

import numpy as np

from ortdata._ir import Precision
from ortdata._runtime import Device
from ortdata._step import SCALING_SLOTS, Recipe

_NAMES = ("float16", "bfloat16")


def check_precision(precision: object, tf32: object) -> None:
    if not (precision is None or (isinstance(precision, str) and precision in _NAMES)):
        raise ValueError(f"precision is {precision!r}, but must be 'float16', 'bfloat16' or None.")
    if not isinstance(tf32, bool):
        raise ValueError(f"tf32 is {tf32!r}, but must be True or False.")


def with_precision(recipe: Recipe, precision: str | None, device: Device) -> Recipe:
    if precision is None:
        return recipe
    if recipe.autodiff != "ortdata":
        raise ValueError(f"precision={precision!r} needs autodiff='ortdata'.")
    for group in recipe.layout.trained:
        if group.dtype != np.float32:
            raise ValueError(
                f"precision={precision!r} needs float32 weights, but {next(iter(group.members))!r} "
                f"is {group.dtype}. Export the model in float32, or leave `precision` out."
            )
    # bfloat16 has the range of float32.
    layout = replace(recipe.layout, scaling=SCALING_SLOTS if precision == "float16" else {})
    return replace(recipe, layout=layout, precision=Precision(precision, device.is_cuda))
