"""Operators that exporters spell out in several nodes, recognised as their last node is traced.

Each gets the one gradient of the whole, which takes fewer passes and keeps fewer tensors.
"""

import math

import numpy as np

from ortdata._autodiff.rules.activations import gelu, softmax_gradient
from ortdata._autodiff.rules.layer_norm import standardised
from ortdata._autodiff.rules.table import Call, lowering
from ortdata._builder import Tensor, listed


@lowering("Div")
def _layer_normalization(call: Call) -> list[Tensor] | None:
    """`(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon)`, as before opset 17."""
    centred, deviation = call.inputs
    difference, root = centred.made_by("Sub"), deviation.made_by("Sqrt")
    shifted = root and root.inputs[0].made_by("Add")
    if not difference or not shifted or centred.known_shape is None:
        return None
    (x, mean), (variance, epsilon) = difference.inputs, shifted.inputs
    axis = _first_averaged_axis(mean, x)
    if axis is None or axis != _first_averaged_axis(variance, centred * centred):
        return None
    return None if _number(epsilon) is None else [standardised(x, axis, epsilon.scalar)]


def _first_averaged_axis(mean: Tensor, x: Tensor) -> int | None:
    """The axis from which on `mean` averages x, if that is what it does."""
    node = mean.made_by("ReduceMean")
    if not node or node.inputs[0] is not x or not node["keepdims"]:
        return None
    axes = sorted(axis % x.rank for axis in listed(node.input(1)) or ())
    return axes[0] if axes and axes == list(range(axes[0], x.rank)) else None


@lowering("Mul")
def _gelu(call: Call) -> list[Tensor] | None:
    """`x * (1 + erf(x / sqrt(2))) / 2` in any order, as before opset 20."""
    constant_last = sorted(call.inputs, key=lambda x: x.is_constant)
    (a, a_scale), (b, b_scale) = map(_unscaled, constant_last)
    if (product := a.made_by("Mul")) and _number(b) is not None:
        (a, b), b_scale = product.inputs, b.scalar
    if not _is_close(a_scale * b_scale, 0.5):
        return None
    x = a if _is_erf_gate(b, a) else b if _is_erf_gate(a, b) else None
    return None if x is None else [gelu(x, call.mode)]


def _is_erf_gate(gate: Tensor, x: Tensor) -> bool:
    total = gate.made_by("Add")
    for term, one in (total.inputs, total.inputs[::-1]) if total else ():
        if (erf := term.made_by("Erf")) and _number(one) == 1:
            argument, scale = _unscaled(erf.inputs[0])
            return argument is x and _is_close(scale, math.sqrt(0.5))
    return False


@lowering("Where")
def _masked_softmax(call: Call) -> list[Tensor] | None:
    """A Softmax whose NaN rows, where all is masked, are set to zero: attention does this.

    Taken node by node, the gradient of such a row would be NaN, and with it every weight's.
    """
    condition, zero, probabilities = call.inputs
    # The softmax may have a precision of its own.
    cast = probabilities.made_by("Cast")
    softmax = (cast.inputs[0] if cast else probabilities).made_by("Softmax")
    if (
        not softmax
        or _number(zero) != 0
        or None in (condition.known_shape, probabilities.known_shape)
    ):
        return None
    scores, axis = softmax.inputs[0], softmax["axis"] % probabilities.rank - probabilities.rank
    if (test := condition.made_by("IsNaN")) and test.inputs[0] is probabilities:
        condition = scores.reduce("ReduceMax", axis, keepdims=True).equals(-np.inf)
    elif condition.rank >= -axis and condition.shape[axis] != 1:
        return None
    finite = scores.op("Clip", np.finfo(scores.dtype).min)
    value = finite.op("Softmax", axis=axis).masked(~condition)
    if value.rank != scores.rank or any(
        mine == 1 != theirs for mine, theirs in zip(scores.shape, value.shape, strict=True)
    ):
        return None
    value = value.assuming(scores.shape)
    safe = call.graph.alias(value, [scores], lambda _, g: (softmax_gradient(g, value, axis),))
    return [safe.cast(probabilities.dtype)]


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    """x as another tensor times a number."""
    node = x.made_by("Mul", "Div")
    if not node or not (factor := _number(node.inputs[1])):
        return x, 1.0
    return node.inputs[0], factor if node.op == "Mul" else 1 / factor


def _number(x: Tensor) -> float | None:
    return x.scalar if x.is_float and x.known_shape in ((), (1,)) else None


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)
