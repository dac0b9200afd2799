import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import mean_pinball_loss

from ortdata import Trainer, layers, losses
from tests.models import blobs, linear, mlp, parse

RNG = np.random.RandomState(0)
X, W = RNG.normal(size=(12, 4)), RNG.normal(size=(4, 3))
REAL, LABELS = RNG.normal(size=(12, 3)), RNG.randint(3, size=12, dtype=np.int64)
PROBABILITIES, FLAGS = (
    RNG.dirichlet(np.ones(3), 12),
    RNG.randint(2, size=(12, 3), dtype=np.int64).astype(float),
)
CLASS_WEIGHT = [0.5, 2.0, 1.0]
EACH = {"reduction": "none"}


def smoothed(z, y):
    weight = torch.tensor(CLASS_WEIGHT, dtype=z.dtype)
    return F.cross_entropy(z, y, weight, label_smoothing=0.2, **EACH)


def _with_column_means(z, y):
    return torch.arange(3) * torch.cat([z, y]).mean(0) + z


SMOOTHED = losses.CrossEntropy(class_weight=CLASS_WEIGHT, label_smoothing=0.2)
AGAINST_TORCH = [
    ("squared_error", REAL, lambda z, y: F.mse_loss(z, y, **EACH)),
    ("absolute_error", REAL, lambda z, y: F.l1_loss(z, y, **EACH)),
    ("huber", REAL, lambda z, y: F.huber_loss(z, y, **EACH)),
    (losses.Huber(0.3), REAL, lambda z, y: F.huber_loss(z, y, delta=0.3, **EACH)),
    (losses.Quantile(0.9), REAL, lambda z, y: torch.maximum(0.9 * (y - z), 0.1 * (z - y))),
    ("poisson", FLAGS * 3, lambda z, y: F.poisson_nll_loss(z, y, **EACH)),
    ("cross_entropy", LABELS, lambda z, y: F.cross_entropy(z, y, **EACH)),
    ("cross_entropy", PROBABILITIES, lambda z, y: F.cross_entropy(z, y, **EACH)),
    (SMOOTHED, LABELS, smoothed),
    (SMOOTHED, PROBABILITIES, smoothed),
    ("binary_cross_entropy", FLAGS, lambda z, y: F.binary_cross_entropy_with_logits(z, y, **EACH)),
    ("hinge", FLAGS, lambda z, y: (1 - (2 * y - 1) * z).relu()),
    ("hinge", FLAGS * 2 - 1, lambda z, y: (1 - y * z).relu()),
    ("hinge", LABELS, lambda z, y: F.multi_margin_loss(z, y, **EACH)),
    (lambda z, y: ((z - y) ** 2 + 1).log(), REAL, lambda z, y: ((z - y) ** 2).log1p()),
    (lambda z, y: (z - y).op("Softplus").op("Mish"), REAL, lambda z, y: F.mish(F.softplus(z - y))),
    (lambda z, y: z.op("Einsum", y, equation="ij,ij->i"), REAL, lambda z, y: (z * y).sum(1)),
    (lambda z, y: (y != 0).where((z - y) ** 2, 0), FLAGS, lambda z, y: y * (z - y) ** 2),
    (lambda z, y: (y == y * y).where(z, -z), FLAGS * 2, lambda z, y: (1 - y) * z),
    (lambda z, y: np.arange(3) * z.graph.concat([z, y], 0).mean(0) + z, REAL, _with_column_means),
]


@pytest.mark.parametrize(("loss", "y", "expected"), AGAINST_TORCH)
@pytest.mark.parametrize("weights", [None, RNG.uniform(0, 2, 12)], ids=["plain", "weighted"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_loss_and_gradient_equal_torch(loss, y, expected, weights, dtype, tolerance):
    w = torch.tensor(W, requires_grad=True)
    rows = expected(torch.tensor(X) @ w, torch.tensor(y)).reshape(12, -1).mean(1)
    shares = torch.tensor(np.ones(12) if weights is None else weights)
    wanted = (rows * shares).sum() / shares.sum()
    wanted.backward()

    trainer = Trainer(linear(W.astype(dtype)), loss)
    value, grads = trainer.gradients(X, y, weights)
    assert value == pytest.approx(wanted.item(), rel=tolerance)
    assert trainer.evaluate([(X, y, weights)]) == pytest.approx(wanted.item(), rel=tolerance)
    np.testing.assert_allclose(grads["w"], w.grad, atol=tolerance * 10)


def test_quantile_equals_scikit_learn():
    value = Trainer(linear(W), losses.Quantile(0.2)).evaluate((X, REAL))
    assert value == pytest.approx(mean_pinball_loss(REAL, X @ W, alpha=0.2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("loss", "link", "y", "value", "grad"),
    [
        ("cross_entropy", [], [1], 2e4, [1, -1]),
        ("cross_entropy", [layers.Softmax()], [1], 2e4, [1, -1]),
        ("cross_entropy", [layers.Softmax()], [[0.0, 1.0]], 2e4, [1, -1]),
        ("cross_entropy", [], [0], 0, [0, 0]),
        ("binary_cross_entropy", [], [[0, 1]], 1e4, [0.5, -0.5]),
        ("binary_cross_entropy", [layers.Sigmoid()], [[0, 1]], 1e4, [0.5, -0.5]),
        ("binary_cross_entropy", [], [[1, 0]], 0, [0, 0]),
    ],
)
def test_stable_at_huge_logits(loss, link, y, value, grad, dtype):
    trainer = Trainer(
        layers.sequential([layers.Linear(2, bias=False), *link], 1, dtype=dtype), loss
    )
    trainer.set_parameters({"0.weight": [[1e4, -1e4]]})
    found, grads = trainer.gradients([[1.0]], y)
    assert found == pytest.approx(value, abs=1e-6)
    np.testing.assert_allclose(grads["0.weight"], [grad], atol=1e-6)


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
@pytest.mark.parametrize("output", ["[n] out", "[n, 1] out"])
def test_a_row_of_no_weight_gives_no_gradient(shape, output):
    w = np.float32([1, 2] if output == "[n] out" else [[1], [2]])
    trainer = Trainer(parse(f"g (float[n, 2] X) => (float{output}) {{ out = MatMul(X, w) }}", w=w))
    loss, grads = trainer.gradients(np.eye(2), np.zeros(shape), np.reshape([1, 0], shape))
    assert loss == 1
    assert grads["w"].ravel().tolist() == [2, 0]


@given(st.lists(st.integers(0, 3), min_size=12, max_size=12).filter(any), st.integers(-60, 60))
def test_whole_weights_equal_repeated_rows_at_any_scale(counts, exponent):
    weighted = REPEATS.gradients(X, LABELS, np.multiply(counts, 10.0**exponent))
    repeated = REPEATS.gradients(X.repeat(counts, 0), LABELS.repeat(counts))
    assert weighted[0] == pytest.approx(repeated[0], rel=1e-5)
    np.testing.assert_allclose(weighted[1]["w"], repeated[1]["w"], atol=1e-5)


@pytest.mark.parametrize("weight", [1e-42, 3e38])
def test_float32_weights_may_sum_to_a_number_beyond_its_range(weight):
    weighted = REPEATS.gradients(X, LABELS, np.full(12, weight, np.float32))
    plain = REPEATS.gradients(X, LABELS)
    assert weighted[0] == pytest.approx(plain[0], rel=1e-5)
    np.testing.assert_allclose(weighted[1]["w"], plain[1]["w"], atol=1e-5)


def test_a_misspelt_operator_is_named():
    with pytest.raises(ValueError, match="'SoftPlus' is not the name of a standard ONNX operator"):
        Trainer(linear(W), lambda z, y: (z - y).op("SoftPlus")).step(X, REAL)


REPEATS = Trainer(linear(W.astype(np.float32)), "cross_entropy")
PER_POSITION = "g (float[n, 5, 4] X) => (float[n, 5, 3] out) { out = MatMul(X, w) }"
PER_PIXEL = """g (float[n, 5, 4] X) => (float[n, 3, 5] out) {
    z = MatMul(X, w) out = Transpose<perm=[0, 2, 1]>(z) }"""


@pytest.mark.parametrize("graph", [PER_POSITION, PER_PIXEL])
def test_the_class_axis_is_found_from_the_shapes(graph):
    rows, labels = RNG.normal(size=(2, 5, 4)), RNG.randint(3, size=(2, 5), dtype=np.int64)
    wanted = F.cross_entropy(torch.tensor(rows @ W).reshape(10, 3), torch.tensor(labels.ravel()))
    trainer = Trainer(parse(graph, w=W.astype(np.float32)), "cross_entropy")
    assert trainer.evaluate((rows, labels)) == pytest.approx(wanted.item(), rel=1e-5)


def test_an_open_class_axis_must_be_stated():
    model = parse(PER_POSITION.replace("5", "3"), w=W.astype(np.float32))
    batch = np.ones((2, 3, 4)), np.zeros((2, 3), int)
    with pytest.raises(ValueError, match=r"CrossEntropy\(axis="):
        Trainer(model, "cross_entropy").step(*batch)
    wanted = -torch.tensor(W.sum(0)).log_softmax(0)[0].item()
    found = Trainer(model, losses.CrossEntropy(axis=-1)).step(*batch)
    assert found == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("loss", ["errors", losses.ModelOutput("errors")])
def test_a_model_may_compute_its_own_loss(loss):
    graph = """g (double[n, 4] X, double[n, 3] t) => (double[n, 3] errors, double[n, 3] out) {
        out = MatMul(X, w) d = Sub(out, t) errors = Mul(d, d) }"""
    own, weights = Trainer(parse(graph, w=W), loss), np.arange(12)
    wanted = Trainer(linear(W)).gradients(X, REAL, weights)
    for found in own.gradients(X, REAL, weights), own.gradients({"X": X, "t": REAL}, None, weights):
        assert found[0] == pytest.approx(wanted[0])
        np.testing.assert_allclose(found[1]["w"], wanted[1]["w"])
    np.testing.assert_allclose(own.predict(X), X @ W)


def test_a_scalar_loss_refuses_sample_weights():
    trainer = Trainer(linear(W), lambda z, y: ((z - y) ** 2).mean())
    assert trainer.evaluate((X, REAL)) == pytest.approx(((X @ W - REAL) ** 2).mean())
    with pytest.raises(ValueError, match="a value for each of the 12 rows"):
        trainer.step(X, REAL, np.ones(12))


@pytest.mark.parametrize("hidden", [8, 3000], ids=["packed", "apart"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_penalties_add_to_the_training_loss_alone(hidden, dtype):
    model, batch = mlp(dtype=dtype, hidden=hidden), blobs()
    plain = Trainer(model, "cross_entropy")
    both = [losses.L1(0.01), losses.L2(0.1, ["*.weight"])]
    penalised = Trainer(model, "cross_entropy", penalty=both)
    (loss, grads), (found, found_grads) = plain.gradients(*batch), penalised.gradients(*batch)
    for name, w in plain.get_parameters().items():
        l2 = 0.1 * name.endswith("weight")
        loss += 0.01 * abs(w).sum() + l2 * (w**2).sum()
        wanted = grads[name] + 0.01 * np.sign(w) + 2 * l2 * w
        np.testing.assert_allclose(found_grads[name], wanted, atol=1e-6)
    assert found == pytest.approx(loss, rel=1e-5)
    assert penalised.evaluate(batch) == plain.evaluate(batch)
    assert penalised.step(*batch) == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        ("squared_error", LABELS, r"shape \(12,\).*\(12, 3\).*loss='cross_entropy'"),
        ("squared_error", REAL[:, :2], r"shape \(12, 2\).*\(12, 3\)"),
        ("cross_entropy", REAL[:, :2], "class indices"),
        ("cross_entropy", LABELS + 1, "y holds 3 in row .* from 0 to 2"),
        ("cross_entropy", LABELS - 1, "y holds -1 in row"),
        ("cross_entropy", LABELS / 2, "y holds 0.5 in row .* integers"),
        ("cross_entropy", REAL, "probabilities"),
        (losses.CrossEntropy(class_weight=[1, 2]), LABELS, "2 numbers.*3 classes"),
        ("binary_cross_entropy", FLAGS * 2, "from 0 to 1"),
        ("poisson", -FLAGS, "not negative"),
        ("hinge", FLAGS / 2, "labels of 1, and 0 or -1"),
    ],
)
def test_a_wrong_target_is_refused_before_any_update(loss, y, message):
    trainer = Trainer(linear(W), loss)
    with pytest.raises(ValueError, match=message):
        trainer.step(X, y)
    np.testing.assert_array_equal(trainer.get_parameters()["w"], W)


def test_one_score_is_not_a_choice_of_classes():
    with pytest.raises(ValueError, match="binary_cross_entropy"):
        Trainer(linear(W[:, :1]), "cross_entropy").step(X, LABELS * 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: losses.Huber(0),
        lambda: losses.Quantile(1),
        lambda: losses.CrossEntropy(label_smoothing=2),
        lambda: losses.CrossEntropy(class_weight=[1, -1]),
        lambda: losses.CrossEntropy(class_weight={0: 1}),
        lambda: losses.L2(float("nan")),
    ],
)
def test_bad_options_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()
