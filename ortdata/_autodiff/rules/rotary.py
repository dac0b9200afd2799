"""Rotary positions, which turn pairs of a head's elements, as one node in each direction.

A pair is two neighbours if interleaved, and else one element from each half.
"""

import numpy as np

from ortdata._autodiff.rules.table import Call, Gradients, lowering
from ortdata._ir import Node, Tensor, local


def rotated(x: Tensor, cos: Tensor, sin: Tensor, *, is_interleaved: bool) -> Tensor:
    """Turn as many of x's leading pairs as there are angles, which broadcast to them."""
    pairs, graph = cos.shape[-1], x.graph
    if rest := x.shape[-1] - 2 * pairs:
        turned, kept = x.split(-1, [2 * pairs, rest])
        return graph.concat([rotated(turned, cos, sin, is_interleaved=is_interleaved), kept], -1)
    axis = -1 if is_interleaved else -2

    def paired(first: Tensor, second: Tensor) -> Tensor:
        both = graph.concat([first.unsqueeze(axis), second.unsqueeze(axis)], axis)
        return both.reshape([*first.shape[:-1], 2 * pairs])

    return _mixed(x, paired(cos, cos), paired(-sin, sin), is_interleaved=is_interleaved)


@local(lambda *_, **__: [-1])
def _mixed(x: Tensor, own: Tensor, other: Tensor, *, is_interleaved: bool) -> Tensor:
    """Each element times `own`, plus its partner times `other`."""
    partners = _partners(x, is_interleaved)

    def gradient(_: Node, grad: Tensor) -> Gradients:
        crossed = _partners(other, is_interleaved)
        of_x = _mixed(grad, own, crossed, is_interleaved=is_interleaved)
        return of_x, grad * x, grad * partners

    y, settings = (x * own + partners * other).assuming(x.shape), {"interleaved": is_interleaved}
    return x.graph.composite("Rotary", [x, own, other], settings, [y], gradient)[0]


def _partners(x: Tensor, is_interleaved: bool) -> Tensor:
    grouped = x.reshape([*x.shape[:-1], x.shape[-1] // 2, 2]) if is_interleaved else x
    first, second = grouped.split(-1, [grouped.shape[-1] // 2] * 2)
    return x.graph.concat([second, first], -1).reshape(x.shape)


@lowering("RotaryEmbedding")
def _rotary_embedding(call: Call) -> list[Tensor] | None:
    x, tables, positions = call.inputs[0], call.inputs[1:3], call.input(3)
    if not isinstance(x.shape[-1], int) or (x.rank != 4 and not call["num_heads"]):
        return None
    split = x
    if x.rank == 3:
        split = x.reshape([*x.shape[:2], call["num_heads"], x.shape[2] // call["num_heads"]])
    if positions is not None:
        tables = [table.op("Gather", positions) for table in tables]
    pairs = (call["rotary_embedding_dim"] or split.shape[3]) // 2
    cos, sin = (each.slice(2, 0, pairs).unsqueeze(2 if x.rank == 3 else 1) for each in tables)
    return [rotated(split, cos, sin, is_interleaved=bool(call["interleaved"])).reshape(x.shape)]


@lowering("Add")
def _decomposed(call: Call) -> list[Tensor] | None:
    """`x * cos + rotate_half(x) * sin`, as transformers spells it."""
    straight, turned = (x.made_by("Mul") for x in call.inputs)
    if not straight or not turned or (found := _before_quarter_turn(turned.inputs[0])) is None:
        return None
    (x, is_interleaved), cos, sin = found, straight.inputs[1], turned.inputs[1]
    if straight.inputs[0] is not x or not all(_has_angles_for(x, each) for each in (cos, sin)):
        return None
    signs = (np.tile if is_interleaved else np.repeat)([-1, 1], x.shape[-1] // 2)
    return [_mixed(x, cos, sin * signs, is_interleaved=is_interleaved)]


def _has_angles_for(x: Tensor, table: Tensor) -> bool:
    if table.known_shape is None or table.rank > x.rank or table.shape[-1:] != x.shape[-1:]:
        return False
    lengths = zip(x.shape[::-1], table.shape[::-1], strict=False)
    return x.is_float and all(mine != 1 or theirs == 1 for mine, theirs in lengths)


def _before_quarter_turn(y: Tensor) -> tuple[Tensor, bool] | None:
    """The x whose pairs (a, b) are (-b, a) in y, and whether they are interleaved."""
    flattened = y.made_by("Reshape")
    joined = (flattened.inputs[0] if flattened else y).made_by("Concat")
    if not joined or len(joined.inputs) != 2 or joined.output.known_shape is None:
        return None
    if joined["axis"] not in (-1, joined.output.rank - 1):
        return None
    parts = joined.inputs
    if flattened:
        columns = [x.made_by("Reshape", "Unsqueeze") for x in parts if x.shape[-1] == 1]
        parts = [node.inputs[0] for node in columns if node]
    if len(parts) != 2 or (negated := parts[0].made_by("Neg")) is None:
        return None
    first, second = _half(parts[1]), _half(negated.inputs[0])
    if first is None or (x := first[0]).shape != y.known_shape:
        return None
    step = 2 if flattened else 1
    wanted = (x, 0, step), (x, 1 if flattened else x.shape[-1] // 2, step)
    return (x, bool(flattened)) if (first, second) == wanted else None


def _half(part: Tensor) -> tuple[Tensor, object, object] | None:
    """The tensor of which this is half along the last axis, and the start and the step there."""
    node = part.made_by("Slice", "Split")
    if not node or (x := node.inputs[0]).known_shape is None or part.known_shape is None:
        return None
    if not isinstance(half := part.shape[-1], int) or x.shape != (*part.shape[:-1], 2 * half):
        return None
    if node.op == "Split":
        return (x, half * node.outputs.index(part), 1) if len(node.outputs) == 2 else None
    start, step = node.inputs[1].scalar, node.input(4)
    return x, start, 1 if step is None else step.scalar
