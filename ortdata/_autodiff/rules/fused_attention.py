"""ONNX Runtime's attention operators, as a matmul, a scale, a mask, a softmax and a matmul.

Inside this module, queries, keys and values are (rows, heads, positions, width).
"""

import numpy as np

from ortdata._autodiff.rules.attention import repeated
from ortdata._autodiff.rules.fused import plus
from ortdata._autodiff.rules.rotary import rotated
from ortdata._autodiff.rules.table import Call, UnsupportedOperatorError, lowering
from ortdata._ir import RUNTIME_DOMAIN, Dim, Kind, ShapeError, Tensor, listed, may_equal


@lowering("Attention", domain=RUNTIME_DOMAIN, differentiable=(0, 1, 2, 4, 5))
def _attention(call: Call) -> list[Tensor]:
    projected = plus(call.standard("MatMul", *call.inputs[:2]), call.input(2))
    return self_attention(call, projected, call.input(3), call.input(4), call.input(5))


def self_attention(
    call: Call, projected: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    """The outputs of Attention, from its query, key and value side by side."""
    widths = call["qkv_hidden_sizes"] or [projected.shape[-1] // 3] * 3
    query, key, value = (_by_head(x, call["num_heads"]) for x in projected.split(-1, widths))
    new_keys = key.shape[2]
    if past is not None:
        past_key, past_value = (x.squeeze(0) for x in past.split(0, [1, 1]))
        key, value = _after(past_key, key), _after(past_value, value)
    output, _ = _attend(call, query, key, value, _masks(call, query, key, new_keys, mask, bias))
    if call.n_outputs == 1:
        return [output]
    return [output, call.graph.concat([key.unsqueeze(0), value.unsqueeze(0)], 0)]


@lowering("MultiHeadAttention", domain=RUNTIME_DOMAIN, differentiable=(0, 1, 2, 3, 5, 6, 7))
def _multi_head_attention(call: Call) -> list[Tensor]:
    heads, parts = call["num_heads"], [x for x in call.inputs[:3] if x is not None]
    # The last of them may hold the rest too, along its fourth axis.
    if (packed := parts[-1]).rank == 5:
        parts[-1:] = [x.reshape([*x.shape[:2], -1]) for x in packed.split(3, [1] * packed.shape[3])]
    is_projected = [x.rank == 3 for x in parts]
    query, key, value = parts = [_by_head(x, heads) if x.rank == 3 else x for x in parts]
    if (bias := call.input(3)) is not None:
        biases = bias.split(0, [heads * x.shape[3] for x in parts])
        query, key, value = (
            x + b.reshape([heads, 1, -1]) if is_new else x
            for x, b, is_new in zip(parts, biases, is_projected, strict=True)
        )
    new_keys = key.shape[2]
    key, value = _after(call.input(6), key), _after(call.input(7), value)
    masks = _masks(call, query, key, new_keys, call.input(4), call.input(5))
    output, scores = _attend(call, query, key, value, masks)
    return [output, key, value, scores]


@lowering(
    "GroupQueryAttention", domain=RUNTIME_DOMAIN, differentiable=(0, 1, 2, 3, 4, 10, 11, 14, 15)
)
def _group_query_attention(call: Call) -> list[Tensor]:
    if call.input(12) is not None or call.input(13) is not None:
        raise UnsupportedOperatorError.using(call.op, "a quantized cache")
    if call["sliding_window_cache"] and _is_cached(call):
        raise UnsupportedOperatorError.using(call.op, "sliding_window_cache")
    query, key, value = _grouped_inputs(call)
    positions, key_positions = _positions(call, query.shape[2])
    if call["do_rotary"]:
        given = call.input(9)
        cos, sin = [x.op("Gather", positions if given is None else given) for x in call.inputs[7:9]]
        query, key = (_rotated(x, cos, sin, call["rotary_interleaved"]) for x in (query, key))
    key, value = _after(call.input(3), key), _after(call.input(4), value)
    ahead = key_positions.unsqueeze(1, 2) - positions.unsqueeze(1, 3)
    if call["causal"] == 0:
        last = call.inputs[5].cast(np.int64).reshape([-1, 1, 1, 1])
        allowed = key_positions.unsqueeze(1, 2) <= last
    elif (window := call.attributes.get("local_window_size", -1)) > 0:
        allowed = (ahead <= 0) & (ahead > -window)
    else:
        allowed = ahead <= 0
    mask = plus(_hiding(allowed, query.dtype), call.input(10))
    sink = call.input(11)
    if sink is None and call["smooth_softmax"] == 1:
        sink = call.graph.constant([0], query.dtype)
    keys, values = (repeated(x, query.shape[1]) for x in (key, value))
    return [_attend(call, query, keys, values, mask, sink)[0], key, value]


def _grouped_inputs(call: Call) -> list[Tensor]:
    heads, parts = [call["num_heads"], *[call["kv_num_heads"]] * 2], call.inputs[:3]
    if call.input(1) is None:
        width = parts[0].shape[-1] // sum(heads)
        parts = parts[0].split(-1, [count * width for count in heads])
    parts = list(map(_by_head, parts, heads))
    for index, name in enumerate("qk"):
        if (scale := call.input(14 + index)) is not None:
            epsilon = call[f"{name}_norm_epsilon"] or call["qk_norm_epsilon"] or 1e-6
            parts[index] = call.standard("RMSNormalization", parts[index], scale, epsilon=epsilon)
    return parts


def _is_cached(call: Call) -> bool:
    return (past := call.input(3)) is not None and past.shape[2] != 0


def _positions(call: Call, length: Dim) -> tuple[Tensor, Tensor]:
    """Of each row's queries, and of its keys. A place of the cache not in use is far ahead."""
    graph, far = call.graph, np.iinfo(np.int32).max
    new = graph.arange(length).unsqueeze(0)
    if _is_cached(call):
        totals = call.inputs[5].cast(np.int64).reshape([-1, 1]) + 1
        used, places = (totals - length).maximum(0), graph.arange(call.inputs[3].shape[2])
        old = (places < used).where(places, far)
        return new + used, graph.concat([old, new + used], 1)
    if (is_real := _summed_mask(call.inputs[5])) is None:
        return new, new
    if not may_equal(is_real.shape[1:], (length,)):
        raise ShapeError(f"The attention mask has shape {is_real.shape}, for {length} tokens.")
    # Each row is computed as if its padding were on the right, where the runtime needs it.
    real = is_real.cast(np.int64).assuming([is_real.shape[0], length])
    counts = real.op("CumSum", graph.constant(1, np.int64))
    padding = real.sum(1, keepdims=True) + (new - counts)
    positions = (real * (counts - 1) + (1 - real) * padding).assuming(real.shape)
    return positions, positions


def _summed_mask(lengths: Tensor) -> Tensor | None:
    """Where tokens are no padding, if the rows' lengths are the sums of such a mask.

    The runtime takes only lengths, and so attends to any padding that is not on the right.
    """
    while (node := lengths.node) and (
        node.operator.converts
        or node.operator.kind is Kind.RESHAPE
        or (node.op == "Sub" and node.inputs[1].scalar == 1)
    ):
        lengths = node.inputs[0]
    total = lengths.made_by("ReduceSum")
    if total and total.inputs[0].rank == 2 and listed(total.input(1)) in ([1], [-1]):
        return total.inputs[0] > 0
    return None


@lowering("RotaryEmbedding", domain=RUNTIME_DOMAIN, differentiable=(0,))
def _rotary_embedding(call: Call) -> list[Tensor]:
    x, positions, *tables = call.inputs
    split = x
    if x.rank == 3:
        split = _by_head(x, call["num_heads"] or x.shape[2] // (2 * tables[0].shape[1]))
    if positions.rank < 2:
        positions = positions.reshape([1, 1]) + call.graph.arange(split.shape[2])
    cos, sin = (table.op("Gather", positions) for table in tables)
    if turned := call["rotary_embedding_dim"]:
        cos, sin = (each.slice(2, 0, turned // 2) for each in (cos, sin))
    y = _rotated(split, cos, sin, call["interleaved"])
    return [_joined(y) if x.rank == 3 else y]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, is_interleaved: bool) -> Tensor:
    """By angles of shape (rows, positions, pairs)."""
    return rotated(x, cos.unsqueeze(1), sin.unsqueeze(1), is_interleaved=bool(is_interleaved))


def _attend(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The heads' results side by side, and the scores. A `sink` is a score with no value."""
    if not isinstance(width := query.shape[3], int):
        raise ShapeError(f"{call.op} needs to know the width of a head.")
    scores = call.standard("MatMul", query, key.swap_last_axes()) * (call["scale"] or width**-0.5)
    if cap := call["softcap"]:
        scores = (scores * (1 / cap)).op("Tanh") * cap
    scores = plus(scores, mask).assuming(scores.shape)
    if sink is None:
        shares = call.standard("Softmax", scores, axis=-1)
    else:
        column = sink.reshape([-1, 1, 1]).expand([*scores.shape[:3], 1])
        shares = call.standard("Softmax", call.graph.concat([scores, column], -1), axis=-1)
        shares = shares.split(-1, [scores.shape[3], 1])[0].assuming(scores.shape)
    mixed = call.standard("MatMul", shares, value)
    return _joined(mixed.assuming([*query.shape[:3], value.shape[3]])), scores


def _masks(
    call: Call,
    query: Tensor,
    key: Tensor,
    new_keys: Dim,
    padding: Tensor | None,
    bias: Tensor | None,
) -> Tensor | None:
    """All that Attention and MultiHeadAttention add to the scores."""
    graph, length, total = call.graph, query.shape[2], key.shape[2]
    if padding is not None:
        hidden = ~_unpadded(padding, query.shape[0], length, total)
        fill = call.attributes.get("mask_filter_value", -10000.0)
        bias = plus(hidden.cast(query.dtype) * fill, bias)
    if call["unidirectional"]:
        # As on the runtime's CPU, also where there are more keys than queries: the first query
        # is at the first new key, and the last one sees every key.
        places = graph.arange(length).unsqueeze(1)
        if new_keys != length:
            places = (places < length - 1).where(places, total)
        allowed = graph.arange(total) <= places + (total - new_keys)
        bias = plus(_hiding(allowed, query.dtype), bias)
    return bias


def _unpadded(mask: Tensor, rows: Dim, length: Dim, total: Dim) -> Tensor:
    """Where a key is no padding, from a mask or from the places where each row ends and starts."""
    if mask.rank == 1 and (summed := _summed_mask(mask)) is not None:
        return summed.unsqueeze(1, 2)
    if mask.rank == 4:
        return mask.slice(2, total - length, total).slice(3, 0, total) > 0
    if mask.rank > 1:
        return (mask.unsqueeze(1, 2) if mask.rank == 2 else mask.unsqueeze(1)) > 0
    places, count = mask.graph.arange(total, mask.dtype), mask.shape[0]
    if count != rows and not (isinstance(count, int) and isinstance(rows, int)):
        raise ShapeError("The meaning of an attention mask depends on a length that is not known.")
    ends = mask.slice(0, 0, rows).reshape([rows, 1, 1, 1])
    if count != 2 * rows:
        return places < ends
    return (places < ends) & (places >= mask.slice(0, rows, count).reshape([rows, 1, 1, 1]))


def _hiding(allowed: Tensor, dtype: np.dtype) -> Tensor:
    return allowed.where(allowed.graph.constant(0, dtype), np.finfo(dtype).min)


def _by_head(x: Tensor, heads: Dim) -> Tensor:
    return x.reshape([*x.shape[:2], heads, x.shape[2] // heads]).transpose(0, 2, 1, 3)


def _joined(x: Tensor) -> Tensor:
    rows, heads, length, width = x.shape
    return x.transpose(0, 2, 1, 3).reshape([rows, length, heads * width])


def _after(past: Tensor | None, x: Tensor) -> Tensor:
    if past is None or past.shape[2] == 0:
        return x
    joined = x.graph.concat([past, x], 2)
    return joined.assuming([*x.shape[:2], past.shape[2] + x.shape[2], x.shape[3]])
