"""The analysis of rows, against what the runtime computes when one row is changed."""

import numpy as np
import pytest

from ortdata._backends import GraphFunction
from ortdata._ir import Graph, MixedRowsError, RowAnalysis, origins

ROWS = 5


def weight(x, *shape):
    return x.graph.constant(np.random.RandomState(0).normal(size=shape), np.float32)


# Each works along axis `a` of a tensor of rank 3, or meets something there.
OPERATIONS = [
    lambda x, a: x.op("Tanh") * x,
    lambda x, a: x.op("Softmax", axis=a),
    lambda x, a: x.op("CumSum", x.graph.constant(a)),
    lambda x, a: x.sum(a, keepdims=True),
    lambda x, a: x.mean(a).unsqueeze(0),
    lambda x, a: x.transpose(a, (a + 1) % 3, (a + 2) % 3),
    lambda x, a: x.swap_last_axes(),
    lambda x, a: x.reshape([1, x.shape[0] * x.shape[1], x.shape[2]]),
    lambda x, a: x.reshape([x.shape[0], x.shape[1] * x.shape[2], 1]),
    lambda x, a: x.reshape([x.shape[1], x.shape[0], x.shape[2]]),
    lambda x, a: x.graph.concat([x, x.exp()], a),
    lambda x, a: x.slice(a, -1, -99, -1),
    lambda x, a: x.op("Gather", [0, 0], axis=a),
    lambda x, a: x.op("Pad", [1, 0], None, [a]),
    lambda x, a: x.op("Trilu"),
    lambda x, a: x @ x.swap_last_axes(),
    lambda x, a: x.swap_last_axes() @ x,
    lambda x, a: x + x.graph.arange(x.shape[a], np.float32).unsqueeze(*range(1, 3 - a)),
    lambda x, a: x / x.graph.constant(x.shape[a], np.float32),
    lambda x, a: x.op("MaxPool", kernel_shape=[2], pads=[1, 0]),
]


def traced(seed):
    random, graph = np.random.RandomState(seed), Graph()
    x = y = graph.input("x", np.float32, ["rows", 2, 4])
    for choice in random.randint(len(OPERATIONS), size=3, dtype=np.int64):
        y = OPERATIONS[choice](y, int(random.randint(3)))
    try:
        return y, RowAnalysis([x])[y]
    except MixedRowsError:
        return y, None


def test_where_rows_are_found_apart_each_is_what_it_would_be_alone():
    X, apart = np.random.RandomState(0).normal(size=(ROWS, 2, 4)).astype(np.float32), 0
    for seed in range(300):
        y, rows = traced(seed)
        if rows is not None:
            run, (axis, inner) = GraphFunction({"y": y}), rows.place
            (whole,) = run({"x": X})
            by_row = whole.reshape(*whole.shape[:axis], -1, ROWS, inner, *whole.shape[axis + 1 :])
            for row in range(ROWS):
                alone = run({"x": X[[row]]})[0].ravel()
                np.testing.assert_allclose(by_row.take(row, axis + 1).ravel(), alone, 1e-3, 1e-4)
            apart += 1
    assert 75 < apart < 225


def test_a_weight_that_differs_by_row_mixes_them():
    x = Graph().input("x", np.float32, ["rows", 3])
    rows = RowAnalysis([x])
    assert rows[weight(x, 4, 3)] is None
    assert rows[x + weight(x, 1, 3)].place.axis == 0
    with pytest.raises(MixedRowsError):
        rows[x + weight(x, 4, 3)]


def test_an_axis_is_followed_back_to_the_inputs():
    graph = Graph()
    x = graph.input("x", np.float32, ["steps", "rows", 3])
    context = graph.input("context", np.float32, ["rows", 2])
    y = (x @ weight(x, 3, 2) + context).transpose(1, 2, 0)
    assert origins(y, 0) == {x: 1, context: 0}
    assert origins(y, 1) == {context: 1}
    assert origins(y.op("Softmax", axis=0), 0) == {}
