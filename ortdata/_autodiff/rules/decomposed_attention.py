"""Recognises dot-product attention in the nodes that exporters decompose it into."""

from typing import NamedTuple

from ortdata._autodiff.rules.attention import AttentionSettings, ScoreTables, attention
from ortdata._autodiff.rules.random import before_dropout
from ortdata._autodiff.rules.table import Call, lowering
from ortdata._ir import Kind, Node, Shape, Tensor, divides, may_equal, same_gradient

# Of nodes between the first matmul and the softmax.
_MOST_STEPS = 8
# The mildest masks in use put this in place of a score.
_MASKED = -1e4


class _Scores(NamedTuple):
    """`q @ k.T`, and what has been done to it. Their batch axes may have been reshaped since."""

    q: Tensor
    k: Tensor
    settings: AttentionSettings
    tables: ScoreTables = ScoreTables()

    @property
    def shape(self) -> Shape:
        return (*self.q.shape[:-1], self.k.shape[-2])


@lowering("MatMul")
def _attention(call: Call) -> list[Tensor] | None:
    """`dropout(softmax(scores)) @ v`."""
    kept, v = call.inputs
    if kept.known_shape is None or v.known_shape is None or not v.rank == kept.rank > 2:
        return None
    shares, dropout = before_dropout(_before_folding(kept))
    softmax = shares.made_by("Softmax", "SparingSoftmax")
    if not softmax or softmax["axis"] not in (-1, shares.rank - 1):
        return None
    if (scores := _scores(softmax.inputs[0], _MOST_STEPS)) is None:
        return None
    q, k, settings, tables = scores
    batch, is_reshaped = q.shape[:-2], not may_equal(scores.shape, kept.shape)
    if v.shape[:-2] != (kept if is_reshaped else k).shape[:-2]:
        return None
    v = _batched(v, batch) if is_reshaped else v
    # Folded shares may have values for each head, though all heads share their keys.
    if v.shape[:-2] != k.shape[:-2]:
        return None
    if dropout is not None:
        words = dropout.words
        if not may_equal(scores.shape, shares.shape):
            words = [_rebatched(x, shares.shape[:-2], batch) for x in words]
        tables = tables._replace(query_words=words[0], key_words=words[1])
        settings = settings._replace(threshold=dropout.threshold, kept_scale=dropout.scale)
    if (keys := _before_repeat(k)).shape[-3] == (values := _before_repeat(v)).shape[-3]:
        k, v = keys, values
    y = attention(q, k, v, tables, settings._replace(spares_masked_rows=softmax.op != "Softmax"))
    return [_batched(y, kept.shape[:-2]) if is_reshaped else y]


def _before_folding(x: Tensor) -> Tensor:
    """x before a Reshape of its batch axes alone."""
    inner = node.inputs[0] if (node := x.made_by("Reshape")) else x
    return inner if inner.known_shape and inner.rank > 2 and inner.shape[-2:] == x.shape[-2:] else x


def _scores(x: Tensor, steps: int) -> _Scores | None:
    if (node := x.node) is None or x.known_shape is None or x.rank < 3 or not steps:
        return None
    if node.op == "MatMul":
        return _compared(*node.inputs)
    for place in {"Add": (0, 1), "Where": (1, 2)}.get(node.op, (0,)):
        inner = node.input(place)
        if inner is None or (scores := _scores(inner, steps - 1)) is None:
            continue
        if node.op == "Reshape":
            return _reshaped(scores, x.shape)
        if may_equal(scores.shape, x.shape) and (found := _after(node, place, scores)):
            return found
    return None


def _compared(q: Tensor, k: Tensor) -> _Scores | None:
    if q.known_shape is None or k.known_shape is None or q.rank != k.rank:
        return None
    has_one_head = q.rank > 3 and k.shape[:-2] == (*q.shape[:-3], 1)
    if k.shape[:-2] != q.shape[:-2] and not has_one_head:
        return None
    (q, q_scale), (k, k_scale) = unscaled(q), unscaled(k)
    k, inner_scale = unscaled(_swapped(k))
    return _Scores(q, k, AttentionSettings(q_scale * k_scale * inner_scale))


def _after(node: Node, place: int, scores: _Scores) -> _Scores | None:
    """With what a node does to the scores, which are its input at this place."""
    _, _, settings, tables = scores
    bias, gate, dtype = tables.bias, tables.gate, node.output.dtype
    if node.op == "Add":
        other = node.inputs[1 - place]
        bias = other if bias is None else bias + other
    elif node.op == "Where":
        condition, fill = node.inputs[0], node.inputs[3 - place]
        if fill.scalar is None or not fill.scalar <= _MASKED:
            return None
        condition = spread.inputs[0] if (spread := condition.made_by("Expand")) else condition
        counts = condition if place == 1 else ~condition
        bias = counts.where(node.graph.constant(0, dtype) if bias is None else bias, fill)
        gate = counts.cast(dtype) if gate is None else gate.masked(counts)
    elif node.op == "Tanh" and bias is None and not settings.cap:
        settings = settings._replace(cap=1.0)
    elif (scaled := unscaled(node.output))[0] is not node.output:
        name = "cap" if settings.cap else "scale"
        settings = settings._replace(**{name: getattr(settings, name) * scaled[1]})
        bias = None if bias is None else bias * scaled[1]
    elif node.rule is not same_gradient:
        return None
    return scores._replace(settings=settings, tables=ScoreTables(bias, gate))


def _reshaped(scores: _Scores, shape: Shape) -> _Scores | None:
    """Heads are folded into the rows, and out again for a mask. Once masked, they stay apart."""
    q, k = scores.q, scores.k
    if shape[-2:] != scores.shape[-2:] or q.shape[:-2] != k.shape[:-2]:
        return None
    if scores.tables.bias is not None and len(shape) < q.rank:
        return scores
    batch = shape[:-2]
    tables = ScoreTables(
        *(None if x is None else _rebatched(x, q.shape[:-2], batch) for x in scores.tables)
    )
    return _Scores(_batched(q, batch), _batched(k, batch), scores.settings, tables)


def _rebatched(table: Tensor, old: Shape, new: Shape) -> Tensor:
    """A table that broadcasts to scores with the old batch axes, for scores with the new ones."""
    if table.rank <= 2:
        return table
    return _batched(table.expand([*old, *table.shape[-2:]]), new)


def _batched(x: Tensor, batch: Shape) -> Tensor:
    return x.reshape([*batch, *x.shape[-2:]])


def _swapped(x: Tensor) -> Tensor:
    """With its last axes swapped. The dynamo exporter swaps them between two Reshapes."""
    inner = node.inputs[0] if (node := x.made_by("Reshape")) else x
    if inner.made_by("Transpose") and inner.shape[-2:] == x.shape[-2:]:
        return _batched(inner.swap_last_axes(), x.shape[:-2])
    return x.swap_last_axes()


def _before_repeat(x: Tensor) -> Tensor:
    """Keys or values before each head was repeated for the heads of queries that share it."""
    spread = x
    while (node := spread.node) and node.operator.kind is Kind.RESHAPE:
        spread = node.inputs[0]
    repeat = spread.made_by("Expand", "Tile")
    if not repeat or spread.known_shape is None or spread.rank < 4 or x.rank < 4:
        return x
    *rows, times, steps, depth = spread.shape
    is_plain = repeat.inputs[0].known_shape == (*rows, 1, steps, depth)
    if not is_plain or (steps, depth) != x.shape[-2:] or not divides(times, x.shape[-3]):
        return x
    return _batched(repeat.inputs[0], (*x.shape[:-3], x.shape[-3] // times))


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
