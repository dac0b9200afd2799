"""Dot-product attention, recognised in the nodes that exporters decompose it into."""

import numpy as np

from ortdata._autodiff.rules.activations import softmax_gradient
from ortdata._autodiff.rules.composite import differentiable
from ortdata._autodiff.rules.table import Call, lowering
from ortdata._ir import Tensor, may_equal


def softmax_sparing(scores: Tensor, axis: int, is_masked: Tensor | None = None) -> Tensor:
    """A softmax that is zero, and not NaN, in the rows that are masked: by default, all -inf."""
    name = "SparingSoftmax" if is_masked is None else "MaskedSoftmax"
    if is_masked is None:
        is_masked = scores.reduce("ReduceMax", axis, keepdims=True).equals(-np.inf)
    finite = scores.op("Clip", np.finfo(scores.dtype).min)
    value = finite.op("Softmax", axis=axis).masked(~is_masked).assuming(scores.shape)
    return scores.graph.composite(
        name, [scores], {"axis": axis}, [value], lambda _, g: (softmax_gradient(g, value, axis),)
    )[0]


@lowering("MatMul")
def _attention(call: Call) -> list[Tensor] | None:
    """`softmax(q @ k * scale + bias) @ v`, where k is already transposed."""
    shares, v = call.inputs
    softmax = shares.made_by("Softmax", "SparingSoftmax")
    if not softmax or shares.known_shape is None or softmax["axis"] not in (-1, shares.rank - 1):
        return None
    total = softmax.inputs[0].made_by("Add")
    for scores, bias in (
        (total.inputs, total.inputs[::-1]) if total else [(softmax.inputs[0], None)]
    ):
        scores, scale = unscaled(scores)
        if (matmul := scores.made_by("MatMul")) and _is_batched_alike(shares, *matmul.inputs, v):
            (q, q_scale), (k, k_scale) = map(unscaled, matmul.inputs)
            if may_equal(scores.shape, shares.shape):
                return _attend(q, k, v, bias, scale * q_scale * k_scale, softmax.op != "Softmax")
    return None


def attended(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, spares: bool
) -> Tensor:
    """Attention in standard operators."""
    scores = q @ k * scale
    scores = scores if bias is None else (scores + bias).assuming(scores.shape)
    return (softmax_sparing(scores, -1) if spares else scores.op("Softmax", axis=-1)) @ v


def _attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, spares: bool
) -> list[Tensor]:
    def expand(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> list[Tensor]:
        return [attended(q, k, v, bias, scale, spares)]

    settings = {"scale": scale, "spares_masked_rows": spares}
    return differentiable(
        "DotProductAttention", [q, k, v, bias], settings, expand, by_kernel=[0, 1, 2]
    )


def _is_batched_alike(shares: Tensor, *operands: Tensor) -> bool:
    shapes = [x.known_shape for x in operands]
    return all(
        s is not None and len(s) == shares.rank > 2 and s[:-2] == operands[0].shape[:-2]
        for s in shapes
    )


def unscaled(x: Tensor) -> tuple[Tensor, float]:
    """x as another tensor of its shape times a number."""
    node = x.made_by("Mul", "Div")
    if (
        not node
        or not (factor := node.inputs[1].scalar)
        or node.inputs[0].known_shape != x.known_shape
    ):
        return x, 1.0
    return node.inputs[0], factor if node.op == "Mul" else 1 / factor
