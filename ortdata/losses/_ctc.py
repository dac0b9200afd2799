"""Connectionist temporal classification, by the forward-backward algorithm."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ortdata._autodiff import one_hot
from ortdata._ir import Shape, ShapeError, Tensor, Tensors, length_of, scan
from ortdata._options import check_number
from ortdata._passes import class_logits
from ortdata.losses._base import Loss
from ortdata.losses._targets import Domain

_PADDING = -100
# Stands for the logarithm of 0, and stays finite under subtraction.
_NEVER = -1e30


@dataclass(frozen=True)
class CTC(Loss):
    """The loss of a sequence of labels under any alignment, as PyTorch's. By name: ``"ctc"``.

    The model gives logits of shape (rows, steps, classes). y has shape (rows, labels), and is
    padded at the end with -100. Each row's loss is divided by its number of labels.

    Parameters
    ----------
    blank : int
        The class that stands for no label.
    """

    blank: int = 0
    _name = "ctc"
    _if_infinite = "CTC is infinite for a row with more labels, and repeats, than it has steps."

    def __post_init__(self) -> None:
        check_number("blank", self.blank, whole=True)

    def _values(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Domain]:
        domain = self._domain(prediction, target)
        logits, labels = class_logits(prediction), target.cast(np.int64)
        log_probabilities = logits.op("LogSoftmax", axis=2)
        is_label = ~labels.equals(_PADDING)
        lengths = is_label.cast(np.int64).sum(1, keepdims=True)
        states = _with_blanks(is_label.where(labels, self.blank), self.blank)
        at_each_step = states.unsqueeze(1).expand([*logits.shape[:2], states.shape[1]])
        emitted = log_probabilities.op("GatherElements", at_each_step, axis=2).maximum(_NEVER)
        forward, backward = _path_sums(emitted.transpose(1, 0, 2), states, lengths)
        # Each step's sum over the states is the likelihood, and its own is the most exact divisor.
        joint = (forward + backward).transpose(1, 0, 2)
        log_likelihood = _log_sum(joint.slice(1, 0, 1), 2).reshape([logits.shape[0], 1, 1])
        loss = (log_likelihood > _NEVER / 2).where(-log_likelihood, np.inf)
        posterior = joint.op("Softmax", axis=2) @ one_hot(states.unsqueeze(2), logits, 2)
        derivative = log_probabilities.exp() - posterior.assuming(logits.shape)
        loss = logits.graph.alias(loss, [logits], lambda _, grad: (derivative * grad,))
        return loss / lengths.maximum(1).unsqueeze(2).cast(loss.dtype), domain

    def _usual_target(self, prediction: Tensor) -> tuple[np.dtype, Shape]:
        return np.dtype(np.int64), (prediction.shape[0], length_of("target", 1))

    def _domain(self, prediction: Tensor, target: Tensor) -> Domain:
        if prediction.rank != 3 or target.rank != 2 or target.shape[1] == 0:
            raise ShapeError(
                f"The model's output has shape {prediction.shape} and y has shape {target.shape}, "
                "but CTC needs (rows, steps, classes) and (rows, labels)."
            )
        classes = prediction.shape[2]
        highest = classes - 1 if isinstance(classes, int) else np.inf
        if self.blank > highest:
            raise ValueError(f"blank is {self.blank}, but the model gives {classes} classes.")
        reason = f"CTC needs labels from 0 to {highest}, padded with {_PADDING}"
        fault = partial(_misplaced, self.blank)
        return Domain(0, highest, reason, whole=True, ignored=_PADDING, fault=fault)


def _misplaced(blank: int, labels: np.ndarray) -> str | None:
    is_padding = labels == _PADDING
    for wrong, found in (
        (labels == blank, f"the blank, {blank},"),
        (is_padding[:, :-1] & ~is_padding[:, 1:], "a label after padding"),
    ):
        if wrong.any():
            row = wrong.any(axis=1).argmax()
            return f"holds {found} in row {row}, but CTC takes only labels, then {_PADDING}"
    return None


def _with_blanks(labels: Tensor, blank: int) -> Tensor:
    """The class of each state: a blank before each label, and one after the last."""
    graph, (rows, count) = labels.graph, labels.shape
    pairs = graph.concat([graph.full([rows, count, 1], blank, np.int64), labels.unsqueeze(2)], 2)
    return graph.concat(
        [pairs.reshape([rows, count * 2]), graph.full([rows, 1], blank, np.int64)], 1
    )


def _path_sums(emitted: Tensor, states: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probability of all paths up to and with each step and state, and of all after it."""
    graph, dtype = emitted.graph, emitted.dtype
    place = graph.arange(states.shape[1]).assuming(states.shape[1:])

    def log_of(condition: Tensor) -> Tensor:
        return ((~condition).cast(dtype) * _NEVER).expand(states.shape).assuming(states.shape)

    # A path may jump over a blank, but not one between two equal labels.
    jump = log_of(~states.equals(_shifted(states, 2, -1)) & place.op("Mod", 2).equals(1))

    def onward(carried: Tensors, step: Tensors) -> tuple[Tensors, Tensors]:
        (x,), (now,) = carried, step
        x = _log_add(x, _shifted(x, 1, _NEVER), _shifted(x, 2, _NEVER) + jump)
        return [x := x + now.assuming(x.shape)], [x]

    def back(carried: Tensors, step: Tensors) -> tuple[Tensors, Tensors]:
        x = carried[0] + step[0].assuming(carried[0].shape)
        return [_log_add(x, _shifted(x, -1, _NEVER), _shifted(x + jump, -2, _NEVER))], carried

    last = log_of(place.equals(lengths * 2).op("Or", place.equals(lengths * 2 - 1)))
    (forward,) = scan(onward, [log_of(place.equals(0))], [emitted])[1]
    (backward,) = scan(back, [last], [emitted], reverse=True)[1]
    return forward, backward


def _shifted(x: Tensor, by: int, fill: float) -> Tensor:
    """Each state's value at the state that is so many later."""
    # Not Pad, which CUDA lacks for integers.
    filling = x.graph.full([x.shape[0], abs(by)], fill, x.dtype)
    padded = x.graph.concat([filling, x] if by > 0 else [x, filling], 1)
    return (padded.slice(1, 0, -by) if by > 0 else padded.slice(1, -by, 2**62)).assuming(x.shape)


def _log_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    top = a.maximum(b).maximum(c)
    return top + ((a - top).exp() + (b - top).exp() + (c - top).exp()).log()


def _log_sum(x: Tensor, axis: int) -> Tensor:
    top = x.reduce("ReduceMax", axis, keepdims=True)
    return top + (x - top).exp().sum(axis, keepdims=True).log()
