"""The element-wise functions against scipy, over their whole range."""

import numpy as np
import pytest
from scipy import special

from ortdata._ir import Graph
from tests.kernels.running import written

FUNCTIONS = {
    "Exp": np.exp,
    "Log": np.log,
    "Sqrt": np.sqrt,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tanh": np.tanh,
    "Erf": special.erf,
    "Sigmoid": special.expit,
    "Softplus": lambda x: np.logaddexp(0, x),
    "Relu": lambda x: np.maximum(x, 0),
    "Sign": np.sign,
}
# Their error is relative to 1, as their zeros lie between floats.
PERIODIC = ("Sin", "Cos")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", FUNCTIONS)
def test_a_function_is_within_a_few_units_of_the_last_place(engine, op, dtype):
    sizes = np.concatenate(
        [np.geomspace(1e-30, 1e30, 601), np.linspace(0, 100, 801), [750, np.inf]]
    )
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype)
    model = written([Graph().input("x", dtype, x.shape).op(op)])
    (found,) = engine.run(model, {"x": x})
    with np.errstate(all="ignore"):
        wanted = FUNCTIONS[op](x.astype(np.float64)).astype(dtype)
    limits = np.finfo(dtype)
    floor = 8 * limits.eps if op in PERIODIC else 8 * limits.tiny
    np.testing.assert_allclose(found, wanted, rtol=8 * limits.eps, atol=floor)


def test_casts_comparisons_and_integers_give_what_numpy_gives(engine):
    rng, graph = np.random.RandomState(0), Graph()
    feeds = {
        "a": rng.randint(-(2**40), 2**40, 77, dtype=np.int64),
        "x": rng.normal(0, 99, 77).astype(np.float32),
    }
    a, x = (graph.input(name, value.dtype, value.shape) for name, value in feeds.items())
    counted = graph.arange(graph.input("open", np.float32, [None]).shape[0])
    outputs = [
        a * 0x735A2D97,
        a / 8,
        a.cast(np.int32),
        x.cast(np.int64),
        (a > 0) & (x > 0),
        counted,
    ]
    found = engine.run(written(outputs), feeds | {"open": feeds["x"]})
    a, x = feeds.values()
    wanted = [a * 0x735A2D97, np.trunc(a / 8), a.astype("i4"), np.trunc(x), (a > 0) & (x > 0)]
    for value, right in zip(found, [*wanted, np.arange(77)], strict=True):
        np.testing.assert_array_equal(value, right)
