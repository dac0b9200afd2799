"""The standard's two loss operators, for models that compute their own loss."""

from ortdata._autodiff.rules.table import Call, lowering
from ortdata._ir import Tensor


@lowering("SoftmaxCrossEntropyLoss")
def _softmax_cross_entropy(call: Call) -> list[Tensor]:
    log_probabilities = call.inputs[0].op("LogSoftmax", axis=1)
    return [_negative_log_likelihood(call, log_probabilities), log_probabilities]


@lowering("NegativeLogLikelihoodLoss")
def _given_log_probabilities(call: Call) -> list[Tensor]:
    return [_negative_log_likelihood(call, call.inputs[0])]


def _negative_log_likelihood(call: Call, log_probabilities: Tensor) -> Tensor:
    labels, class_weights, ignored = call.inputs[1], call.input(2), call["ignore_index"]
    counted = (
        call.graph.full(labels.shape, True, bool) if ignored is None else ~labels.equals(ignored)
    )
    labels = labels.masked(counted)
    weights = counted.cast(log_probabilities.dtype)
    if class_weights is not None:
        weights = weights * class_weights.op("Gather", labels)
    picked = log_probabilities.op("GatherElements", labels.unsqueeze(1), axis=1)
    # An ignored row reads class 0, which may be masked with -inf.
    losses = counted.where(picked.reshape(labels.shape), 0) * -weights
    if call["reduction"] == "none":
        return losses
    return losses.sum() if call["reduction"] == "sum" else losses.sum() / weights.sum()
