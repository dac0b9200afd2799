import pickle
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from ortdata import OrtDataLoader, Trainer, optim
from ortdata import layers as nn
from ortdata._backends.serializing import serialize
from ortdata._step import scaling as _scaling
from ortdata._step.graphs import step_graph
from ortdata._step.layout import next_name
from ortdata._step.scalars import scalar_table
from ortdata._step.signature import Field
from ortdata._step.terms import TARGET
from tests.models import assert_same_parameters, blobs, linear, mlp, parse

X, y = blobs()
TYPES = {
    "float16": np.float16,
    "bfloat16": helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16),
}
each_precision = pytest.mark.parametrize("precision", TYPES)


def cnn():
    stack = [nn.Conv(4, 3, padding=1), nn.BatchNorm(), nn.ReLU(), nn.MaxPool(2), nn.Flatten()]
    return nn.sequential([*stack, nn.Linear(3)], (1, 2, 2), seed=0)


def scale_of(trainer):
    return trainer._state.read(slots=True)[_scaling.SCALE].item()


def change_in_a_step(trainer, *batch):
    before = trainer.get_parameters()
    trainer.step(*batch)
    return {name: before[name] - x for name, x in trainer.get_parameters().items()}


@each_precision
def test_a_step_rounds_what_goes_into_and_comes_out_of_each_product(precision, device):
    def rounded(x):
        return x.astype(TYPES[precision]).astype(np.float32)

    rng = np.random.RandomState(0)
    u, v, target = (rng.normal(size=s).astype("f4") / 4 for s in ((4, 5), (5, 2), (96, 2)))
    graph = "g (float[n, 4] X) => (float[n, 2] z) { a = MatMul(X, u) h = Tanh(a) z = MatMul(h, v) }"
    scale = 2**16 if precision == "float16" else 1
    hidden = np.tanh(rounded(rounded(X) @ rounded(u)))
    error = rounded(rounded(hidden) @ rounded(v)) - target
    grad = rounded(2 * scale * error / error.size)
    inner = rounded(rounded(grad @ rounded(v).T) * (1 - hidden**2))
    wanted = {"u": rounded(rounded(X).T @ inner), "v": rounded(rounded(hidden).T @ grad)}
    wanted = {name: x / scale for name, x in wanted.items()}

    model = parse(graph, u=u, v=v)
    trainer = Trainer(model, optimizer=optim.SGD(1.0), precision=precision, device=device)
    exact = trainer.gradients(X, target)[1]
    assert_same_parameters(change_in_a_step(trainer, X, target), wanted, 1e-7)
    assert all(abs(exact[name] - wanted[name]).max() > 5e-6 for name in exact)


@each_precision
@pytest.mark.parametrize(("model", "rows"), [(mlp, X), (cnn, X.reshape(-1, 1, 2, 2))])
def test_it_learns_as_float32_does_and_exports_float32(model, rows, precision, device):
    found, wanted = (
        Trainer(model(), "cross_entropy", optim.Adam(0.02), precision=p, device=d, threads=1)
        for p, d in ((precision, device), (None, "cpu"))
    )
    for trainer in found, wanted:
        trainer.fit(OrtDataLoader(rows, y, batch_size=32, seed=0), 20)
    assert found.history["loss"] != wanted.history["loss"]
    np.testing.assert_allclose(found.history["loss"], wanted.history["loss"], atol=0.03)
    assert found.history["loss"][-1] < 0.4 * found.history["loss"][0]
    exported = found.to_onnx()
    assert {weight.data_type for weight in exported.graph.initializer} <= {1, 7, 9}
    np.testing.assert_allclose(Trainer(exported).predict(rows), found.predict(rows), atol=0.02)


@each_precision
@pytest.mark.parametrize(("model", "rows"), [(mlp, X), (cnn, X.reshape(-1, 1, 2, 2))])
def test_the_graph_with_a_gpus_16_bit_kernels_gives_the_same_step(model, rows, precision):
    """ONNX's own evaluator has those kernels, which the runtime lacks on the CPU."""
    trainer = Trainer(model(), "cross_entropy", optim.SGD(1.0), precision=precision)
    recipe, state = trainer._recipe, trainer._state
    recipe = replace(recipe, precision=replace(recipe.precision, has_kernels=True))
    batch = {"X": rows[:32], TARGET: y[:32]}
    signature = tuple(Field(name, x.dtype, x.shape) for name, x in batch.items())
    step = serialize(step_graph(recipe, signature).outputs).model
    onnx.checker.check_model(step, full_check=True)
    scalars = scalar_table(recipe.optimizer, recipe.layout, 0, 1.0)[0]
    feeds = batch | state.on_host() | {name: scalars[name] for name in scalars.dtype.names}
    name = recipe.layout.trained[0].name
    (found,) = ReferenceEvaluator(step).run([next_name(name)], feeds)
    before = feeds[name].copy()
    trainer.step(*batch.values())
    wanted = state.on_host()[name]
    assert np.linalg.norm(found - wanted) < 0.02 * np.linalg.norm(before - wanted)


@each_precision
def test_master_weights_take_updates_that_16_bits_would_lose(precision, device):
    model, rate = linear(np.float32([[1]])), optim.SGD(2.0**-20)
    trainer = Trainer(model, lambda z, y: z / 4, rate, precision=precision, device=device)
    trainer.fit(OrtDataLoader(np.ones((8, 1)), np.zeros(8), batch_size=1))
    assert trainer.get_parameters()["w"].item() == 1 - 2.0**-19


def test_loss_scaling_keeps_a_gradient_that_float16_cannot_hold(device):
    assert np.float16(2.0**-30) == 0
    model, loss = linear(np.float32([[0]])), lambda z, y: z * 2.0**-30
    trainer = Trainer(model, loss, optim.SGD(1.0), precision="float16", device=device)
    assert change_in_a_step(trainer, [[1.0]], [0.0])["w"].item() == 2.0**-30


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_overflow_halves_the_scale_and_changes_nothing_else(accumulate, device):
    model, momentum = linear(np.float32([[0]])), optim.SGD(1.0, momentum=0.5)
    trainer = Trainer(model, lambda z, y: z * 4, momentum, precision="float16", device=device)
    rows = OrtDataLoader(np.ones((accumulate, 1)), np.zeros(accumulate), batch_size=1)
    # The scaled gradient fits from 4 * 2**13 down.
    trainer.fit(rows, 3, accumulate=accumulate)
    assert (scale_of(trainer), trainer.get_parameters()["w"].item()) == (2**13, 0)
    trainer.fit(rows, 2, accumulate=accumulate)
    assert (scale_of(trainer), trainer.get_parameters()["w"].item()) == (2**13, -4 - 6)


def test_the_scale_doubles_after_2000_sound_steps():
    trainer = Trainer(linear(np.float32([[0]])), lambda z, y: z / 8, precision="float16")
    trainer.fit(OrtDataLoader(np.ones((1999, 1)), np.zeros(1999), batch_size=1))
    assert scale_of(trainer) == 2**16
    trainer.step([[1.0]], [0.0])
    assert scale_of(trainer) == 2**17


def test_inputs_past_float16s_range_are_an_error_and_not_skipped_for_ever(device):
    trainer = Trainer(linear(np.float32([[1]])), precision="float16", device=device)
    with pytest.raises(ValueError, match=r"diverged.*scale the inputs"):
        trainer.fit(OrtDataLoader([[1e5]], [0.0]))
    assert trainer.get_parameters()["w"].item() == 1


@each_precision
def test_checkpoints_and_pickles_keep_the_precision_and_the_scale(precision, tmp_path):
    trainer = Trainer(mlp(), "squared_error", precision=precision, tf32=False)
    target = np.eye(3)[y] * 50
    for _ in range(3):
        trainer.step(X, target)
    trainer.save(tmp_path / "saved")
    twins = [Trainer.load(tmp_path / "saved"), pickle.loads(pickle.dumps(trainer))]
    for each in trainer, *twins:
        each.fit([(X, target)], 5)
    for twin in twins:
        assert twin._model.settings == trainer._model.settings
        assert_same_parameters(twin, trainer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "half"}, "must be 'float16', 'bfloat16' or None"),
        ({"precision": np.float16}, "must be 'float16', 'bfloat16' or None"),
        ({"tf32": "no"}, "must be True or False"),
        ({"model": mlp(dtype=np.float64), "precision": "float16"}, "needs float32 weights"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Trainer(**{"model": mlp()} | options)


@pytest.mark.training_runtime
def test_onnxruntimes_own_gradients_are_refused():
    with pytest.raises(ValueError, match="needs autodiff='ortdata'"):
        Trainer(mlp(), precision="float16", autodiff="onnxruntime")
