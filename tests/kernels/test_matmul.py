"""Matmuls in every layout, cut for any number of threads and in bfloat16, against numpy."""

import ml_dtypes
import numpy as np
import pytest

from ortdata._ir import Graph
from tests.kernels.running import kernels_in, written
from tests.kernels.test_weights import calls, rounded

F32 = np.float32
# m, k and n. They reach several blocks along k, a flat a, a narrow b, a vector, and no terms.
SHAPES = [(53, 1101, 150), (131, 37, 270), (7, 300, 401), (29, 1100, 5), (1, 70, 33), (3, 0, 5)]
# A short a, which is multiplied by dot products.
SHAPES += [(2, 150, 131), (15, 1101, 70)]
each_layout = pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])


def round_trip(x):
    return x.cast(ml_dtypes.bfloat16).cast(F32)


class Operands:
    def __init__(self, shape, transposed, density=1.0):
        (m, k, n), rng, graph = shape, np.random.default_rng(shape), Graph()
        self.a, self.b, self.bias = (rng.normal(size=x).astype(F32) for x in [(m, k), (k, n), n])
        self.a *= rng.random((m, k)) < density
        given = {"a": self.a, "b": self.b, "bias": self.bias}
        self.feeds = {
            name: (x.T if name in [*transposed] else x).copy() for name, x in given.items()
        }
        self.inputs = [graph.input(name, F32, x.shape) for name, x in self.feeds.items()]
        self.flags = {"transA": int("a" in transposed), "transB": int("b" in transposed)}

    def on_any_threads(self, engine, y):
        """The result, which is one call of the kernel."""
        alone, *shared = (
            engine.run(written([y], threads=threads), self.feeds, threads)[0]
            for threads in (1, 2, 6, 32)
        )
        assert all(np.array_equal(alone, each) for each in shared)
        assert len(calls(model := written([y]), "matmul")) == 1
        assert "chain" not in kernels_in(model)
        return alone


@each_layout
@pytest.mark.parametrize("density", [1, 0.2])
def test_no_cut_changes_a_bit(engine, transposed, density):
    for shape in SHAPES:
        x = Operands(shape, transposed, density)
        y = x.inputs[0].op("Gemm", *x.inputs[1:], alpha=0.3, beta=-2.0, **x.flags).op("Relu")
        wanted = np.maximum(0.3 * x.a.astype(float) @ x.b - 2 * x.bias, 0)
        np.testing.assert_allclose(x.on_any_threads(engine, y), wanted, rtol=0, atol=1e-4)


@each_layout
@pytest.mark.parametrize("density", [1, 0.2])
@pytest.mark.parametrize("is_bias_rounded", [False, True])
def test_bfloat16_rounds_the_operands_and_the_result(engine, transposed, density, is_bias_rounded):
    for shape in SHAPES:
        x = Operands(shape, transposed, density)
        (a, b, bias), sums = x.inputs, rounded(x.a) @ rounded(x.b)
        a, b = round_trip(a), round_trip(b)
        # A sum in float32 may fall on the other side of a tie.
        if is_bias_rounded:
            y = round_trip(a.op("Gemm", b, bias, **x.flags))
            low, high = (rounded(sums + x.bias + error) for error in (-1e-4, 1e-4))
        else:
            y = round_trip(a.op("Gemm", b, **x.flags)) * 0.5 + bias
            low, high = (F32(rounded(sums + error) / 2) + x.bias for error in (-1e-4, 1e-4))
        found = x.on_any_threads(engine, y.op("Relu"))
        assert (np.maximum(low, 0) <= found).all()
        assert (found <= np.maximum(high, 0)).all()


@pytest.mark.parametrize(("shape", "rank"), [((53, 1101, 150), 7), ((131, 70, 270), 64)])
@pytest.mark.parametrize("rounds", [False, True])
def test_a_low_rank_update_joins_a_matmul_in_bfloat16(engine, shape, rank, rounds):
    ours, theirs = (round_trip, rounded) if rounds else (lambda x: x,) * 2
    x, update = Operands(shape, "b"), Operands((shape[0], rank, shape[2]), "")
    x.feeds |= {"low": update.a / 256, "up": update.b}
    low, up = (x.inputs[0].graph.input(name, F32, x.feeds[name].shape) for name in ("low", "up"))
    a, b, low, up = map(round_trip, (*x.inputs[:2], low, up))
    y = ours(a.op("Gemm", b, transB=1)) + x.inputs[2] + ours(low @ up)
    sums, small = rounded(x.a) @ rounded(x.b), rounded(update.a) @ rounded(update.b)
    least, most = (theirs(sums + e) + x.bias + theirs(small + e) / 256 + e for e in (-1e-4, 1e-4))
    found = x.on_any_threads(engine, y.op("Relu"))
    assert (np.maximum(least, 0) <= found).all()
    assert (found <= np.maximum(most, 0)).all()


def test_bfloat16_rounds_ties_to_even_and_keeps_what_is_not_finite(engine):
    graph = Graph()
    values = F32([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 3.4e38, np.inf, np.nan, 0.1])
    a, b = graph.input("a", F32, [7, 1]), graph.input("b", F32, [1, 1])
    outputs = [round_trip(a) @ round_trip(b), round_trip(b).op("Gemm", round_trip(a), transB=1)]
    for found in engine.run(written(outputs), {"a": values[:, None], "b": np.ones((1, 1), F32)}):
        np.testing.assert_array_equal(found.ravel(), rounded(values))


@pytest.mark.parametrize("is_computed", [False, True])
def test_a_frozen_weight_gives_a_row_the_same_bits_among_any_others(engine, is_computed):
    x, graph = Operands((40, 300, 50), "b"), Graph()
    weight = graph.constant(x.feeds["b"])
    weight = weight.op("Tanh") if is_computed else weight
    model = written([graph.input("a", F32, ["rows", 300]).op("Gemm", weight, transB=1)])
    (whole,) = engine.run(model, {"a": x.a})
    for rows in (1, 2, 9):
        assert np.array_equal(engine.run(model, {"a": x.a[:rows]})[0], whole[:rows])
