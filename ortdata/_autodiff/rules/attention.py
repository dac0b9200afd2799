"""Dot-product attention as one node, and in standard operators."""

from typing import NamedTuple

import numpy as np

from ortdata._autodiff.rules.activations import softmax_gradient
from ortdata._autodiff.rules.composite import differentiable
from ortdata._ir import Dim, Tensor, listed


class AttentionSettings(NamedTuple):
    scale: float = 1.0
    # With a cap, a score is `cap * tanh(scale * q @ k)`.
    cap: float = 0.0
    # Whether a query that is masked throughout gives zeros, and not NaN.
    spares_masked_rows: bool = False
    # Dropout keeps a share where the product of its two words is greater, and scales it.
    threshold: int = 0
    kept_scale: float = 1.0


class ScoreTables(NamedTuple):
    """What attention looks up for each query and key. Each broadcasts to the scores."""

    bias: Tensor | None = None
    # A factor of the scores. It is 0 where the bias replaces them, and else 1.
    gate: Tensor | None = None
    # Dropout's random words. The first are the same for all keys.
    query_words: Tensor | None = None
    key_words: Tensor | None = None

    @property
    def by_kernel(self) -> list[int]:
        """The places of the inputs whose gradients the kernel gives: the bias, q, k and v."""
        return [0, 1, 2] if self.bias is None else [3, 0, 1, 2]


def attention(
    q: Tensor, k: Tensor, v: Tensor, tables: ScoreTables, settings: AttentionSettings
) -> Tensor:
    """q, k and v are (..., heads, steps, depth). Neighbouring heads may share keys and values."""

    def expand(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor | None) -> list[Tensor]:
        return [attended(q, k, v, ScoreTables(*tables), settings)]

    inputs, attributes = [q, k, v, *tables], settings._asdict()
    return differentiable(
        "DotProductAttention", inputs, attributes, expand, by_kernel=tables.by_kernel
    )[0]


def attended(
    q: Tensor, k: Tensor, v: Tensor, tables: ScoreTables, settings: AttentionSettings
) -> Tensor:
    """Attention in standard operators."""
    k, v = (repeated(x, q.shape[-3]) for x in (k, v))
    scores = q @ k.swap_last_axes() * settings.scale
    shape = scores.shape
    if settings.cap:
        scores = scores.op("Tanh") * settings.cap
    if tables.gate is not None:
        scores = (scores * tables.gate).assuming(shape)
    if tables.bias is not None:
        scores = (scores + tables.bias).assuming(shape)
    spares = settings.spares_masked_rows
    shares = softmax_sparing(scores, -1) if spares else scores.op("Softmax", axis=-1)
    if tables.query_words is not None:
        keep = tables.query_words * tables.key_words > settings.threshold
        shares = (shares * (keep.cast(q.dtype) * settings.kept_scale)).assuming(shape)
    return shares @ v


def repeated(x: Tensor, heads: Dim) -> Tensor:
    """Each head of keys or values, once for each head of queries that shares it."""
    *rows, groups, steps, depth = x.shape
    if groups == heads:
        return x
    spread = x.unsqueeze(x.rank - 2).expand([*rows, groups, heads // groups, steps, depth])
    return spread.reshape([*rows, heads, steps, depth])


def softmax_sparing(scores: Tensor, axis: int, is_masked: Tensor | None = None) -> Tensor:
    """A softmax that is zero, and not NaN, in the rows that are masked: by default, all -inf."""
    is_default = is_masked is None or _finds_hidden_rows(is_masked, scores, axis)
    if is_masked is None:
        is_masked = scores.reduce("ReduceMax", axis, keepdims=True).equals(-np.inf)
    finite = scores.op("Clip", np.finfo(scores.dtype).min)
    value = finite.op("Softmax", axis=axis).masked(~is_masked).assuming(scores.shape)
    name = "SparingSoftmax" if is_default else "MaskedSoftmax"
    return scores.graph.composite(
        name, [scores], {"axis": axis}, [value], lambda _, g: (softmax_gradient(g, value, axis),)
    )[0]


def _finds_hidden_rows(condition: Tensor, scores: Tensor, axis: int) -> bool:
    """Whether it tests the scores' mask for rows of -inf, as the standard's Attention does."""
    test, total = condition.made_by("Equal"), scores.made_by("Add")
    if not (test and total and test.inputs[1].scalar == -np.inf and axis == -1):
        return False
    largest = test.inputs[0].made_by("ReduceMax")
    if not largest or not any(largest.inputs[0] is x for x in total.inputs):
        return False
    return bool(largest["keepdims"]) and listed(largest.input(1)) in ([-1], [condition.rank - 1])
