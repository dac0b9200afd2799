"""Attention."""

from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Strided
from ortdata._backends.native.table import kernel
from ortdata._ir import Node, Shape


def _heads(
    assembler: Assembler, node: Node, q: Strided, k: Strided, v: Strided, bias: Strided | None
) -> list[object]:
    if bias is not None:
        bias = assembler.broadcast(assembler.plain_rows(bias), [*q.shape[:-1], k.shape[-1]])
    return [q, k.swapped(), v, bias, float(node["scale"]), node["spares_masked_rows"]]


def _laid_out_like(assembler: Assembler, x: Strided, shape: Shape) -> Strided:
    """With x's order of axes, so that putting the heads side by side again moves nothing."""
    last = x.rank - 1
    return assembler.empty(x.dtype, shape, [*(a for a in x.memory_order() if a != last), last])


@kernel("DotProductAttention")
def _attention(
    assembler: Assembler, node: Node, q: Strided, k: Strided, v: Strided, bias: Strided | None
) -> list[Strided]:
    out = _laid_out_like(assembler, q, (*q.shape[:-1], v.shape[-1]))
    assembler.call("attention", *_heads(assembler, node, q, k, v, bias), out)
    return [out]


@kernel("DotProductAttentionGradient")
def _attention_gradient(
    assembler: Assembler,
    node: Node,
    q: Strided,
    k: Strided,
    v: Strided,
    bias: Strided | None,
    _: Strided,
    grad: Strided,
) -> list[Strided]:
    of_q, of_k, of_v = (_laid_out_like(assembler, x, x.shape) for x in (q, k.swapped(), v))
    assembler.call(
        "attention_gradient", *_heads(assembler, node, q, k, v, bias), grad, of_q, of_k, of_v
    )
    return [of_q, of_k.swapped(), of_v]
