"""Losses that shape a model's outputs after other outputs: its own, or a teacher's."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from ortdata._autodiff import one_hot
from ortdata._ir import ShapeError, Tensor, may_equal
from ortdata._options import check_number
from ortdata._passes import class_logits
from ortdata.losses._base import Loss, TargetUse
from ortdata.losses._targets import ANY_NUMBER, Domain, aligned

# Stands for the logarithm of 0, and stays finite over any temperature.
_NEVER = -1e30


@dataclass(frozen=True)
class InfoNCE(Loss):
    """Ranks each embedding's partner above the batch's other rows. By name: ``"info_nce"``.

    It is the cross-entropy of cosine similarities over `temperature`. The pairs come as

    - inputs of shape (rows, 2, ...) and no y. A row is a query and its passage, and any further
      items are hard negatives. The model embeds the items one by one, or a whole row at once.
      A y of shape (rows, items) may give each item an id. A query's negatives then leave out the
      query itself, and any passage that a row of the batch pairs with it;
    - an output of shape (rows, width), and a y of that shape, which holds the partners;
    - an output of shape (rows, width) and no y: rows 0 and 1 are a pair, then 2 and 3, and so on.
      Data that shuffles its rows is then refused.

    The negatives are those of one batch, so `accumulate` and several ranks are refused.

    Parameters
    ----------
    temperature : float
        A lower one puts more weight on the closest wrong partners.
    """

    temperature: float = 0.05
    _name = "info_nce"
    _target_use = TargetUse.OPTIONAL

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, above=True)

    def _values(self, prediction: Tensor, target: Tensor | None) -> tuple[Tensor, Domain]:
        rows, width = prediction.shape[0], prediction.shape[-1]
        if target is not None and prediction.rank == 2:
            partners = aligned(target, prediction, self._name).cast(prediction.dtype)
            return self._ranked(prediction, partners), ANY_NUMBER
        has_items = prediction.rank == 3 and prediction.shape[1] != 1
        if has_items and (target is None or may_equal(target.shape, prediction.shape[:2])):
            return self._within_rows(prediction, target), ANY_NUMBER
        if (
            target is None
            and prediction.rank == 2
            and not prediction.graph.guards.equal(rows % 2, 1)
        ):
            values = self._within_rows(prediction.reshape([rows // 2, 2, width]))
            return values.expand([rows // 2, 2]).reshape([rows]), ANY_NUMBER
        raise ShapeError(
            f"The model's output has shape {prediction.shape}, but InfoNCE needs (rows, width) and "
            "a y of that shape; or with no y, (rows, 2, width), or an even number of rows. Pool "
            "an encoder's tokens into one vector, as layers.MeanPool does."
        )

    def _within_rows(self, groups: Tensor, ids: Tensor | None = None) -> Tensor:
        anchors, candidates = _queries_and_candidates(groups)
        if ids is None:
            return self._ranked(anchors, candidates)
        queries, others = _queries_and_candidates(ids.assuming(groups.shape[:2]).unsqueeze(2))
        others, passages = others.transpose(1, 0), ids.slice(1, 1, 2)
        is_same_query = queries.equals(queries.transpose(1, 0)).cast(groups.dtype)
        is_paired = is_same_query @ passages.equals(others).cast(groups.dtype) > 0
        return self._ranked(anchors, candidates, is_paired.op("Or", queries.equals(others)))

    def _ranked(self, anchors: Tensor, candidates: Tensor, fits: Tensor | None = None) -> Tensor:
        """Anchor k's partner is candidate k. Any other that `fits` it is no negative."""
        scores = (_unit(anchors) / self.temperature).op("Gemm", _unit(candidates), transB=1)
        is_partner = one_hot(scores.graph.arange(scores.shape[0]).unsqueeze(1), scores, 1)
        if fits is not None:
            scores = (fits.cast(scores.dtype) > is_partner).where(_NEVER, scores)
        return -(scores.op("LogSoftmax", axis=1) * is_partner).sum(1, keepdims=True)


def _queries_and_candidates(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's first item; and all the second items, then the third, and so on."""
    others = groups.slice(1, 1, 2**62).transpose(1, 0, 2)
    candidates = others.reshape([others.shape[0] * others.shape[1], others.shape[2]])
    return groups.op("Gather", groups.graph.constant(0, np.int64), axis=1), candidates


@dataclass(frozen=True)
class KLDivergence(Loss):
    """Distils a teacher, whose logits y holds. By name: ``"kl_divergence"``.

    It is ``KL(softmax(y / T), softmax(logits / T)) * T ** 2`` at each position. For a teacher's
    probabilities, give their logarithms, of which some may be ``-inf``.

    Parameters
    ----------
    temperature : float
    axis : int
        The output's axis of classes.
    """

    temperature: float = 1.0
    _: KW_ONLY
    axis: int = -1
    _name = "kl_divergence"

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, above=True)
        check_number("axis", self.axis, -np.inf, whole=True)

    def _values(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Domain]:
        axis, rank = self.axis % max(prediction.rank, 1), prediction.rank
        if not -rank < self.axis < rank or axis == 0 or prediction.shape[axis] == 1:
            raise ShapeError(
                f"The model's output has shape {prediction.shape}, but KLDivergence needs two or "
                f"more classes along axis {self.axis}."
            )
        teacher = aligned(target, prediction, self._name).cast(prediction.dtype)
        wanted, found = (
            (logits.maximum(_NEVER) / self.temperature).op("LogSoftmax", axis=axis)
            for logits in (teacher, class_logits(prediction))
        )
        divergence = (wanted.exp() * (wanted - found)).sum(axis, keepdims=True)
        largest = float(np.finfo(prediction.dtype).max)
        reason = f"the model takes {prediction.dtype}"
        return divergence * self.temperature**2, Domain(-largest, largest, reason, ignored=-np.inf)


def _unit(x: Tensor) -> Tensor:
    return x / (x * x).sum(1, keepdims=True).maximum(1e-24).sqrt()
