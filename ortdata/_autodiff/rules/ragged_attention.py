"""Attention over lists of positions, in which rows have unequal lengths and no padding."""

import numpy as np

from ortdata._autodiff.rules.attention import AttentionSettings, ScoreTables, attended
from ortdata._autodiff.rules.composite import differentiable
from ortdata._ir import Dim, Tensor

# The listed positions in ascending order, and each position's place in the list, or its length.
Listing = tuple[Tensor, Tensor]


def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tables: ScoreTables,
    queries: Listing,
    keys: Listing,
    shape: tuple[Dim, Dim, Dim],
    settings: AttentionSettings,
) -> Tensor:
    """Each query attends to the keys of its own row. It can see none but those that are listed.

    q, k and v are (listed, heads, depth). `shape` has the rows, and a padded row's queries and
    keys, so a query's position is `row * queries + step`. The tables broadcast to (rows,
    heads, queries, keys).
    """
    rows, n_queries, n_keys = shape

    def padded(x: Tensor, places: Tensor, steps: Dim) -> Tensor:
        table = x.graph.concat([x, x.graph.full([1, *x.shape[1:]], 0, x.dtype)], 0)
        by_step = table.op("Gather", places).reshape([rows, steps, *x.shape[1:]])
        return by_step.transpose(0, 2, 1, 3)

    def expand(q: Tensor, k: Tensor, v: Tensor, *rest: Tensor | None) -> list[Tensor]:
        k, v = (padded(x, keys[1], n_keys) for x in (k, v))
        given = ScoreTables(*rest[: len(tables)])
        # A query that is not listed may be masked from every key, and must not give NaN.
        if given.bias is not None and not settings.spares_masked_rows:
            is_listed = (queries[1] < q.shape[0]).reshape([rows, 1, n_queries, 1])
            given = given._replace(bias=is_listed.where(given.bias, np.zeros((), q.dtype)))
        y = attended(padded(q, queries[1], n_queries), k, v, given, settings)
        by_position = y.transpose(0, 2, 1, 3).reshape([rows * n_queries, y.shape[1], y.shape[3]])
        return [by_position.op("Gather", queries[0])]

    inputs = [q, k, v, *tables, queries[0], keys[0]]
    attributes = {"shape": list(shape), **settings._asdict()}
    return differentiable(
        "RaggedAttention", inputs, attributes, expand, by_kernel=tables.by_kernel
    )[0]
