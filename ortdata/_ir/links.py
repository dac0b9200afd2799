"""Tells whether a tensor holds probabilities, however the model's ending is decomposed.

The losses, the estimators and the exported heads all ask here, so they cannot disagree.
"""

from enum import Enum

import numpy as np

from ortdata._ir.operators import Kind
from ortdata._ir.recursion import recursive
from ortdata._ir.subgraphs import Body
from ortdata._ir.tensor import Node, Tensor
from ortdata._ir.walk import operands


class OutputKind(Enum):
    # Any values that are not known to be one of the other two.
    LOGITS = "logits"
    PROBABILITIES = "probabilities"
    LOG_PROBABILITIES = "log-probabilities"


def output_kind(x: Tensor) -> OutputKind:
    if _is_probability(x):
        return OutputKind.PROBABILITIES
    return OutputKind.LOG_PROBABILITIES if _is_log_probability(x) else OutputKind.LOGITS


@recursive
def varies_in_kind(x: Tensor) -> bool:
    """Whether x's kind depends on the branch that an If takes."""
    origins = _origins(x)
    return len(set(map(output_kind, origins))) > 1 or any(map(varies_in_kind, origins))


def before_link(prediction: Tensor, op: str) -> Tensor | None:
    """The input of this element-wise operator, if the model ends in it."""
    x = prediction
    while (node := x.node) and (node.operator.kind is Kind.RESHAPE or node.operator.converts):
        x = node.inputs[0]
    logits = _input_of(x, op)
    if logits is None or x is prediction:
        return logits
    return logits.reshape(prediction.shape).cast(prediction.dtype)


def is_squashed(x: Tensor) -> bool:
    """Whether x is a bounded function that is stretched over 0 to 1, as a probit link is."""
    low, high = _bounds(x)
    return abs(low) < 1e-3 and abs(high - 1) < 1e-3


def rearranges(node: Node) -> bool:
    """Whether the node gives elements of its first input."""
    return node.operator.kind in Kind.VIEW | Kind.SELECTION or node.operator.converts


def _origins(x: Tensor) -> list[Tensor]:
    """The tensors of which x only copies elements: one, or one for each branch of an If."""
    if (node := x.node) is None:
        return []
    if node.forward is not None:
        # An input of a branch knows the tensor that it stands for.
        return [node.attributes.get("outside", node.forward)]
    # A Loop's body gives its condition first.
    place = node.outputs.index(x) + (node.op == "Loop")
    ends = [body.outputs[place] for body in node.attributes.values() if isinstance(body, Body)]
    return node.inputs[:1] if rearranges(node) else [y for y in ends if not _is_fraction(y)]


@recursive
def _is_probability(x: Tensor) -> bool:
    if (node := x.node) is None:
        return False
    if _is_link(x) or _is_softmax(x) or is_squashed(x) or sigmoid_input(x) is not None:
        return True
    match node.op:
        case "Gemm" | "MatMul" if len(node.inputs) == 2:
            return _is_mixture(node)
        case "ReduceSum":
            return _is_mixture(node.inputs[0].made_by("Mul"))
        case "Exp":
            return _is_log_probability(node.inputs[0])
        case "Clip" if all(_is_fraction(node.input(end)) for end in (1, 2)):
            return True
        case "Div":
            part, whole = node.inputs
            is_scaled_down = whole.scalar is None or whole.scalar >= 1
            return _is_share(part, whole) or (is_scaled_down and _is_probability(part))
        case "LpNormalization" if node["p"] == 1 and _is_never_negative(node.inputs[0]):
            return True
        case "Mul" if any(_is_share(a, _input_of(b, "Reciprocal")) for a, b in _both_orders(node)):
            return True
        case "Add" | "Sub" if complement_of(x) is not None:
            return True
        case "Where" if _holds_only_at_infinity(node.inputs[0]):
            parts = node.inputs[2:]
        case "Abs" | "Clip" | "LpNormalization" | "ReduceProd" | "Resize":
            parts = node.inputs[:1]
        case op if op in ("Add", "Concat", "Mul", "Sum") or _stays_between(node):
            parts = [part for part in operands(node) if part.is_float and not _is_fraction(part)]
        case _:
            parts = _origins(x)
    return bool(parts) and all(map(_is_probability, parts))


def _stays_between(node: Node) -> bool:
    return node.operator.picks or node.operator.averages


@recursive
def _is_log_probability(x: Tensor) -> bool:
    if (node := x.node) is None:
        return False
    match node.op:
        case "LogSoftmax":
            return True
        case "Log":
            return _is_probability(node.inputs[0])
        case "Neg":
            return softplus_input(node.inputs[0]) is not None
        case "Sub":
            return _is_log_sum_exp(node.inputs[1], node.inputs[0])
    parts = node.inputs if node.op == "Concat" else _origins(x)
    return bool(parts) and all(map(_is_log_probability, parts))


@recursive
def _is_softmax(x: Tensor) -> bool:
    # The second gives zeros for a row that is all masked.
    if x.made_by("Softmax", "SparingSoftmax"):
        return True
    return bool(origins := _origins(x)) and all(map(_is_softmax, origins))


def _is_mixture(terms: Node | None) -> bool:
    """Whether a matmul weighs probabilities by a softmax, as gates and attention do."""
    return any(_is_softmax(gate) and _is_probability(part) for gate, part in _both_orders(terms))


@recursive
def _holds_only_at_infinity(condition: Tensor) -> bool:
    """As in `nan_to_num`, whose huge replacements no probability gets."""
    node = condition.made_by("IsInf", "And", "Cast")
    return bool(node and (node.op == "IsInf" or any(map(_holds_only_at_infinity, node.inputs))))


def _bounds(x: Tensor) -> tuple[float, float]:
    """The range of x's last function, after any arithmetic with numbers."""
    scale, shift = 1.0, 0.0
    while node := x.made_by("Add", "Sub", "Mul", "Div"):
        a, b = node.inputs
        x, number = (a, b.scalar) if b.scalar is not None else (b, a.scalar)
        if not number or (node.op == "Div" and x is b):
            return -np.inf, np.inf
        if node.op in ("Mul", "Div"):
            scale *= number if node.op == "Mul" else 1 / number
        elif node.op == "Sub" and x is b:
            scale, shift = -scale, shift + scale * number
        else:
            shift += scale * (number if node.op == "Add" else -number)
    low, high = sorted(scale * end + shift for end in _range(x))
    return low, high


def _range(x: Tensor) -> tuple[float, float]:
    if clip := x.made_by("Clip"):
        low, high = (None if end is None else end.scalar for end in map(clip.input, (1, 2)))
        return -np.inf if low is None else low, np.inf if high is None else high
    if elu := x.made_by("Elu"):
        return -elu["alpha"], np.inf
    if softplus_input(x) is not None:
        return 0.0, np.inf
    return x.node.operator.bounds if x.node and not _is_link(x) else (-np.inf, np.inf)


def _is_link(x: Tensor) -> bool:
    return x.node is not None and x.node.operator.bounds == (0, 1)


def _both_orders(node: Node | None) -> list[list[Tensor]]:
    return [node.inputs, node.inputs[::-1]] if node else []


def _is_fraction(x: Tensor | None) -> bool:
    """Whether x is a mask, or a number from 0 to 1."""
    if x is not None and (node := x.made_by("Cast", "Expand")):
        x = node.inputs[0]
    return x is not None and (x.dtype == bool or (x.scalar is not None and 0 <= x.scalar <= 1))


def _is_all(x: Tensor, number: float) -> bool:
    x = expanded.inputs[0] if (expanded := x.made_by("Expand")) else x
    return x.value is not None and x.is_constant and bool((x.value == number).all())


def _other_operand(x: Tensor | None, op: str, number: float) -> Tensor | None:
    """``u``, if this is ``u + number`` or ``u * number``."""
    node = None if x is None else x.made_by(op)
    return next((a for a, b in _both_orders(node) if _is_all(b, number)), None)


def _input_of(x: Tensor | None, op: str) -> Tensor | None:
    return node.inputs[0] if x is not None and (node := x.made_by(op)) else None


def softplus_input(x: Tensor) -> Tensor | None:
    """``u``, if this is its softplus, which in float64 is ``relu(u) + log(...)``."""
    if x.node is None or (value := x.node.forward) is None:
        return None
    total = value.made_by("Add")
    u = _input_of(total.inputs[0], "Relu") if total else _input_of(value, "Softplus")
    return u if u is x.node.input(0) else None


def _is_never_negative(x: Tensor) -> bool:
    if _bounds(x)[0] >= 0:
        return True
    square = x.made_by("Mul")
    return bool(square and square.inputs[0] is square.inputs[1]) or _is_probability(x)


def _reduction(x: Tensor | None, *ops: str) -> Tensor | None:
    """What x reduces. It may have got its axes back since, or an epsilon."""
    floors = ("Add", "Clip", "Max")
    while x is not None and (node := x.made_by("Reshape", "Unsqueeze", "Expand", *floors)):
        x = node.inputs[0] if node.op not in floors or _is_fraction(node.input(1)) else None
    return node.inputs[0] if x is not None and (node := x.made_by(*ops)) else None


def _is_share(part: Tensor, whole: Tensor | None) -> bool:
    return _reduction(whole, "ReduceSum", "ReduceL1") is part and _is_never_negative(part)


def _is_log_sum_exp(total: Tensor, x: Tensor) -> bool:
    if _reduction(total, "ReduceLogSumExp") is x:
        return True
    sums = [_reduction(total, "ReduceLogSum"), _reduction(_reduction(total, "Log"), "ReduceSum")]
    return any(_input_of(powers, "Exp") is x for powers in sums)


def complement_of(x: Tensor) -> Tensor | None:
    """``p``, if this is ``1 - p``."""
    node = x.made_by("Sub")
    if node and _is_all(node.inputs[0], 1):
        p: Tensor | None = node.inputs[1]
    else:
        p = _input_of(_other_operand(x, "Add", 1), "Neg")
    return p if p is not None and _is_probability(p) else None


def sigmoid_input(x: Tensor) -> Tensor | None:
    """``z``, if this is its sigmoid, in one operator or decomposed with Exp or Tanh."""
    if link := x.made_by("Sigmoid"):
        return link.inputs[0]
    denominator = _input_of(x, "Reciprocal")
    if (negated := _input_of(_other_operand(denominator, "Add", 1), "Exp")) is not None:
        return -negated
    quotient = x.made_by("Div")
    if quotient and _other_operand(quotient.inputs[1], "Add", 1) is quotient.inputs[0]:
        return _input_of(quotient.inputs[0], "Exp")
    is_halved = quotient and _is_all(quotient.inputs[1], 2)
    doubled = quotient.inputs[0] if quotient and is_halved else _other_operand(x, "Mul", 0.5)
    for tanh in (
        _other_operand(doubled, "Add", 1),
        _other_operand(_other_operand(x, "Add", 0.5), "Mul", 0.5),
    ):
        if (half := _input_of(tanh, "Tanh")) is not None:
            return half * 2
    return None
