"""The losses of regression and of classification."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar

import numpy as np

from ortdata._autodiff import cross_entropy, one_hot, softplus
from ortdata._ir import Shape, ShapeError, Tensor, before_link, may_equal
from ortdata._options import check_number
from ortdata._passes import binary_logits, class_logits
from ortdata.losses._base import Loss, Target
from ortdata.losses._targets import ANY_NUMBER, Domain, aligned, class_axis, class_indices


@dataclass(frozen=True)
class _Elementwise(Loss):
    _domain: ClassVar[Domain] = ANY_NUMBER

    def _values(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Domain]:
        target = aligned(target, prediction, self._name).cast(prediction.dtype)
        return self._elements(prediction, target), self._domain

    def _elements(self, prediction: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class SquaredError(_Elementwise):
    """``(prediction - y) ** 2``, as PyTorch's ``mse_loss``. By name: ``"squared_error"``."""

    _name = "squared_error"

    def _elements(self, prediction: Tensor, target: Tensor) -> Tensor:
        return (prediction - target) ** 2


@dataclass(frozen=True)
class AbsoluteError(_Elementwise):
    """``abs(prediction - y)``. By name: ``"absolute_error"``."""

    _name = "absolute_error"

    def _elements(self, prediction: Tensor, target: Tensor) -> Tensor:
        return abs(prediction - target)


@dataclass(frozen=True)
class Huber(_Elementwise):
    """Half the squared error up to an error of `delta`, and linear beyond. By name: ``"huber"``.

    Parameters
    ----------
    delta : float
        In the units of y.
    """

    delta: float = 1.0
    _name = "huber"

    def __post_init__(self) -> None:
        check_number("delta", self.delta, above=True)

    def _elements(self, prediction: Tensor, target: Tensor) -> Tensor:
        error = prediction - target
        # Held constant, the clipped error is exactly the gradient.
        clipped = error.minimum(self.delta).maximum(-self.delta).detach()
        return clipped * (error - clipped * 0.5)


@dataclass(frozen=True)
class Quantile(_Elementwise):
    """The pinball loss, which is least at that quantile of y. By name: ``"quantile"``.

    Parameters
    ----------
    quantile : float
        Between 0 and 1. At 0.5 the loss is half the absolute error.
    """

    quantile: float = 0.5
    _name = "quantile"

    def __post_init__(self) -> None:
        check_number("quantile", self.quantile, 0, 1, above=True, below=True)

    def _elements(self, prediction: Tensor, target: Tensor) -> Tensor:
        error = prediction - target
        return error * ((error > 0).cast(error.dtype) - self.quantile)


@dataclass(frozen=True)
class Poisson(_Elementwise):
    """``exp(z) - y * z``, for counts. By name: ``"poisson"``.

    The model gives the logarithm ``z`` of the rate, or ends in Exp.
    """

    _name = "poisson"
    _domain = Domain(0, np.inf, "loss='poisson' needs counts, which are not negative")

    def _elements(self, prediction: Tensor, target: Tensor) -> Tensor:
        log_rate = before_link(prediction, "Exp")
        log_rate = prediction if log_rate is None else log_rate
        return log_rate.exp() - target * log_rate


@dataclass(frozen=True)
class BinaryCrossEntropy(_Elementwise):
    """The log loss of independent yes-or-no outputs. By name: ``"binary_cross_entropy"``.

    The model gives logits, probabilities or their logarithms. y holds labels or probabilities.
    """

    _name = "binary_cross_entropy"
    _domain = Domain(0, 1, "loss='binary_cross_entropy' needs targets from 0 to 1")

    def _elements(self, prediction: Tensor, target: Tensor) -> Tensor:
        logits = binary_logits(prediction)
        return logits.graph.alias(
            softplus(logits) - target * logits,
            [logits],
            lambda _, grad: ((logits.op("Sigmoid") - target) * grad,),
        )


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """The log loss of one class among several. By name: ``"cross_entropy"``.

    The model gives logits, probabilities or their logarithms. y holds class indices, or
    probabilities in the output's shape.

    Parameters
    ----------
    class_weight : sequence of float, optional
        A factor for each class's term. It does not enter the mean's denominator.
    label_smoothing : float
        The share of each target that is spread evenly over all classes.
    axis : int, optional
        The output's axis of classes. Needed only where the shapes leave it open.
    ignore_index : int, optional
        The label of positions that do not count, such as -100 for padding. The loss is then the
        mean over the others, also across batches, accumulation and ranks.
    """

    _: KW_ONLY
    class_weight: Sequence[float] | None = None
    label_smoothing: float = 0.0
    axis: int | None = None
    ignore_index: int | None = None
    _name = "cross_entropy"

    def __post_init__(self) -> None:
        check_number("label_smoothing", self.label_smoothing, 0, 1)
        if self.ignore_index is not None:
            check_number("ignore_index", self.ignore_index, -np.inf, whole=True)
        if self.class_weight is not None:
            if np.ndim(self.class_weight) != 1:
                raise ValueError("class_weight must be a sequence with a number for each class.")
            for weight in self.class_weight:
                check_number("A class weight", weight)
            object.__setattr__(self, "class_weight", tuple(map(float, self.class_weight)))

    @property
    def _ignored(self) -> int | None:
        return self.ignore_index

    def _values(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Domain]:
        logits, axis = class_logits(prediction), self._axis(prediction, target)
        indices, domain = class_indices(target, prediction, axis, self._name)
        if self.ignore_index is None:
            return self._log_loss(logits, target, indices, axis), domain
        if indices is None:
            raise ValueError("ignore_index needs class indices in y, but y holds probabilities.")
        counts = ~indices.equals(self.ignore_index)
        values = self._log_loss(logits, target, indices.masked(counts), axis)
        return counts.where(values, 0), replace(domain, ignored=self.ignore_index)

    def _log_loss(
        self, logits: Tensor, target: Tensor, indices: Tensor | None, axis: int
    ) -> Tensor:
        weights, classes = None, logits.shape[axis]
        if self.class_weight is not None:
            if len(self.class_weight) != classes:
                raise ValueError(
                    f"class_weight has {len(self.class_weight)} numbers, but the model gives "
                    f"{classes} classes."
                )
            weights = logits.graph.constant(self.class_weight, logits.dtype)
        wanted = target.cast(logits.dtype) if indices is None else indices
        return cross_entropy(logits, wanted, axis, weights, self.label_smoothing)

    def _usual_target(self, prediction: Tensor) -> tuple[np.dtype, Shape]:
        axis = self._axis(prediction, None)
        return np.dtype(np.int64), (*prediction.shape[:axis], *prediction.shape[axis + 1 :])

    def _axis(self, prediction: Tensor, target: Tensor | None) -> int:
        link = prediction.made_by("Softmax", "LogSoftmax")
        return class_axis(prediction, target, link["axis"] if link else self.axis, self._name)


@dataclass(frozen=True)
class NextToken(Loss):
    """A language model's cross-entropy, in predicting each next token. By name: ``"next_token"``.

    The model gives scores of shape (rows, tokens, vocabulary). y lines up with the input, as
    transformers' ``labels`` do: the scores at one position are held against the label of the next.

    Parameters
    ----------
    ignore_index : int
        The label of tokens that do not count, such as padding and a prompt. The loss is the mean
        over the others, also across batches, accumulation and ranks.
    """

    ignore_index: int = -100
    _name = "next_token"

    def __post_init__(self) -> None:
        check_number("ignore_index", self.ignore_index, -np.inf, whole=True)

    @property
    def _ignored(self) -> int:
        return self.ignore_index

    def _labels(self, target: Target) -> Target:
        if isinstance(target, np.ndarray):
            following = target[..., 1:].astype(np.int64)
            widths = [(0, 0)] * (target.ndim - 1) + [(0, 1)]
            return np.pad(following, widths, constant_values=self.ignore_index)
        following = target.cast(np.int64).slice(-1, 1, 2**62)
        last = target.graph.full([*target.shape[:-1], 1], self.ignore_index, np.int64)
        return target.graph.concat([following, last], -1).assuming(target.shape)

    def _values(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Domain]:
        if prediction.rank != 3 or not may_equal(target.shape, prediction.shape[:2]):
            raise ShapeError(
                f"y has shape {target.shape} and the model's output {prediction.shape}, but "
                "loss='next_token' needs (rows, tokens) and (rows, tokens, vocabulary)."
            )
        return CrossEntropy(axis=2, ignore_index=self.ignore_index)._values(prediction, target)

    def _usual_target(self, prediction: Tensor) -> tuple[np.dtype, Shape]:
        return np.dtype(np.int64), prediction.shape[:2]


@dataclass(frozen=True)
class Hinge(Loss):
    """The loss of a support vector machine. By name: ``"hinge"``.

    Where y has the output's shape, 1 marks a positive and 0 or -1 a negative. Where y holds
    class indices, it is PyTorch's ``multi_margin_loss``.

    Parameters
    ----------
    margin : float
        How far on the right side a score must be to cost nothing.
    """

    margin: float = 1.0
    _name = "hinge"

    def __post_init__(self) -> None:
        check_number("margin", self.margin)

    def _values(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Domain]:
        if _scores_classes(prediction) and target.shape[1:] in ((), (1,)):
            indices, domain = class_indices(target, prediction, 1, self._name)
            assert indices is not None
            is_right = one_hot(indices, prediction, 1)
            lead = (prediction * is_right).sum(1, keepdims=True) - prediction
            return (self.margin - lead).op("Relu") * (1 - is_right), domain
        is_positive = aligned(target, prediction, self._name).cast(prediction.dtype) > 0
        sign = is_positive.cast(prediction.dtype) * 2 - 1
        domain = Domain(-1, 1, "loss='hinge' needs labels of 1, and 0 or -1", whole=True)
        return (self.margin - sign * prediction).op("Relu"), domain

    def _usual_target(self, prediction: Tensor) -> tuple[np.dtype, Shape]:
        if _scores_classes(prediction):
            return np.dtype(np.int64), prediction.shape[:1]
        return super()._usual_target(prediction)


def _scores_classes(prediction: Tensor) -> bool:
    return prediction.rank == 2 and prediction.shape[1] != 1
