"""Checks the first gradient of `autodiff="onnxruntime"` numerically."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ortdata._backends import GraphFunction
from ortdata._step import RNG_COUNTER, Group, Recipe, Signature, gradient_graph

Arrays = Mapping[str, np.ndarray]

# Two gradients agree to this share of the parameter's largest, or to the floor's of any.
_TOLERANCE, _FLOOR = 1e-2, 1e-4
# A probe is so long that the two gradients predict losses which differ by this share.
_MARGIN = 2e-4


def check_gradient(
    recipe: Recipe, signature: Signature, point: Arrays, threads: int | None
) -> None:
    """`point` holds a batch and the state.

    Finite differences in float32 are too coarse to find one wrong parameter among many. So
    ortdata's own gradient shows where to look, and they decide: at a kink, both may be right.
    """
    point, recipes = (
        {**point, RNG_COUNTER: np.zeros(())},
        (recipe, replace(recipe, autodiff="ortdata")),
    )
    foreign, own = (GraphFunction(gradient_graph(x, signature).outputs, threads) for x in recipes)
    (_, *found), (loss, *expected) = foreign(point), own(point)
    floor = _FLOOR * np.max([abs(grad).max(initial=0) for grad in expected])
    if not np.isfinite(loss + floor):
        # The trainer reports that as a divergence.
        return
    for group, theirs, ours in zip(recipe.layout.trained, found, expected, strict=True):
        for name, wanted in group.views(ours).items():
            error = group.views(theirs)[name] - wanted
            if abs(error).max(initial=0) <= max(_TOLERANCE * abs(wanted).max(initial=0), floor):
                continue
            if not _is_borne_out(own, point, loss.item(), group, name, wanted, error):
                raise ValueError(
                    f"onnxruntime-training's gradient for {name!r} fails a numerical check: it is "
                    f"off by up to {abs(error).max():.3g}, where the largest element should be "
                    f"{abs(wanted).max():.3g}. No weight has changed. Use autodiff='ortdata'."
                )


def _is_borne_out(
    own: GraphFunction,
    point: Arrays,
    loss: float,
    group: Group,
    name: str,
    ours: np.ndarray,
    error: np.ndarray,
) -> bool:
    """Whether the loss, on either side, changes more as `ours + error` says than as `ours` does."""
    margin = _MARGIN * (abs(loss) or 1)
    move = error * (margin / np.square(error, dtype=np.float64).sum())
    for sign in (1, -1):
        weights = point[group.name].copy()
        group.views(weights)[name][...] += sign * move
        rise = sign * (own({**point, group.name: weights})[0].item() - loss)
        if rise - (ours * move).sum() > margin / 2:
            return True
    return False
