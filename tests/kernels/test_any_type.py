"""The kernels that also take integers or truth values, against NumPy."""

import numpy as np
import pytest

from ortdata._ir import Graph
from tests.kernels.running import run, written

TYPES = [np.float32, np.float64, np.int32, np.int64]


def computed(function, *arrays):
    graph = Graph()
    feeds = {f"x{at}": x for at, x in enumerate(arrays)}
    y = function(*(graph.input(name, x.dtype, x.shape) for name, x in feeds.items()))
    assert [node.op_type for node in written([y]).graph.node] == ["Region"]
    return run([y], feeds)[0]


def samples(dtype):
    rng = np.random.RandomState(0)
    for _ in range(6):
        shape = rng.choice([1, 2, 3, 19], rng.randint(2, 5))
        x = rng.randint(-50, 50, shape, dtype=np.int64)
        yield rng, x > 30 if dtype is bool else x.astype(dtype)


@pytest.mark.parametrize("dtype", [*TYPES, bool])
def test_extremes_are_numpys_and_keep_nan(dtype):
    for rng, x in samples(dtype):
        if x.dtype.kind == "f":
            x.flat[rng.randint(x.size)] = np.nan
        axes = rng.permutation(x.ndim)[: rng.randint(1, x.ndim + 1)].tolist()
        for op, oracle in [("ReduceMax", np.max), ("ReduceMin", np.min)]:
            found = computed(lambda x, op=op, axes=axes: x.reduce(op, axes), x)
            np.testing.assert_array_equal(found, oracle(x, tuple(axes)), strict=True)


def test_the_extreme_of_nothing_is_infinite():
    found = computed(lambda x: x.reduce("ReduceMax", 1), np.zeros((2, 0), np.float32))
    assert found.tolist() == [-np.inf] * 2


@pytest.mark.parametrize("dtype", TYPES)
def test_running_sums_are_numpys(dtype):
    for rng, x in samples(dtype):
        axis = rng.randint(x.ndim)
        found = computed(lambda x, at=axis: x.op("CumSum", x.graph.constant(at, np.int64)), x)
        np.testing.assert_array_equal(found, x.cumsum(axis, dtype), strict=True)


@pytest.mark.parametrize("dtype", [*TYPES, bool])
def test_a_triangle_is_numpys_for_a_diagonal_that_is_computed(dtype):
    for rng, x in samples(dtype):
        diagonal, upper = np.array(rng.randint(-3, 4), np.int64), rng.randint(2)
        found = computed(lambda x, k, upper=upper: x.op("Trilu", k, upper=upper), x, diagonal)
        np.testing.assert_array_equal(found, [np.tril, np.triu][upper](x, diagonal), strict=True)


@pytest.mark.parametrize("pair", [(0, 4), (1, -5), (3, 0), (-4, 0)])
def test_an_index_out_of_range_does_not_run_into_another_row(pair):
    table, indices = np.zeros((3, 4), np.float32), np.array([pair], np.int64)
    with pytest.raises(Exception, match="out of data bounds"):
        computed(lambda x, at: x.op("GatherND", at), table, indices)


@pytest.mark.parametrize("index", [4, -5])
def test_a_scatter_refuses_an_index_out_of_range(index):
    table, indices = np.zeros((3, 4), np.float32), np.array([[index]], np.int64)
    with pytest.raises(Exception, match=f"index {index} is out of data bounds"):
        computed(
            lambda x, *rest: x.op("ScatterElements", *rest, axis=1), table, indices, table[:1, :1]
        )
