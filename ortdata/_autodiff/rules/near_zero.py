"""Log1p and Expm1, which the runtimes lack, without losing what is near zero to rounding."""

from ortdata._autodiff.rules.table import Call, lowering
from ortdata._ir import Tensor


@lowering("Log1p")
def _log1p(call: Call) -> list[Tensor]:
    x = call.inputs[0]
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    value = rounded.log() + (abs(x) < 0.5).where(lost, 0)
    return [x.graph.alias(value, [x], lambda _, grad: (grad / rounded,))]


@lowering("Expm1")
def _expm1(call: Call) -> list[Tensor]:
    x = call.inputs[0]
    power = x.exp()
    value = (abs(x) < 0.5).where((x * 0.5).op("Tanh") * (power + 1), power - 1)
    return [x.graph.alias(value, [x], lambda _, grad: (grad * power,))]
