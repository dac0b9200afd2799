"""Finds the logits behind a model that ends in probabilities, however the ending is spelt."""

import numpy as np

from ortdata._autodiff import softplus
from ortdata._builder import ALIAS, Body, Node, Tensor

# These give elements of their first input, in some arrangement.
_MOVES = frozenset(
    {"Cast", "Expand", "Gather", "GatherElements", "Reshape", "Slice", "Squeeze", "Transpose"}
    | {"Unsqueeze"}
)
# These leave probabilities probabilities.
_KEEP = _MOVES | {"Abs", "AveragePool", "Clip", "LpNormalization", "ReduceMax", "ReduceMean"}
_KEEP |= {"Resize", "Split"}
_COMBINE = frozenset({"Add", "Concat", "Max", "Mean", "Min", "Mul", "Sum"})


def class_logits(prediction: Tensor) -> Tensor:
    """Scores whose softmax is proportional to these probabilities. Other values are scores."""
    if link := prediction.made_by("Softmax", "LogSoftmax"):
        return link.inputs[0]
    return _log(prediction, False) if is_probability(prediction) else prediction


def binary_logits(prediction: Tensor) -> Tensor:
    """Scores whose sigmoid is these probabilities. Other values are scores."""
    if not is_probability(prediction):
        return prediction
    return _log(prediction, False) - _log(prediction, True)


def is_probability(x: Tensor) -> bool:
    node = x.node
    if node is None:
        return False
    first = node.input(0)
    match node.op:
        case "Softmax" | "Sigmoid":
            return True
        case "Exp":
            return first is not None and first.made_by("LogSoftmax") is not None
        case "Sub":
            return _complement_of(x) is not None
        case "Reciprocal":
            return _negated_logit(node) is not None
        case "Div":
            return _is_share(*node.inputs)
        case "Scan" if isinstance(body := node["body"], Body):
            return is_probability(body.outputs[node.outputs.index(x)])
    if node.op in _COMBINE:
        parts = [part for part in node.inputs if not _is_fraction(part)]
        return bool(parts) and all(map(is_probability, parts))
    passes_on = node.op in _KEEP or (node.op == ALIAS and node.forward is first)
    return passes_on and first is not None and is_probability(first)


def _is_fraction(x: Tensor) -> bool:
    if (cast := x.made_by("Cast")) is not None:
        return cast.inputs[0].dtype == bool
    return x.scalar is not None and 0 <= x.scalar <= 1


def _is_share(part: Tensor, whole: Tensor) -> bool:
    total = whole.made_by("ReduceSum")
    if part.made_by("Exp") and total and total.inputs[0] is part:
        return True
    return is_probability(part) and (whole.scalar is None or whole.scalar >= 1)


def _is_one(x: Tensor) -> bool:
    return x.value is not None and x.is_constant and bool((x.value == 1).all())


def _complement_of(x: Tensor) -> Tensor | None:
    """``p``, if this is ``1 - p``."""
    node = x.made_by("Sub")
    if node and _is_one(node.inputs[0]) and is_probability(node.inputs[1]):
        return node.inputs[1]
    return None


def _negated_logit(reciprocal: Node) -> Tensor | None:
    """``u``, if this is ``1 / (exp(u) + 1)``."""
    total = reciprocal.inputs[0].made_by("Add")
    for power, one in (total.inputs, total.inputs[::-1]) if total else ():
        if power.made_by("Exp") and _is_one(one):
            return power.node.inputs[0]
    return None


def _log(p: Tensor, of_rest: bool) -> Tensor:
    """``log(p)`` or ``log(1 - p)``, from the logits where they can be reached."""
    node = p.node
    if node is None or not p.is_float:
        return _plain_log(p, of_rest)
    first = node.input(0)
    if node.op == "Sigmoid":
        return -softplus(node.inputs[0] if of_rest else -node.inputs[0])
    if node.op == "Reciprocal" and (negated := _negated_logit(node)) is not None:
        return -softplus(-negated if of_rest else negated)
    if (other := _complement_of(p)) is not None:
        return _log(other, not of_rest).expand(p.shape)
    if node.op in _MOVES and first is not None and first.is_float:
        return _log(first, of_rest).op(node.op, *node.inputs[1:], **node.attributes)
    if node.op == "Concat":
        return p.graph.concat([_log(part, of_rest) for part in node.inputs], node["axis"])
    if node.op == "Softmax" and not of_rest:
        return node.inputs[0].op("LogSoftmax", axis=node["axis"])
    if node.op == "Exp" and not of_rest:
        return node.inputs[0]
    if node.op == "Div" and not of_rest:
        return _log(node.inputs[0], False) - _plain_log(node.inputs[1], False)
    return _plain_log(p, of_rest)


def _plain_log(p: Tensor, of_rest: bool) -> Tensor:
    return (1 - p if of_rest else p).maximum(np.finfo(p.dtype).tiny).log()
