"""Element-wise arithmetic and selection."""

import math
from collections.abc import Callable
from functools import reduce

from ortdata._autodiff.rules.reductions import one_for_zero
from ortdata._autodiff.rules.table import Call, Gradients, lowering, rule
from ortdata._ir import Node, Tensor

# The derivative, from the input and the output.
_DERIVATIVES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Abs": lambda x, y: x.op("Sign"),
    "Acos": lambda x, y: -1 / (1 - x * x).sqrt(),
    "Acosh": lambda x, y: 1 / (x * x - 1).sqrt(),
    "Asin": lambda x, y: 1 / (1 - x * x).sqrt(),
    "Asinh": lambda x, y: 1 / (x * x + 1).sqrt(),
    "Atan": lambda x, y: 1 / (1 + x * x),
    "Atanh": lambda x, y: 1 / (1 - x * x),
    "Cos": lambda x, y: -x.op("Sin"),
    "Cosh": lambda x, y: x.op("Sinh"),
    "Erf": lambda x, y: (-(x * x)).exp() * (2 / math.sqrt(math.pi)),
    "Exp": lambda x, y: y,
    "Reciprocal": lambda x, y: -(y * y),
    "Sin": lambda x, y: x.op("Cos"),
    "Sinh": lambda x, y: x.op("Cosh"),
    # At 0 it is taken to be 0, like that of PyTorch's norms, which exporters write with Sqrt.
    "Sqrt": lambda x, y: (0.5 / one_for_zero(y)).masked(y > 0),
    "Tan": lambda x, y: 1 + y * y,
}


@rule(*_DERIVATIVES)
def _by_derivative(node: Node, grad: Tensor) -> Gradients:
    return (grad * _DERIVATIVES[node.op](node.inputs[0], node.output),)


@rule("Ceil", "Floor", "Round", "Sign")
def _piecewise_constant(node: Node, grad: Tensor) -> Gradients:
    return ()


@rule("Log")
def _log(node: Node, grad: Tensor) -> Gradients:
    return (grad / node.inputs[0],)


@rule("Neg")
def _neg(node: Node, grad: Tensor) -> Gradients:
    return (grad * -1,)


@rule("Cast")
def _cast(node: Node, grad: Tensor) -> Gradients:
    return (grad.cast(node.inputs[0].dtype),)


@rule("Add", "Sum", broadcasts=True)
def _add(node: Node, grad: Tensor) -> Gradients:
    return [grad] * len(node.inputs)


@rule("Mean", broadcasts=True)
def _mean(node: Node, grad: Tensor) -> Gradients:
    return [grad * (1 / len(node.inputs))] * len(node.inputs)


@rule("Sub", broadcasts=True)
def _sub(node: Node, grad: Tensor) -> Gradients:
    return grad, grad * -1


@rule("Mul", broadcasts=True)
def _mul(node: Node, grad: Tensor) -> Gradients:
    a, b = node.inputs
    return (grad * 2 * a,) if a is b else (grad * b, grad * a)


@rule("Div", broadcasts=True)
def _div(node: Node, grad: Tensor) -> Gradients:
    _, denominator = node.inputs
    scaled = grad / denominator
    return scaled, -scaled * node.output


@rule("Mod", broadcasts=True)
def _mod(node: Node, grad: Tensor) -> Gradients:
    dividend, divisor = node.inputs
    return grad, grad * ((node.output - dividend) / divisor).op("Round")


@rule("Pow", broadcasts=True)
def _pow(node: Node, grad: Tensor) -> Gradients:
    base, power = node.inputs
    if not base.is_float:
        return None, (grad * node.output * base.cast(grad.dtype).log()).cast(power.dtype)
    exponent = power.cast(base.dtype)
    by_base = grad * exponent * base ** (exponent - 1)
    if exponent.scalar is None or exponent.scalar < 1:
        # A root's derivative at 0 is taken to be 0, as Sqrt's is.
        by_base = (base.equals(0) & (exponent < 1)).where(0, by_base)
    return by_base, (grad * node.output * one_for_zero(base).log()).cast(power.dtype)


@lowering("Atan")
def _angle(call: Call) -> list[Tensor] | None:
    """Exporters write atan2 as `atan(y / x)`, whose quotient has no derivative where x is 0."""
    if not (quotient := call.inputs[0].made_by("Div")) or quotient.output.known_shape is None:
        return None
    y, x = (each.expand(quotient.output.shape) for each in quotient.inputs)

    def backward(_: Node, grad: Tensor) -> Gradients:
        scaled = grad / one_for_zero(x * x + y * y)
        return scaled * x, -scaled * y

    return [call.graph.alias(quotient.output.op("Atan"), [y, x], backward)]


@rule("Max", "Min", broadcasts=True)
def _extreme(node: Node, grad: Tensor) -> Gradients:
    # Inputs that tie share the gradient, as in PyTorch.
    chosen = [x.equals(node.output).cast(grad.dtype) for x in node.inputs]
    share = grad / reduce(Tensor.__add__, chosen)
    return [share * mask for mask in chosen]


@rule("Clip")
def _clip(node: Node, grad: Tensor) -> Gradients:
    x, low, high = (node.input(index) for index in range(3))
    inside = node.output.equals(x)
    at_high = None if high is None else ~inside & node.output.equals(high)
    at_low = None if low is None else ~inside if at_high is None else ~inside & ~at_high
    return [None if mask is None else grad.masked(mask) for mask in (inside, at_low, at_high)]


@rule("Where", broadcasts=True)
def _where(node: Node, grad: Tensor) -> Gradients:
    condition = node.inputs[0]
    # Not a multiplication by a mask: Where is how models keep an infinity out of a result.
    return None, condition.where(grad, 0), condition.where(0, grad)
