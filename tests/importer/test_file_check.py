"""What is trained is compared with the runtime's results on the file, on the first rows."""

import pickle

import numpy as np
import pytest

from ortdata import OrtDataLoader, Trainer, layers
from ortdata._autodiff import LOWERINGS
from ortdata._onnx.importer import import_model, importer
from ortdata._onnx.model import reference
from ortdata.training import _file_check
from tests.importer.files import normal, parse, run

X, EINSUM = normal(5, 3), 'Y = Einsum<equation = "bi,io->bo">(Z, V)'
REFUSAL = "another model than the file's: on the first rows, output 'Y' is off by"


def einsum(before="Z = MatMul(X, W)", **more):
    return parse(f"{before} {EINSUM}", W=(3, 400), V=(400, 2), **more)


@pytest.fixture
def wrong_einsum(monkeypatch):
    right = LOWERINGS["", "Einsum"]
    monkeypatch.setitem(LOWERINGS, ("", "Einsum"), lambda call: [right(call)[0] * 1.1])


@pytest.mark.usefixtures("wrong_einsum")
@pytest.mark.parametrize(
    "use",
    [
        lambda trainer: trainer.step(X, X[:, :2]),
        lambda trainer: trainer.fit(OrtDataLoader(X, X[:, :2])),
        lambda trainer: trainer.evaluate((X, X[:, :2])),
        lambda trainer: trainer.predict(X),
    ],
)
def test_a_wrong_lowering_is_refused_before_any_update(use):
    trainer = Trainer(einsum())
    for _ in range(2):
        with pytest.raises(ValueError, match=REFUSAL):
            use(trainer)
    assert trainer.steps == 0


@pytest.mark.usefixtures("wrong_einsum")
@pytest.mark.parametrize(
    "model",
    [
        einsum("H = MatMul(X, W) Z = Dropout(H, half, yes)", half=np.float32(0.5), yes=True),
        einsum(
            "H = MatMul(X, W) Z, m, v = BatchNormalization<training_mode = 1>(H, g, b, mean, var)",
            **{
                name: 1 + abs(normal(400, seed=n))
                for n, name in enumerate(["g", "b", "mean", "var"])
            },
        ),
        einsum(
            "x = Cast<to = 10>(X) h = MatMul(x, U) Z = Cast<to = 1>(h)",
            U=normal(3, 400).astype(np.float16),
        ),
        einsum(ports="(float[1, 3] X) => (float[1, 2] Y)"),
    ],
)
def test_the_check_sees_through_training_mode_halves_and_a_fixed_batch(model, monkeypatch):
    with pytest.raises(ValueError, match=REFUSAL):
        Trainer(model).predict(X)
    monkeypatch.undo()
    assert np.isfinite(Trainer(model).step(X, X[:, :2]))


@pytest.mark.usefixtures("wrong_einsum")
def test_the_check_feeds_the_file_its_constants():
    ports = "(float[N, 3] X, float S) => (float[N, 2] Y)"
    model = einsum("H = MatMul(X, W) Z = Mul(H, S)", ports=ports)
    with pytest.raises(ValueError, match=REFUSAL):
        Trainer(model, constants={"S": 2}).predict(X)


def test_weights_that_the_importer_mixes_up_are_refused(monkeypatch):
    def swapping(skeleton, weights):
        skeleton.graph.node[0].input[1], skeleton.graph.node[1].input[1] = "V", "W"
        return find_parameters(skeleton, weights)

    find_parameters = importer.find_parameters
    monkeypatch.setattr(importer, "find_parameters", swapping)
    with pytest.raises(ValueError, match=REFUSAL):
        Trainer(parse("Z = MatMul(X, W) Y = MatMul(Z, V)", W=(3, 3), V=(3, 3))).predict(X)


@pytest.mark.parametrize(
    ("link", "finder"), [("Softmax", "class_logits"), ("Sigmoid", "binary_logits")]
)
def test_a_link_that_is_wrongly_removed_is_refused(link, finder, monkeypatch):
    monkeypatch.setattr(_file_check, finder, lambda probabilities: probabilities)
    with pytest.raises(ValueError, match="the probabilities that the loss reads from output 'Y'"):
        Trainer(parse(f"Z = MatMul(X, W) Y = {link}(Z)", W=(3, 3))).predict(X)


@pytest.mark.parametrize("bias", [-12, -17, -40, -120])
def test_a_model_that_is_sure_of_no_label_raises_no_alarm(bias):
    model = parse("Z = Gemm(X, W, B) Y = Sigmoid(Z)", W=(3, 3), B=normal(3) + bias)
    logits = X @ normal(3, 3, seed=1) + normal(3) + bias
    loss = Trainer(model, "binary_cross_entropy").step(X, np.ones((5, 3)))
    assert loss == pytest.approx(np.logaddexp(0, -logits).mean(), rel=1e-4)


def test_weights_may_be_set_before_the_first_batch():
    trainer = Trainer(einsum())
    trainer.set_parameters({"V": np.zeros((400, 2))})
    assert not trainer.predict(X).any()


@pytest.mark.parametrize(
    "before",
    [
        "H = MatMul(X, W) R = RandomNormalLike(H) Z = Add(H, R)",
        'H = Einsum<equation = "bi,io->bo">(X, W) S = Mul(H, huge) Z = Sin(S)',
        "H = MatMul(X, W) q, s, z = DynamicQuantizeLinear(H) Z = DequantizeLinear(q, s, z)",
    ],
)
def test_chance_and_rounding_raise_no_alarm(before):
    assert np.isfinite(Trainer(einsum(before, huge=np.float32(1e7))).predict(X)).all()


@pytest.mark.stock_only
def test_activations_that_only_some_kernels_round_raise_no_alarm():
    settings = "K = 64, N = 64, bits = 4, block_size = 32, accuracy_level = 4"
    body = f"H = MatMul(X, W) Y = com.microsoft.MatMulNBits<{settings}>(H, Q, S)"
    packed = (
        np.random.RandomState(0).randint(256, size=(64, 2, 16), dtype=np.int64).astype(np.uint8)
    )
    model = parse(body, W=(3, 64), Q=packed, S=np.ones(128, "f"))
    assert np.isfinite(Trainer(model).predict(X)).all()


def test_a_model_is_ill_conditioned_only_if_the_runtime_differs_from_itself():
    model = einsum("H = MatMul(X, W) S = Mul(H, factor) Z = Sin(S)", factor=np.float32(1))
    for factor, is_refused in ((1, True), (1e7, False)):
        file = import_model(model).original
        file.weights["factor"] = np.array(factor, np.float32)
        (found,) = reference.run_file(file, ["Y"], {"X": X}, len(X))
        fault = reference.difference_from_file(file, {"X": X}, len(X), {"Y": found["Y"] + 1})
        assert bool(fault) == is_refused


def test_vectors_are_varied_too_as_a_quantized_model_has_no_other_floats():
    body = "H = Gather(B, I) S = Mul(H, factor) Y = Sin(S)"
    model = parse(
        f"{body} Z = Sigmoid(Y)", "(int64[N] I) => (float[N] Z)", B=(30,), factor=np.float32(1e7)
    )
    file, feeds = import_model(model).original, {"I": np.arange(3)}
    (found,) = reference.run_file(file, ["Z"], feeds, 3)
    assert reference.difference_from_file(file, feeds, 3, {"Z": found["Z"] + 0.1}) is None


def test_a_file_that_the_runtime_cannot_load_still_trains():
    body = 'x = Cast<to = 11>(X) h = Einsum<equation = "bi,io->bo">(x, W) Y = Mish(h)'
    model = parse(body, "(float[N, 3] X) => (double[N, 2] Y)", W=normal(3, 2).astype(float))
    with pytest.raises(Exception, match="NOT_IMPLEMENTED"):
        run(model, X)
    assert np.isfinite(Trainer(model).step(X, X[:, :2]))


def test_the_check_runs_once_and_only_where_something_changed(monkeypatch):
    calls, run_file = [], reference.run_file
    monkeypatch.setattr(reference, "run_file", lambda *args: calls.append(1) or run_file(*args))
    plain = parse("H = MatMul(X, W) Z = Relu(H) Y = Gemm(Z, V)", W=(3, 4), V=(4, 2))
    for model in (plain, layers.sequential([layers.LayerNorm(), layers.Linear(2)], 3)):
        Trainer(model).step(X, X[:, :2])
    assert not calls
    trainer = Trainer(einsum())
    trainer.step(X, X[:, :2])
    trainer.trainable = ["V"]
    trainer.predict(X)
    pickle.loads(pickle.dumps(trainer)).predict(X)
    assert len(calls) == 1
