"""Fits a target to a prediction, for the losses."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ortdata._ir import Shape, ShapeError, Tensor, may_equal, product


@dataclass(frozen=True)
class Domain:
    """The values that an array may hold, and a clause that tells the user why."""

    low: float
    high: float
    reason: str
    whole: bool = False
    # One more value that is allowed: the label of padding, or the logarithm of 0.
    ignored: float | None = None
    # Says what else is wrong with an array, if anything is.
    fault: Callable[[np.ndarray], str | None] | None = None


ANY_NUMBER = Domain(-np.inf, np.inf, "")


def without_trailing_ones(shape: Shape) -> Shape:
    while len(shape) > 1 and shape[-1] == 1:
        shape = shape[:-1]
    return shape


def aligned(target: Tensor, prediction: Tensor, loss: str) -> Tensor:
    """The target in the prediction's shape. A vector and a column count as the same."""
    if not _fits(target.shape, prediction.shape):
        is_labels = without_trailing_ones(target.shape) == target.shape[:1]
        hint = " For class labels, use loss='cross_entropy'." if is_labels else ""
        raise ShapeError(
            f"y has shape {without_trailing_ones(target.shape)}, but the model's output has shape "
            f"{prediction.shape} and loss={loss!r} needs them equal.{hint}"
        )
    return _reshaped(target, prediction.shape)


def class_axis(prediction: Tensor, target: Tensor | None, stated: int | None, loss: str) -> int:
    if prediction.rank < 2 or all(dim == 1 for dim in prediction.shape[1:]):
        raise ShapeError(
            f"The model's output has shape {prediction.shape}, but loss={loss!r} needs a score "
            "for each of two or more classes. For one score, use loss='binary_cross_entropy'."
        )
    if stated is not None:
        if not -prediction.rank < stated < prediction.rank or stated == 0:
            raise ShapeError(f"axis is {stated}, but the output has shape {prediction.shape}.")
        return stated % prediction.rank
    usual = sorted({1, prediction.rank - 1})
    certain = [axis for axis in usual if isinstance(prediction.shape[axis], int)] or usual
    fitting = [
        axis for axis in certain if target is None or _holds_indices(target, prediction, axis)
    ] or certain
    if len(fitting) > 1:
        raise ShapeError(
            f"The model's output has shape {prediction.shape}, and y's shape does not show which "
            "axis holds the classes. Use losses.CrossEntropy(axis=...)."
        )
    return fitting[0]


def class_indices(
    target: Tensor, prediction: Tensor, axis: int, loss: str
) -> tuple[Tensor | None, Domain]:
    """The indices, with length 1 on the class axis, or None if the target holds probabilities."""
    classes = prediction.shape[axis]
    if _holds_indices(target, prediction, axis):
        highest = classes - 1 if isinstance(classes, int) else np.inf
        reason = f"the model gives {classes} classes, so labels are integers from 0 to {highest}"
        shape = (*prediction.shape[:axis], 1, *prediction.shape[axis + 1 :])
        return _reshaped(target.cast(np.int64), shape), Domain(0, highest, reason, whole=True)
    if may_equal(target.shape, prediction.shape):
        return None, Domain(0, 1, "a y of the output's shape holds probabilities, from 0 to 1")
    raise ShapeError(
        f"y has shape {without_trailing_ones(target.shape)}, but the model's output has shape "
        f"{prediction.shape} and loss={loss!r} needs class indices of that shape less axis {axis}, "
        "or probabilities of that shape."
    )


def _holds_indices(target: Tensor, prediction: Tensor, axis: int) -> bool:
    before, after = prediction.shape[:axis], prediction.shape[axis + 1 :]
    return _fits(target.shape, (*before, *after)) or target.shape == (*before, 1, *after)


def _fits(shape: Shape, wanted: Shape) -> bool:
    return may_equal(shape, wanted) or may_equal(*map(without_trailing_ones, (shape, wanted)))


def _reshaped(target: Tensor, shape: Shape) -> Tensor:
    if [dim for dim in target.shape if dim != 1] == [dim for dim in shape if dim != 1]:
        return target.reshape(shape)
    if target.graph.guards.differ(target.size, product(shape)):
        raise ShapeError(f"y has shape {target.shape}, which does not fit {shape}.")
    # Lengths that may differ are stated, so that the runtime refuses and does not broadcast.
    return target.graph.add_node("Reshape", [target, target.graph.ints(shape)], {}, [shape])[0]
