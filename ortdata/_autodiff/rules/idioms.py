"""Operators that exporters decompose into several nodes, recognised as their last node is traced.

Each gets the one gradient of the whole, which takes fewer passes and keeps fewer tensors.
"""

import math

from ortdata._autodiff.rules.attention import softmax_sparing
from ortdata._autodiff.rules.decomposed_attention import unscaled
from ortdata._autodiff.rules.layer_norm import standardised
from ortdata._autodiff.rules.table import Call, lowering
from ortdata._ir import Tensor, listed


@lowering("Div")
def _quotient(call: Call) -> list[Tensor] | None:
    return _normalization(*call.inputs)


@lowering("Mul")
def _product(call: Call) -> list[Tensor] | None:
    for x, factor in (call.inputs, call.inputs[::-1]):
        inverse = factor.made_by("Reciprocal", "Div")
        is_inverse = inverse and (inverse.op == "Reciprocal" or _number(inverse.inputs[0]) == 1)
        if is_inverse and (found := _normalization(x, inverse.inputs[-1])):
            return found
    return _gelu(call)


def _normalization(x: Tensor, deviation: Tensor) -> list[Tensor] | None:
    """`x / sqrt(mean(x ** 2) + epsilon)` is an RMSNorm, and a LayerNorm if x was centred."""
    root = deviation.made_by("Sqrt")
    shifted = root and root.inputs[0].made_by("Add")
    if not shifted or x.known_shape is None or not x.is_float:
        return None
    mean_square, epsilon = shifted.inputs
    if _number(epsilon) is None or (axis := _first_averaged_axis(mean_square, x * x)) is None:
        return None
    difference = x.made_by("Sub")
    if difference and axis == _first_averaged_axis(*difference.inputs[::-1]):
        return [standardised(difference.inputs[0], axis, epsilon.scalar)]
    return [standardised(x, axis, epsilon.scalar, centre=False)]


def _first_averaged_axis(mean: Tensor, x: Tensor) -> int | None:
    """The axis from which on `mean` averages x, if that is what it does."""
    node = mean.made_by("ReduceMean")
    if not node or node.inputs[0] is not x or not node["keepdims"]:
        return None
    axes = sorted(axis % x.rank for axis in listed(node.input(1)) or ())
    return axes[0] if axes and axes == list(range(axes[0], x.rank)) else None


def _gelu(call: Call) -> list[Tensor] | None:
    """`x * (1 + erf(x / sqrt(2))) / 2` in any order, as before opset 20."""
    constant_last = sorted(call.inputs, key=lambda x: x.is_constant)
    (a, a_scale), (b, b_scale) = map(unscaled, constant_last)
    if (product := a.made_by("Mul")) and _number(b) is not None:
        (a, b), b_scale = product.inputs, b.scalar
    if not _is_close(a_scale * b_scale, 0.5):
        return None
    x = a if _is_erf_gate(b, a) else b if _is_erf_gate(a, b) else None
    return None if x is None else [x.op("Gelu")]


def _is_erf_gate(gate: Tensor, x: Tensor) -> bool:
    total = gate.made_by("Add")
    for term, one in (total.inputs, total.inputs[::-1]) if total else ():
        if (erf := term.made_by("Erf")) and _number(one) == 1:
            argument, scale = unscaled(erf.inputs[0])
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
        return [softmax_sparing(scores, axis).cast(probabilities.dtype)]
    lengths = zip(condition.shape[::-1], scores.shape[::-1], strict=False)
    widens = condition.rank > scores.rank or any(theirs == 1 != mine for mine, theirs in lengths)
    if widens or (condition.rank >= -axis and condition.shape[axis] != 1):
        return None
    return [softmax_sparing(scores, axis, condition).cast(probabilities.dtype)]


def _number(x: Tensor) -> float | None:
    return x.scalar if x.is_float and x.known_shape in ((), (1,)) else None


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)
