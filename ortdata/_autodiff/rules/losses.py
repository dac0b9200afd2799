"""Cross-entropy, for `losses.CrossEntropy` and for models that compute their own loss."""

import numpy as np

from ortdata._autodiff.rules.table import Call, lowering
from ortdata._ir import Tensor, local


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    axis: int,
    class_weights: Tensor | None = None,
    smoothing: float = 0.0,
) -> Tensor:
    """The loss at each position, with length 1 on the axis of classes.

    The target holds int64 indices in that shape, or probabilities in the shape of the logits.
    """
    if class_weights is None or target.is_float or smoothing > 0:
        return _cross_entropy(logits, target, axis, class_weights, smoothing)
    return _cross_entropy(logits, target, axis, None, 0) * class_weights.op("Gather", target)


@local(lambda _, __, axis, *rest: [axis])
def _cross_entropy(
    logits: Tensor, target: Tensor, axis: int, class_weights: Tensor | None, smoothing: float
) -> Tensor:
    loss, derivative = cross_entropy_with_derivative(logits, target, axis, class_weights, smoothing)
    return logits.graph.alias(loss, [logits], lambda _, grad: (derivative * grad,))


def cross_entropy_with_derivative(
    logits: Tensor, target: Tensor, axis: int, class_weights: Tensor | None, smoothing: float
) -> list[Tensor]:
    """The loss at each position, and its derivative in the logits. Neither has a gradient."""
    graph, log_probabilities = logits.graph, logits.op("LogSoftmax", axis=axis)
    wanted = target.cast(logits.dtype) if target.is_float else one_hot(target, logits, axis)
    if target.is_float or smoothing > 0:
        even = smoothing / graph.constant(logits.shape[axis], logits.dtype)
        wanted = wanted.assuming(logits.shape) * (1 - smoothing) + even
        if class_weights is not None:
            wanted = wanted * _along(class_weights, logits, axis)
        loss = (wanted * log_probabilities).sum(axis, keepdims=True) * -1
        derivative = log_probabilities.exp() * wanted.sum(axis, keepdims=True) - wanted
    else:
        loss = log_probabilities.op("GatherElements", target, axis=axis) * -1
        derivative = log_probabilities.exp() - wanted
    if target.is_float or class_weights is not None:
        return [loss, derivative]
    settings = {"axis": axis, "smoothing": smoothing}
    return graph.composite("CrossEntropy", [logits, target], settings, [loss, derivative])


def one_hot(indices: Tensor, like: Tensor, axis: int) -> Tensor:
    return indices.equals(_along(like.graph.arange(like.shape[axis]), like, axis)).cast(like.dtype)


def _along(vector: Tensor, like: Tensor, axis: int) -> Tensor:
    return vector.reshape([-1] + [1] * (like.rank - axis - 1))


@lowering("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
def _loss_operator(call: Call) -> list[Tensor]:
    (scores, labels), ignored = call.inputs[:2], call["ignore_index"]
    counted = (
        call.graph.full(labels.shape, True, bool) if ignored is None else ~labels.equals(ignored)
    )
    labels, weights = labels.masked(counted).cast(np.int64), counted.cast(scores.dtype)
    if (class_weights := call.input(2)) is not None:
        weights = weights * class_weights.op("Gather", labels)
    if call.op == "SoftmaxCrossEntropyLoss":
        losses = cross_entropy(scores, labels.unsqueeze(1), 1)
    else:
        losses = -scores.op("GatherElements", labels.unsqueeze(1), axis=1)
    # An ignored row reads class 0, which may be masked with -inf.
    losses = counted.where(losses.reshape(labels.shape), 0) * weights
    if call["reduction"] != "none":
        losses = losses.sum() if call["reduction"] == "sum" else losses.sum() / weights.sum()
    return [losses, scores.op("LogSoftmax", axis=1)]
