"""Finds the positions whose rows have started alike, so that their values are computed once."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from ortdata._ir import Tensor, larger
from ortdata._passes.compaction.attention import Attention

# A row is compared with so many of the first, or memory would grow with the square of the batch.
_MOST_SOURCES = 16


def first_alike(mask: Tensor, inputs: Sequence[Tensor], attentions: Sequence[Attention]) -> Tensor:
    """For each position, the first that is sure to have the same values.

    `inputs` has, by position, all that can differ between rows. Two positions of one step are alike
    if the same ones are needed up to there, with equal inputs, and these attend alike and causally.
    """
    graph, rows, steps = mask.graph, attentions[0].rows, attentions[0].steps
    needed = mask.reshape([rows, steps])
    is_plain = reduce(Tensor.__and__, (_attends_plainly(each, needed) for each in attentions))
    sources = graph.arange(rows + _MOST_SOURCES - larger(rows, _MOST_SOURCES))

    def paired(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.unsqueeze(1), x.op("Gather", sources).unsqueeze(0)

    agree = Tensor.__and__(*paired(is_plain))
    for x in inputs:
        values = x.reshape([rows, steps, x.size // mask.size])
        agree &= _all(Tensor.equals(*paired(values)), 3)
    mine, theirs = paired(needed)
    differs = (mine & theirs & ~agree).op("Or", mine.op("Xor", theirs))
    is_alike = differs.cast(np.int64).op("CumSum", graph.constant(2, np.int64)).equals(0)
    own, other = graph.arange(rows).reshape([rows, 1, 1]), sources.unsqueeze(1)
    first = is_alike.where(other, own).reduce("ReduceMin", 1).minimum(own.squeeze(2))
    return (first * steps + graph.arange(steps)).reshape([mask.size])


def _attends_plainly(attention: Attention, needed: Tensor) -> Tensor:
    """Whether each query sees no later key, and of the needed ones just what any row's sees."""
    mask, steps = attention.mask, needed.graph.arange(attention.steps)
    common = mask.reduce("ReduceMax", 0, keepdims=True)
    is_seen = attention.visible(mask)
    is_usual = mask.equals(common) & (steps <= steps.unsqueeze(1))
    is_missed = attention.visible(common) & needed.unsqueeze(1, 2)
    is_wrong = (is_seen & ~is_usual).op("Or", ~is_seen & is_missed)
    return _all(~is_wrong, [1, 3])


def _all(x: Tensor, axes: int | list[int]) -> Tensor:
    return (~x).cast(np.float32).sum(axes).equals(0)
