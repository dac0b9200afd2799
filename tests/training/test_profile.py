"""Trainer.profile."""

import numpy as np
import pytest

from ortdata import Trainer, layers, losses, optim
from ortdata.training import model_of
from tests.models import assert_same_parameters, blobs, mlp, parse

each_choice = pytest.mark.parametrize("kernels", ["native", "standard"])
RNG = np.random.RandomState(0)


def weights(*shape):
    return RNG.normal(size=shape).astype(np.float32)


@each_choice
def test_a_fit_is_the_same_to_the_bit_with_profiles_in_between(kernels):
    stack = [layers.Linear(8), layers.BatchNorm(), layers.Dropout(0.3), layers.Linear(3)]
    model, (X, y) = layers.sequential(stack, 4, seed=0), blobs()
    plain, profiled = (
        Trainer(model, "cross_entropy", optim.AdamW(0.01), threads=1, seed=0, kernels=kernels)
        for _ in range(2)
    )
    for rows in (9, 10):
        profiled.profile(X[: 2 * rows], y[: 2 * rows])
        for trainer in (plain, profiled):
            trainer.fit([(X[at : at + rows], y[at : at + rows]) for at in (0, 20, 40)])
    assert profiled.steps == plain.steps == 6
    assert_same_parameters(plain, profiled)
    assert_same_parameters(*(model_of(each).slots() for each in (plain, profiled)))
    seen = [model_of(each).backend.programs.shapes_seen() for each in (plain, profiled)]
    assert seen[0] == seen[1]


def test_each_matmul_is_put_down_to_its_layer_and_phase():
    model = layers.sequential([layers.Linear(8), layers.ReLU(), layers.Linear(3)], 4, seed=0)
    profile = Trainer(model, "cross_entropy", threads=1, kernels="native").profile(*blobs(10))
    found = [(call.layer, call.phase, call.multiplications) for call in profile.calls if call.sizes]
    first, second = 10 * 4 * 8, 10 * 8 * 3
    wanted = [("0", "forward", first), ("2", "forward", second), ("0", "backward", first)]
    assert sorted(found) == sorted([*wanted, *[("2", "backward", second)] * 2])
    assert [call.phase for call in profile.calls].count("update") == 1
    assert profile.skipped == 0
    assert 1e7 < profile.peak < 1e12
    assert profile.seconds > 0
    assert "ONNX Runtime runs none of it" in str(profile)
    assert " more " in profile.table(1)
    assert " more " not in profile.table(None)


@each_choice
def test_the_runtimes_nodes_are_timed_under_any_name(kernels):
    nodes = "h = MatMul(X, w) out = Atan(h)"
    model = parse(f"g (float[n, 4] X) => (float[n, 3] out) {{ {nodes} }}", w=weights(4, 3))
    model.graph.node[1].name = name = '<b>"an\\gle"\n'
    profile = Trainer(model, "cross_entropy", threads=1, kernels=kernels).profile(*blobs())
    (call,) = [call for call in profile.calls if call.kernel == "Atan"]
    assert (call.layer, call.phase, call.on_runtime) == (name, "forward", True)
    assert any(call.layer == name and call.phase == "backward" for call in profile.calls)
    assert "Atan (runtime)" in profile.table(None)
    assert "<b>" not in profile._repr_html_()
    assert (profile.peak is None) == (kernels == "standard")


def test_a_loops_body_is_not_counted_twice():
    nodes = (
        "t = Transpose<perm=[1, 0, 2]>(X) a, h = RNN<hidden_size=3>(t, w, r) out = Squeeze(h, z)"
    )
    arrays = {"w": weights(1, 3, 2), "r": weights(1, 3, 3), "z": [0]}
    model = parse(f"g (float[n, 2, 2] X) => (float[n, 3] out) {{ {nodes} }}", **arrays)
    X, y = blobs()
    trainer = Trainer(model, "cross_entropy", threads=1, kernels="standard")
    kernels = [call.kernel for call in trainer.profile(X.reshape(-1, 2, 2), y).calls]
    assert "Scan" in kernels
    assert "Tanh" not in kernels


def tagger():
    nodes = "e = Gather(table, X) h = MatMul(e, a) t = Tanh(h) out = MatMul(t, b)"
    arrays = {"table": weights(20, 256), "a": weights(256, 256), "b": weights(256, 5)}
    model = parse(f"g (int64[n, s] X) => (float[n, s, 5] out) {{ {nodes} }}", **arrays)
    return Trainer(model, losses.CrossEntropy(ignore_index=-100), threads=1, kernels="native")


def test_the_share_that_is_skipped_is_that_of_the_labels_that_do_not_count():
    X = RNG.randint(20, size=(8, 64), dtype=np.int64)
    y = np.where(np.arange(64) % 4 == 0, X % 5, -100)
    assert tagger().profile(X, y).skipped == pytest.approx(0.75)


def test_a_loss_that_is_fused_with_its_layer_counts_for_that_layer():
    model = layers.sequential([layers.Linear(8), layers.Tanh(), layers.Linear(4096)], 4, seed=0)
    calls = Trainer(model, "cross_entropy", threads=1, kernels="native").profile(*blobs()).calls
    fused = {(call.layer, call.phase) for call in calls if call.kernel.startswith("linear_cross")}
    assert fused == {("2", "forward"), ("2", "backward")}


def test_a_batch_that_gives_no_step_is_refused():
    X = np.zeros((2, 7), np.int64)
    with pytest.raises(ValueError, match="no rows"):
        tagger().profile(X[:0], X[:0])
    with pytest.raises(ValueError, match="No label"):
        tagger().profile(X, X - 100)


def test_a_device_is_refused_with_advice(accelerator):
    with pytest.raises(ValueError, match="Nsight"):
        Trainer(mlp(), "cross_entropy", device=accelerator).profile(*blobs())
