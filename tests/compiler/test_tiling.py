from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortdata import Trainer, layers, losses, optim
from ortdata._backends.portable import tiling as _tiling
from ortdata._step.graphs import step_graph
from ortdata._step.signature import Field
from ortdata._step.terms import TARGET
from tests.models import assert_same_parameters, parse

OPTIMIZERS = [
    optim.SGD(0.1),
    optim.SGD(0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    optim.AdamW(eps=1e-3),
    optim.RMSprop(momentum=0.5, centered=True, eps=1e-3),
    optim.Adagrad(eps=1e-3),
    optim.ClipByGlobalNorm(optim.Adam(eps=1e-3), 0.1),
]
PENALTIES = [None, losses.L1(1e-3), losses.L2(1e-2)]


def network(inputs, hidden, dtype=np.float32):
    stack = [layers.Linear(hidden), layers.Tanh(), layers.Linear(3)]
    return layers.sequential(stack, inputs, dtype=dtype, seed=0)


def trained(tile, model, batches, accumulate=1, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_tiling, "_TILE", tile)
        trainer = Trainer(model, threads=1, kernels="standard", **options)
        trainer.fit(batches, accumulate=accumulate)
    return trainer


def operators(trainer, rows, inputs):
    fields = Field("X", np.dtype("f4"), (rows, inputs)), Field(TARGET, np.dtype("f4"), (rows, 3))
    model = trainer._programs.compiled(step_graph(trainer._recipe, fields), fields).model
    return Counter(node.op_type for node in model.graph.node)


@settings(max_examples=25)
@given(
    st.integers(91, 130),
    st.integers(91, 130),
    st.sampled_from([1, 5, 40]),
    st.sampled_from([100, 1000, 4000]),
    st.sampled_from([np.float32, np.float64]),
    st.sampled_from(OPTIMIZERS),
    st.sampled_from(PENALTIES),
    st.integers(1, 2),
)
def test_tiles_change_no_result(inputs, hidden, rows, tile, dtype, optimizer, penalty, accumulate):
    random = np.random.RandomState(0)
    batches = [(random.randn(rows, inputs), random.randn(rows, 3)) for _ in range(4)]
    given = network(inputs, hidden, dtype), batches, accumulate
    whole, tiled = (trained(n, *given, optimizer=optimizer, penalty=penalty) for n in (2**30, tile))
    assert_same_parameters(whole, tiled, 1e-5)
    assert whole.history["loss"] == pytest.approx(tiled.history["loss"], rel=1e-5)


def test_a_batch_of_one_row_may_have_the_shape_of_a_tiled_weight():
    graph = "g (float[n, 9000] X) => (float[n, 9000] out) { out = Mul(X, w) }"
    model, X = parse(graph, w=np.ones((1, 9000), np.float32)), np.linspace(0, 1, 9000)[None]
    trainer = trained(1000, model, [(X, 0 * X)], optimizer=optim.SGD(4500))
    np.testing.assert_allclose(trainer.get_parameters()["w"], 1 - X**2, atol=1e-6)


def test_a_chain_of_tiled_nodes_may_be_deep():
    chain = " ".join(f"h{depth + 1} = Mul(h{depth}, X)" for depth in range(400))
    graph = f"g (float[n, 2000] X) => (float[n, 2000] h400) {{ h0 = Mul(X, w) {chain} }}"
    model, X = parse(graph, w=np.ones((1, 2000), np.float32)), np.ones((1, 2000))
    trainer = trained(1000, model, [(X, 0 * X)], optimizer=optim.SGD(500))
    np.testing.assert_allclose(trainer.get_parameters()["w"], 0.5, atol=1e-6)


def test_a_large_weight_is_updated_in_tiles_that_are_never_copied():
    found = operators(Trainer(network(784, 256), threads=1, kernels="standard"), 128, 784)
    # Four tiles, and the small weights. Each slice is of the batch, for one tile's gradient.
    assert (found["Sqrt"], found["Slice"]) == (5, 4)
    assert (found["Concat"], found["Split"]) == (1, 0)


def test_a_gradient_that_is_clipped_is_computed_once():
    optimizer = optim.ClipByGlobalNorm(optim.SGD(), 1.0)
    small, large = (
        operators(
            Trainer(network(inputs, 256), optimizer=optimizer, threads=1, kernels="standard"),
            128,
            inputs,
        )
        for inputs in (100, 784)
    )
    # Three more tiles add only their own updates.
    assert large["Gemm"] - small["Gemm"] == 3
