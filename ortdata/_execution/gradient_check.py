"""Checks for `autodiff="onnxruntime"`: that it can be used, and that its gradient is right."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ortdata._backends import serialize
from ortdata._runtime import HAS_TRAINING, Device, Session, require_training
from ortdata._step import DRAW, ENGINES, Group, Recipe, Signature, gradient_graph

Arrays = Mapping[str, np.ndarray]

# Two gradients agree to this share of the parameter's largest, or to the floor's of any.
_TOLERANCE, _FLOOR = 1e-2, 1e-4
# A probe is so long that the two gradients predict losses which differ by this share.
_GAP = 2e-4
_EMBED_UP_TO = 1024


def check_autodiff(autodiff: object) -> None:
    if not (isinstance(autodiff, str) and autodiff in ENGINES):
        raise ValueError(f"autodiff is {autodiff!r}, but must be 'ortdata' or 'onnxruntime'.")
    if autodiff == "onnxruntime":
        require_training("autodiff='onnxruntime'")


def with_available_autodiff(settings: dict[str, Any]) -> dict[str, Any]:
    """A stored trainer's settings, such that it also opens without onnxruntime-training."""
    if HAS_TRAINING or settings.get("autodiff") != "onnxruntime":
        return settings
    warnings.warn(
        "This trainer was saved with autodiff='onnxruntime', but onnxruntime-training is not "
        "installed. It goes on with autodiff='ortdata'.",
        stacklevel=3,
    )
    return settings | {"autodiff": "ortdata"}


class _Gradients:
    def __init__(
        self, recipe: Recipe, signature: Signature, device: Device, threads: int | None
    ) -> None:
        written = serialize(gradient_graph(recipe, signature).outputs, embed_up_to=_EMBED_UP_TO)
        self._session = Session(written.model.SerializeToString(), device, threads)
        self._names = [port.name for port in written.model.graph.input]
        self._constants = written.constants | {DRAW: np.zeros(())}

    def at(self, point: Arrays) -> list[np.ndarray]:
        """The loss, then each group's gradient."""
        known = self._constants | dict(point)
        return self._session.run({name: known[name] for name in self._names})


def check_gradient(
    recipe: Recipe, signature: Signature, point: Arrays, device: Device, threads: int | None
) -> None:
    """`point` holds a batch and the state.

    Finite differences in float32 are too coarse to find one wrong parameter among many. So
    ortdata's own gradient shows where to look, and they decide: at a kink, both may be right.
    """
    _, *found = _Gradients(recipe, signature, device, threads).at(point)
    own = _Gradients(replace(recipe, autodiff="ortdata"), signature, device, threads)
    loss, *expected = own.at(point)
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
    own: _Gradients,
    point: Arrays,
    loss: float,
    group: Group,
    name: str,
    ours: np.ndarray,
    error: np.ndarray,
) -> bool:
    """Whether the loss, on either side, changes more as `ours + error` says than as `ours` does."""
    gap = _GAP * (abs(loss) or 1)
    move = error * (gap / np.square(error, dtype=np.float64).sum())
    for sign in (1, -1):
        weights = point[group.name].copy()
        group.views(weights)[name][...] += sign * move
        rise = sign * (own.at({**point, group.name: weights})[0].item() - loss)
        if rise - (ours * move).sum() > gap / 2:
            return True
    return False
