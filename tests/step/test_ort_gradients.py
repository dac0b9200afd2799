import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from ortdata import OrtDataLoader, Trainer, layers, losses, optim
from ortdata._ir.walk import computing
from ortdata._runtime import training as _training
from ortdata._step import ENGINES
from ortdata._step import ort_gradients as _foreign
from ortdata._step.ort_sound_nodes import SOUND
from ortdata.training import _settings
from tests.autodiff.rules import harness
from tests.autodiff.rules.test_rules import CASES
from tests.models import assert_same_parameters, blobs, mlp, parse

needs_training = pytest.mark.training_runtime
X, LABELS = blobs(24)
TARGETS = np.random.RandomState(1).uniform(size=(24, 3))
WEIGHTS = np.random.RandomState(2).uniform(size=24)


def pair(model, *args, **options):
    engines = ("onnxruntime", "ortdata")
    return [Trainer(model, *args, autodiff=name, threads=1, seed=0, **options) for name in engines]


def assert_same_gradients(trainers, *batch):
    (loss, found), (wanted_loss, wanted) = (trainer.gradients(*batch) for trainer in trainers)
    assert loss == pytest.approx(wanted_loss, rel=1e-5)
    assert_same_parameters(found, wanted, 1e-5)


def random(*shape):
    return np.random.RandomState(sum(shape)).normal(size=shape).astype(np.float32)


@pytest.fixture
def without_training(monkeypatch):
    monkeypatch.setattr(_training, "HAS_TRAINING", False)
    monkeypatch.setattr(_settings, "HAS_TRAINING", False)


@pytest.mark.usefixtures("without_training")
def test_without_the_package_says_what_to_install():
    with pytest.raises(ImportError, match="ORTDATA_RUNTIME=onnxruntime-training-cpu pip install"):
        Trainer(mlp(), autodiff="onnxruntime")


@pytest.mark.usefixtures("without_training")
def test_a_stored_trainer_opens_without_the_package(tmp_path, monkeypatch):
    trainer = Trainer(mlp())
    vars(trainer._model._given)["autodiff"] = "onnxruntime"
    with monkeypatch.context() as where_it_was_saved:
        where_it_was_saved.setattr(_training, "HAS_TRAINING", True)
        trainer.save(tmp_path / "saved")
        pickled = pickle.dumps(trainer)
    for load in (lambda: pickle.loads(pickled), lambda: Trainer.load(tmp_path / "saved")):
        with pytest.warns(UserWarning, match="continues with autodiff='ortdata'"):
            assert load().step(X, TARGETS) == Trainer(mlp()).step(X, TARGETS)


def test_an_unknown_engine_is_refused():
    with pytest.raises(ValueError, match="autodiff is 'torch', but must be"):
        Trainer(mlp(), autodiff="torch")


@needs_training
@pytest.mark.parametrize("op", SOUND)
def test_the_builder_is_right_wherever_it_is_used(op, monkeypatch):
    asked, ask = Counter(), _foreign._ask

    def counting(wanted, node, *grads):
        asked[node.op] += 1
        return ask(wanted, node, *grads)

    monkeypatch.setattr(_foreign, "_ask", counting)
    monkeypatch.setattr(harness, "gradients", _foreign.foreign_gradients)
    for case in CASES:
        if case.op == op:
            harness.check(case, dynamic_shapes=False)
    assert asked[op]


@needs_training
def test_the_step_runs_the_packages_kernels(monkeypatch, capfd):
    used = set()

    def recording(loss, parameters):
        grads = _foreign.foreign_gradients(loss, parameters)
        used.update(node.op for node in computing(grads))
        return grads

    monkeypatch.setitem(ENGINES, "onnxruntime", recording)
    trainer = Trainer(mlp(hidden=7), autodiff="onnxruntime")
    pickle.loads(pickle.dumps(trainer)).step(X, TARGETS)
    assert "TanhGrad" in used
    assert capfd.readouterr().err == ""


@needs_training
@pytest.mark.parametrize("loss", [*losses._BY_NAME, lambda out, y: (out - y) * out.detach()])
def test_every_loss_with_penalties_and_sample_weights(loss):
    model, rows, y = mlp(), X, LABELS if loss == "hinge" else TARGETS
    if loss == "ctc":
        model = layers.sequential([layers.Linear(3)], (4, 1), seed=0)
        rows, y = X[..., None], 1 + LABELS[:, None] % 2
    elif loss == "next_token":
        model = layers.sequential([layers.Linear(3)], (4, 1), seed=0)
        rows, y = X[..., None], (X > 0).astype(int)
    trainers = pair(model, loss, penalty=[losses.L1(0.01), losses.L2(0.1)])
    assert_same_gradients(trainers, rows, y, WEIGHTS)


@needs_training
@pytest.mark.parametrize(
    ("optimizer", "accumulate"),
    [(optim.SGD(0.1, 0.9), 2), (optim.AdamW(), 1), (optim.RMSprop(), 1), (optim.Adagrad(), 1)],
)
def test_fit_reaches_the_same_weights(optimizer, accumulate):
    trainers = pair(mlp(), "cross_entropy", optimizer)
    for trainer in trainers:
        trainer.fit(OrtDataLoader(X, LABELS, batch_size=10, seed=0), 2, accumulate=accumulate)
    assert_same_parameters(*trainers, 1e-5)


@needs_training
def test_a_broadcast_between_differently_named_lengths():
    model = parse(
        """positions (float[rows, n, 4] X) => (float[rows, n, 4] out) {
            zero = Constant<value_ints = [0]>()
            one = Constant<value_ints = [1]>()
            length = Shape<start = 1, end = 2>(X)
            used = Slice(table, zero, length, one)
            moved = Add(X, used)
            out = Tanh(moved)
        }""",
        table=random(1, 9, 4),
    )
    trainers = pair(model)
    for rows, length in [(3, 5), (2, 1), (1, 7)]:
        assert_same_gradients(trainers, random(rows, length, 4), random(rows, length, 4) ** 2)


@needs_training
def test_the_operators_that_the_builder_fails_on():
    model = parse(
        """faults (float[rows, 2, 6, 6] X) => (float[rows, 3, 2, 2] out) {
            features = Conv(X, kernel)
            normal = BatchNormalization(features, scale, bias, mean, variance)
            curved = Gelu<approximate = "tanh">(normal)
            pooled = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(curved)
            kept = Dropout(pooled)
            out = LayerNormalization<axis = 2>(kept, gain)
        }""",
        kernel=random(3, 2, 3, 3),
        scale=random(3),
        bias=random(3) + 1,
        mean=random(3) - 1,
        variance=random(3) ** 2 + 1,
        gain=random(2, 2),
    )
    trainers = pair(model)
    for rows in range(1, 7):
        assert_same_gradients(trainers, random(rows, 2, 6, 6), random(rows, 3, 2, 2))


@needs_training
def test_a_recurrent_model():
    stack = [layers.Embedding(9, 4), layers.LSTM(3), layers.Flatten(), layers.Linear(2)]
    model = layers.sequential(stack, 5, seed=0)
    assert_same_gradients(pair(model), np.arange(20).reshape(4, 5) % 9, random(4, 2))


@needs_training
@pytest.mark.parametrize("factor", [0.0, 0.9, 1.45, np.nan])
def test_one_wrong_parameter_fails_the_first_step(factor, monkeypatch):
    def wrong(loss, parameters):
        first, second, *rest = _foreign.foreign_gradients(loss, parameters)
        return [first, second * factor, *rest]

    monkeypatch.setitem(ENGINES, "onnxruntime", wrong)
    trainer = Trainer(mlp(), autodiff="onnxruntime")
    for _ in range(2):
        with pytest.raises(ValueError, match=f"'{trainer.trainable[1]}' fails a numerical check"):
            trainer.fit(OrtDataLoader(X, TARGETS))
    assert_same_parameters(trainer, Trainer(mlp()))


@needs_training
def test_either_slope_at_a_kink_passes_the_check():
    text = "kink (float[n, 1] X) => (float[n, 1] out) { h = Mul(X, w)  out = Relu(h) }"
    with pytest.MonkeyPatch.context() as patch:
        # At zero ortdata takes Relu's left slope. This is the right one.
        patch.setitem(ENGINES, "onnxruntime", lambda _, weights: [weights[0] - 2])
        trainer = Trainer(parse(text, w=np.zeros(1, np.float32)), autodiff="onnxruntime")
        assert trainer.gradients([[1.0]], [[1.0]])[1]["w"] == -2


@needs_training
def test_needs_no_torch():
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "from ortdata import Trainer, layers\n"
        "model = layers.sequential([layers.Linear(1)], 1)\n"
        "Trainer(model, autodiff='onnxruntime').step([[1.0]], [[2.0]])"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
