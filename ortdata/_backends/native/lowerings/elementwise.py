"""Element-wise operators, in the operations of a chain. Truth values are 0 and 1 there."""

from functools import partial, reduce

import numpy as np

from ortdata._backends.native.expressions import Expression, apply, apply_for_several
from ortdata._backends.native.table import (
    ALL_TYPES,
    BFLOAT16,
    FLOATS,
    INTEGERS,
    decomposition,
    formula,
)
from ortdata._ir import Node, Tensor

_AS_THEY_ARE = {
    FLOATS: "Sqrt Sign Exp Log Sin Cos Erf Tanh Sigmoid Softplus Relu RoundToBfloat16",
    ALL_TYPES: "Add Sub Mul Neg Abs Equal Greater GreaterOrEqual Where",
    INTEGERS: "BitwiseAnd BitwiseOr BitwiseXor",
}


def _same(node: Node, *terms: Expression) -> Expression:
    return apply(node.op, *terms)


for _types, _ops in _AS_THEY_ARE.items():
    for _op in _ops.split():
        formula(_op, _same, types=_types)


def _is_float_or_shift(node: Node) -> bool:
    divisor = node.inputs[1].scalar
    return node.output.is_float or (
        divisor is not None and divisor > 0 and divisor.bit_count() == 1
    )


def _divide(node: Node, a: Expression, b: Expression) -> Expression:
    if node.output.is_float:
        return a / b
    return apply("DivByPowerOfTwo", a, node.inputs[1].scalar.bit_length() - 1)


def _cast(node: Node, x: Expression) -> Expression:
    if node.output.dtype == BFLOAT16:
        return apply("RoundToBfloat16", x)
    # Any other conversion happens as the chain loads its input.
    return 1 - apply("Equal", x, 0) if node.output.dtype == bool else x


def _power(node: Node, base: Expression, exponent: Expression) -> Expression:
    match node.inputs[1].scalar:
        case 0.5:
            return apply("Sqrt", base)
        case -1:
            return apply("Div", 1, base)
        case 2 | 3 | 4 as count:
            return reduce(Expression.__mul__, [base] * int(count))
    return apply("Pow", base, exponent)


def _clip(
    _: object,
    x: Expression,
    low: Expression | float | None = None,
    high: Expression | float | None = None,
) -> Expression:
    x = x if low is None else apply("Max", x, low)
    return x if high is None else apply("Min", x, high)


def _if_positive(x: Expression, above: Expression, below: Expression) -> Expression:
    return apply("Where", apply("Greater", x, 0), above, below)


def _elu(node: Node, x: Expression) -> Expression:
    result = _if_positive(x, x, (apply("Exp", x) - 1) * node["alpha"])
    return result * node["gamma"] if node.op == "Selu" else result


def _gelu(node: Node, x: Expression) -> Expression:
    name = "GeluTanh" if node["approximate"] == "tanh" else "Gelu"
    return apply(f"{name}Derivative" if node.op == "GeluDerivative" else name, x)


def _extreme(node: Node, *terms: Expression) -> Expression:
    return reduce(partial(apply, node.op), terms)


formula("Div", _divide, types=ALL_TYPES, when=_is_float_or_shift)
formula("Cast", _cast, types=ALL_TYPES)
formula("Max", _extreme, types=ALL_TYPES)
formula("Min", _extreme, types=ALL_TYPES)
formula("Clip", _clip, types=ALL_TYPES)
formula("Less", lambda _, a, b: apply("Greater", b, a), types=ALL_TYPES)
formula("LessOrEqual", lambda _, a, b: apply("GreaterOrEqual", b, a), types=ALL_TYPES)
formula("Not", lambda _, x: 1 - x)
formula("And", lambda _, a, b: a * b)
formula("Or", lambda _, a, b: apply("Max", a, b))
formula("Xor", lambda _, a, b: 1 - apply("Equal", a, b))
formula("IsNaN", lambda _, x: 1 - apply("Equal", x, x))
formula("Sum", lambda _, *terms: reduce(Expression.__add__, terms))
formula("Mean", lambda _, *terms: reduce(Expression.__add__, terms) / len(terms))
formula("Reciprocal", lambda _, x: apply("Div", 1, x))
formula("Pow", _power)
formula("LeakyRelu", lambda node, x: _if_positive(x, x, x * node["alpha"]))
formula("PRelu", lambda _, x, slope: _if_positive(x, x, x * slope))
formula("Elu", _elu)
formula("Selu", _elu)
formula("HardSigmoid", lambda node, x: _clip(node, x * node["alpha"] + node["beta"], 0, 1))
formula("HardSwish", lambda node, x: x * _clip(node, x * (1 / 6) + 0.5, 0, 1))
formula("Softsign", lambda _, x: x / (apply("Abs", x) + 1))
formula("Gelu", _gelu)
formula("GeluDerivative", _gelu)
formula("Adam", lambda _, *terms: apply_for_several("Adam", 3, *terms))
formula("Store", lambda _, *terms: list(terms))


@decomposition("Cast")
def _round_trip_through_bfloat16(node: Node) -> list[Tensor] | None:
    narrowing = node.inputs[0].made_by("Cast")
    if narrowing and narrowing.output.dtype.name == "bfloat16":
        x = narrowing.inputs[0]
        if x.dtype == node.output.dtype == np.float32 and x.known_shape == node.output.shape:
            return x.graph.composite("RoundToBfloat16", [x], {}, [(x.dtype, x.shape)])
    return None
