"""Removes a model's last link function: from an output to the logits behind it.

A loss on the logits stays exact where the probabilities have rounded to 0 or 1.
"""

import numpy as np

from ortdata._autodiff.rules.activations import softplus
from ortdata._ir import (
    Node,
    OutputKind,
    Tensor,
    before_link,
    complement_of,
    output_kind,
    rearranges,
    recursive,
    sigmoid_input,
    softplus_input,
    varies_in_kind,
)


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


def _probabilities(x: Tensor) -> Tensor | None:
    if (kind := output_kind(x)) is not OutputKind.LOGITS:
        return x if kind is OutputKind.PROBABILITIES else _exp(x)
    if varies_in_kind(x):
        raise ValueError(
            "The model's output comes from an If, of whose branches only some end in a Sigmoid, a "
            "Softmax or their logarithm, so no one loss suits both. End the branches alike."
        )
    return None


@recursive
def _exp(x: Tensor) -> Tensor:
    """The probabilities behind log-probabilities, in the form that `_log` can undo."""
    node = x.node
    assert node is not None
    if node.op == "Log":
        return node.inputs[0]
    if node.op == "LogSoftmax":
        return node.inputs[0].op("Softmax", axis=node["axis"])
    if node.op == "Neg" and (negated := softplus_input(node.inputs[0])) is not None:
        return (-negated).op("Sigmoid")
    if _moves_floats(node):
        return _exp(node.inputs[0]).op(node.op, *node.inputs[1:], **node.attributes)
    return x.exp()


@recursive
def _log(p: Tensor, of_rest: bool) -> Tensor:
    """``log(p)`` or ``log(1 - p)``, from the logits where they can be reached."""
    node = p.node
    if node is None or not p.is_float:
        return _plain_log(p, of_rest)
    if (logits := sigmoid_input(p)) is not None:
        return -softplus(logits if of_rest else -logits).expand(p.shape)
    if (other := complement_of(p)) is not None:
        return _log(other, not of_rest).expand(p.shape)
    if _moves_floats(node):
        return _log(node.inputs[0], of_rest).op(node.op, *node.inputs[1:], **node.attributes)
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


def _moves_floats(node: Node) -> bool:
    return rearranges(node) and len(node.outputs) == 1 and node.inputs[0].is_float


def _plain_log(p: Tensor, of_rest: bool) -> Tensor:
    return (1 - p if of_rest else p).maximum(np.finfo(p.dtype).tiny).log()
