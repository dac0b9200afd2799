"""Attention over lists of positions, in which rows have unequal lengths and no padding."""

import numpy as np

from ortdata._autodiff.rules.attention import attended
from ortdata._autodiff.rules.composite import differentiable
from ortdata._ir import Dim, Tensor

# The listed positions in ascending order, and each position's place in the list, or its length.
Listing = tuple[Tensor, Tensor]


def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    queries: Listing,
    keys: Listing,
    shape: tuple[Dim, Dim, Dim],
    *,
    scale: float,
    spares_masked_rows: bool,
) -> Tensor:
    """Each query attends to the keys of its own row. It can see none but those that are listed.

    q, k and v are (listed, heads, depth). `shape` has the rows, and a padded row's queries and
    keys, so a query's position is `row * queries + step`. The bias broadcasts to (rows, heads,
    queries, keys).
    """
    rows, n_queries, n_keys = shape

    def padded(x: Tensor, places: Tensor, steps: Dim) -> Tensor:
        table = x.graph.concat([x, x.graph.full([1, *x.shape[1:]], 0, x.dtype)], 0)
        by_step = table.op("Gather", places).reshape([rows, steps, *x.shape[1:]])
        return by_step.transpose(0, 2, 1, 3)

    def expand(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *_: Tensor) -> list[Tensor]:
        k, v = (padded(x, keys[1], n_keys) for x in (k, v))
        # A query that is not listed may be masked from every key, and must not give NaN.
        if bias is not None and not spares_masked_rows:
            is_listed = (queries[1] < q.shape[0]).reshape([rows, 1, n_queries, 1])
            bias = is_listed.where(bias, np.zeros((), bias.dtype))
        q_padded = padded(q, queries[1], n_queries)
        y = attended(q_padded, k.swap_last_axes(), v, bias, scale, spares_masked_rows)
        by_position = y.transpose(0, 2, 1, 3).reshape([rows * n_queries, y.shape[1], y.shape[3]])
        return [by_position.op("Gather", queries[0])]

    settings = {"shape": list(shape), "scale": scale, "spares_masked_rows": spares_masked_rows}
    inputs = [q, k, v, bias, queries[0], keys[0]]
    return differentiable("RaggedAttention", inputs, settings, expand, by_kernel=[0, 1, 2])[0]
