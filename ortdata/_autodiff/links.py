"""Tells what a model outputs, however its ending is spelt, and finds the logits behind that.

The losses, the estimators and the exported heads all ask here, so they cannot disagree.
"""

from collections.abc import Callable
from enum import Enum

import numpy as np

from ortdata._autodiff.rules.activations import softplus
from ortdata._ir import ALIAS, Body, Node, Tensor, unaliased

# These give elements of their first input, in some arrangement.
_MOVES = frozenset(
    {"Cast", "Expand", "Gather", "GatherElements", "Reshape", "Slice", "Squeeze", "Transpose"}
    | {"Unsqueeze"}
)
# These leave probabilities probabilities.
_KEEP = frozenset(
    {"Abs", "AveragePool", "Clip", "MaxPool", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd"}
    | {"Relu", "Resize"}
)
_COMBINE = frozenset({"Add", "Concat", "Max", "Mean", "Min", "Mul", "Sum"})
# The second gives zeros for a row that is all masked.
_SOFTMAXES = ("Softmax", "SparingSoftmax")
_RANGES = {
    **dict.fromkeys(("Erf", "Softsign", "Tanh"), (-1.0, 1.0)),
    **dict.fromkeys(("Abs", "Exp", "Relu", "Sqrt"), (0.0, np.inf)),
    "Atan": (-np.pi / 2, np.pi / 2),
}


class OutputKind(Enum):
    # Any values that are not known to be one of the other two.
    LOGITS = "logits"
    PROBABILITIES = "probabilities"
    LOG_PROBABILITIES = "log-probabilities"


def output_kind(x: Tensor) -> OutputKind:
    if _is_probability(x):
        return OutputKind.PROBABILITIES
    return OutputKind.LOG_PROBABILITIES if _is_log_probability(x) else OutputKind.LOGITS


def class_logits(prediction: Tensor) -> Tensor:
    """Scores whose softmax is the prediction's probabilities, scaled to a sum of 1."""
    if link := prediction.made_by("Softmax", "LogSoftmax"):
        return link.inputs[0]
    p = _probabilities(prediction)
    return prediction if p is None else _log(p, False)


def binary_logits(prediction: Tensor) -> Tensor:
    """Scores whose sigmoid is the prediction's probabilities."""
    if (logits := before_link(prediction, "Sigmoid")) is not None:
        return logits
    p = _probabilities(prediction)
    return prediction if p is None else _log(p, False) - _log(p, True)


def before_link(prediction: Tensor, op: str) -> Tensor | None:
    """The input of this element-wise operator, if the model ends in it."""
    if link := prediction.made_by(op):
        return link.inputs[0]
    moved = prediction.made_by("Reshape", "Squeeze", "Cast")
    if moved and (inner := before_link(moved.inputs[0], op)) is not None:
        return inner.reshape(prediction.shape).cast(prediction.dtype)
    return None


def is_squashed(x: Tensor) -> bool:
    """Whether x is a bounded function that is stretched over 0 to 1, as a probit link is."""
    low, high = _bounds(x)
    return abs(low) < 1e-3 and abs(high - 1) < 1e-3


def _probabilities(x: Tensor) -> Tensor | None:
    kind = output_kind(x)
    return None if kind is OutputKind.LOGITS else x if kind is OutputKind.PROBABILITIES else _exp(x)


def _is_probability(x: Tensor) -> bool:
    # Not by recursion: a residual network is as deep as it has blocks, and its paths are many more.
    pending, seen = [x], {x}

    def assume(part: Tensor) -> bool:
        if part not in seen:
            seen.add(part)
            pending.append(part)
        return True

    while pending:
        if not _gives_probability(pending.pop(), assume):
            return False
    return True


def _gives_probability(x: Tensor, assume: Callable[[Tensor], bool]) -> bool:
    """Whether x is a probability, if each tensor that is passed to `assume` is one."""
    node = x.node
    if node is None:
        return False
    if node.op in (*_SOFTMAXES, "Sigmoid", "HardSigmoid") or _sigmoid_input(x) is not None:
        return True
    if is_squashed(x):
        return True
    match node.op:
        case "Gemm" | "MatMul" if len(node.inputs) == 2:
            return _is_mixture(node, assume)
        case "ReduceSum":
            return _is_mixture(node.inputs[0].made_by("Mul"), assume)
        case "Exp":
            return _is_log_probability(node.inputs[0])
        case "Clip" if all(_is_fraction(node.input(end)) for end in (1, 2)):
            return True
        case "Where" if _holds_only_at_infinity(node.inputs[0]):
            return assume(node.inputs[2])
        case "Div":
            part, whole = node.inputs
            is_scaled_down = whole.scalar is None or whole.scalar >= 1
            return _is_share(part, whole) or (is_scaled_down and assume(part))
        case "LpNormalization":
            return (node["p"] == 1 and _is_never_negative(node.inputs[0])) or assume(node.inputs[0])
        case "Mul" if any(_is_share(a, _inverse(b)) for a, b in _both_orders(node)):
            return True
    if _complement_of(x) is not None:
        return True
    if node.op in _COMBINE or node.op == "Where":
        parts = [part for part in node.inputs[node.op == "Where" :] if not _is_fraction(part)]
        return bool(parts) and all(map(assume, parts))
    return assume(node.inputs[0]) if node.op in _KEEP else _passes_on(x, assume)


def _is_log_probability(x: Tensor) -> bool:
    node = x.node
    if node is None:
        return False
    match node.op:
        case "LogSoftmax":
            return True
        case "Log":
            return _is_probability(node.inputs[0])
        case "Neg":
            return _softplus_input(node.inputs[0]) is not None
        case "Sub":
            return _is_log_sum_exp(node.inputs[1], node.inputs[0])
        case "Concat":
            return all(map(_is_log_probability, node.inputs))
    return _passes_on(x, _is_log_probability)


def _passes_on(x: Tensor, holds: Callable[[Tensor], bool]) -> bool:
    """Whether x only rearranges a tensor of which this holds."""
    node = x.node
    assert node is not None
    if node.op == "Scan" and isinstance(body := node["body"], Body):
        return holds(body.outputs[node.outputs.index(x)])
    if choice := unaliased(x).made_by("If"):
        place, bodies = choice.outputs.index(unaliased(x)), choice.attributes.values()
        return all(isinstance(body, Body) and holds(body.outputs[place]) for body in bodies)
    first = node.input(0)
    moves = node.op in _MOVES or node.op == "Split" or (node.op == ALIAS and node.forward is first)
    return moves and first is not None and holds(first)


def _is_mixture(terms: Node | None, assume: Callable[[Tensor], bool]) -> bool:
    """Whether a product weighs probabilities by a softmax, as gates and attention do."""
    return any(_is_softmax(gate) and assume(part) for gate, part in _both_orders(terms))


def _holds_only_at_infinity(condition: Tensor) -> bool:
    """As in `nan_to_num`, whose huge replacements no probability gets."""
    node = condition.made_by("IsInf", "And", "Cast")
    return bool(node and (node.op == "IsInf" or any(map(_holds_only_at_infinity, node.inputs))))


def _is_softmax(x: Tensor) -> bool:
    return x.node is not None and (x.node.op in _SOFTMAXES or _passes_on(x, _is_softmax))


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
    if _softplus_input(x) is not None:
        return 0.0, np.inf
    return _RANGES.get(x.node.op if x.node else "", (-np.inf, np.inf))


def _both_orders(node: Node | None) -> list[list[Tensor]]:
    return [node.inputs, node.inputs[::-1]] if node else []


def _is_fraction(x: Tensor | None) -> bool:
    if x is not None and (cast := x.made_by("Cast")) is not None:
        return cast.inputs[0].dtype == bool
    return x is not None and x.scalar is not None and 0 <= x.scalar <= 1


def _is_all(x: Tensor, number: float) -> bool:
    x = expanded.inputs[0] if (expanded := x.made_by("Expand")) else x
    return x.value is not None and x.is_constant and bool((x.value == number).all())


def _other_operand(x: Tensor | None, op: str, number: float) -> Tensor | None:
    """``u``, if this is ``u + number`` or ``u * number``."""
    node = None if x is None else x.made_by(op)
    return next((a for a, b in _both_orders(node) if _is_all(b, number)), None)


def _input_of(x: Tensor | None, op: str) -> Tensor | None:
    return node.inputs[0] if x is not None and (node := x.made_by(op)) else None


def _inverse(x: Tensor) -> Tensor | None:
    return _input_of(x, "Reciprocal")


def _softplus_input(x: Tensor) -> Tensor | None:
    u = None if x.node is None else x.node.input(0)
    # Not `is_float`: Softplus takes no bfloat16.
    if u is None or not np.issubdtype(u.dtype, np.floating):
        return None
    return u if unaliased(softplus(u)) is unaliased(x) else None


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


def _complement_of(x: Tensor) -> Tensor | None:
    """``p``, if this is ``1 - p``."""
    node = x.made_by("Sub")
    if node and _is_all(node.inputs[0], 1):
        p: Tensor | None = node.inputs[1]
    else:
        p = _input_of(_other_operand(x, "Add", 1), "Neg")
    return p if p is not None and _is_probability(p) else None


def _sigmoid_input(x: Tensor) -> Tensor | None:
    """``z``, if this is its sigmoid, in one operator or spelt with Exp or Tanh."""
    if link := x.made_by("Sigmoid"):
        return link.inputs[0]
    if (negated := _input_of(_other_operand(_inverse(x), "Add", 1), "Exp")) is not None:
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


def _exp(x: Tensor) -> Tensor:
    """The probabilities behind log-probabilities, in the form that `_log` can undo."""
    node = x.node
    assert node is not None
    if node.op == "Log":
        return node.inputs[0]
    if node.op == "LogSoftmax":
        return node.inputs[0].op("Softmax", axis=node["axis"])
    if node.op == "Neg" and (negated := _softplus_input(node.inputs[0])) is not None:
        return (-negated).op("Sigmoid")
    if node.op in _MOVES:
        return _exp(node.inputs[0]).op(node.op, *node.inputs[1:], **node.attributes)
    return x.exp()


def _log(p: Tensor, of_rest: bool) -> Tensor:
    """``log(p)`` or ``log(1 - p)``, from the logits where they can be reached."""
    node = p.node
    if node is None or not p.is_float:
        return _plain_log(p, of_rest)
    first = node.input(0)
    if (logits := _sigmoid_input(p)) is not None:
        return -softplus(logits if of_rest else -logits).expand(p.shape)
    if (other := _complement_of(p)) is not None:
        return _log(other, not of_rest).expand(p.shape)
    if node.op in _MOVES and first is not None and first.is_float:
        return _log(first, of_rest).op(node.op, *node.inputs[1:], **node.attributes)
    if node.op == "Concat":
        return p.graph.concat([_log(part, of_rest) for part in node.inputs], node["axis"])
    if node.op == "Softmax" and (not of_rest or p.shape[node["axis"]] == 2):
        logs = node.inputs[0].op("LogSoftmax", axis=node["axis"])
        return logs.op("Gather", [1, 0], axis=node["axis"]) if of_rest else logs
    if node.op == "Exp" and not of_rest:
        return node.inputs[0]
    if node.op == "Div" and not of_rest and (node.inputs[1].scalar or 0) >= 0:
        return _log(node.inputs[0], False) - _plain_log(node.inputs[1], False)
    return _plain_log(p, of_rest)


def _plain_log(p: Tensor, of_rest: bool) -> Tensor:
    return (1 - p if of_rest else p).maximum(np.finfo(p.dtype).tiny).log()
