"""Rotary positions, and attention over a padded batch or over lists of its positions."""

from collections.abc import Callable, Sequence
from functools import partial

from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Strided
from ortdata._backends.native.table import kernel
from ortdata._ir import Node, Shape

# The bias, the gate and dropout's words come after the queries, keys and values.
_TABLES = slice(3, 7)


@kernel("DotProductAttention", "RaggedAttention")
def _attention(assembler: Assembler, node: Node, *inputs: Strided) -> list[Strided]:
    q, _, v = inputs[:3]
    y = laid_out_like(assembler, q, (*q.shape[:-1], v.shape[-1]))
    _call(assembler, "attention", node, inputs, [y])
    return [y]


@kernel("DotProductAttentionGradient", "RaggedAttentionGradient")
def _attention_gradient(
    assembler: Assembler, node: Node, *inputs: Strided
) -> list[Callable[[], Strided]]:
    """Outputs are asked for in order and only if they are read, and the first makes the call."""
    grads = [laid_out_like(assembler, x, x.shape) for x in inputs[:3]]
    calls: list[Strided | None] = []

    def call(of_scores: Strided | None = None) -> None:
        if not calls:
            calls.append(of_scores)
            _call(assembler, "attention_gradient", node, inputs, [inputs[-1], *grads], of_scores)

    def of_operand(grad: Strided) -> Strided:
        call()
        return grad

    def of_bias() -> Strided:
        call(of_scores := assembler.empty(node.output.dtype, _scores(node, *inputs[:2])))
        shape = inputs[3].shape
        total = assembler.empty(of_scores.dtype, (1,) * (of_scores.rank - len(shape)) + shape)
        assembler.call("sum", of_scores, None, total)
        return assembler.reshape(total, shape)

    return [*[of_bias] * (inputs[3] is not None), *(partial(of_operand, x) for x in grads)]


@kernel("Rotary")
def _rotary(assembler: Assembler, node: Node, *inputs: Strided) -> list[Strided]:
    y = laid_out_like(assembler, inputs[0], inputs[0].shape)
    operands = (assembler.broadcast(_with_contiguous_rows(assembler, x), y.shape) for x in inputs)
    assembler.call("rotary", *operands, y, node["interleaved"])
    return [y]


def _scores(node: Node, q: Strided, k: Strided) -> Shape:
    if node["shape"] is None:
        return (*q.shape[:-1], k.shape[-2])
    rows, queries, keys = node["shape"]
    return rows, q.shape[1], queries, keys


def _call(
    assembler: Assembler,
    name: str,
    node: Node,
    inputs: Sequence[Strided],
    rest: Sequence[Strided],
    *last: Strided | None,
) -> None:
    q, k, v = inputs[0], *(_with_contiguous_rows(assembler, x) for x in inputs[1:3])
    operands: list[Strided] = [q, k, v, *rest]
    lists: Sequence[Strided | None] = [None, None]
    scores = _scores(node, q, k)
    if node["shape"] is not None:
        lists = [assembler.dense(x) for x in inputs[_TABLES.stop :][:2]]
        by_head = (x.swapped(0, 1) for x in operands)
        operands = [assembler.broadcast(x, [scores[0], *x.shape]) for x in by_head]
    tables = [x and assembler.broadcast(assembler.plain_rows(x), scores) for x in inputs[_TABLES]]
    settings = [float(node["scale"]), float(node["cap"]), node["spares_masked_rows"]]
    settings += [node["threshold"], float(node["kept_scale"])]
    listings = [scores[-2], lists[0], scores[-1], lists[1]]
    assembler.call(name, *operands[:3], *tables, *listings, *settings, *operands[3:], *last)


def _with_contiguous_rows(assembler: Assembler, x: Strided) -> Strided:
    return x if 1 in (x.shape[-1], x.strides[-1]) else assembler.dense(x)


def laid_out_like(assembler: Assembler, x: Strided, shape: Shape) -> Strided:
    """With x's order of axes, so that putting the heads side by side again moves nothing."""
    last = x.rank - 1
    return assembler.empty(x.dtype, shape, [*(a for a in x.memory_order() if a != last), last])
