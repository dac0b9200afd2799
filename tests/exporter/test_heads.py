"""However a model ends, the estimator, its export and the loss see the same probabilities."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier

from ortdata import OrtClassifier, OrtMLPClassifier, Trainer, optim
from ortdata._onnx.exporter import Head, usual_loss
from ortdata._onnx.importer import import_model
from tests.importer.files import normal, parse, run

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = normal(24, 4)
NUMBERS = {"one": np.float32(1), "half": np.float32(0.5), "last": [-1], "second": [1]}
SOFTMAXES = [
    "Y = Identity(Z)",
    "Y = Softmax(Z)",
    "Y = LogSoftmax(Z)",
    "P = Softmax(Z) Y = Log(P)",
    "L = LogSoftmax(Z) Y = Exp(L)",
    "P = Softmax(Z) Y = Mean(P, P)",
    "T = Transpose(Z) P = Softmax<axis = 0>(T) Y = Transpose(P)",
    "M = ReduceMax(Z, last) D = Sub(Z, M) E = Exp(D) S = ReduceSum(E, last) Y = Div(E, S)",
    "E = Exp(Z) S = ReduceSum(E, last) R = Reciprocal(S) Y = Mul(R, E)",
    "E = Exp(Z) S = ReduceSum<keepdims = 0>(E, last) U = Unsqueeze(S, last) Y = Div(E, U)",
    "E = Exp(Z) Y = LpNormalization<p = 1>(E)",
    "S = ReduceLogSumExp(Z, last) L = Sub(Z, S) Y = Exp(L)",
    "E = Exp(Z) S = ReduceSum(E, last) G = Log(S) L = Sub(Z, G) Y = Exp(L)",
]
SIGMOIDS = [
    "Y = Identity(Z)",
    "Y = Sigmoid(Z)",
    "P = Sigmoid(Z) Y = Log(P)",
    "N = Neg(Z) S = Softplus(N) Y = Neg(S)",
    "N = Neg(Z) E = Exp(N) S = Add(one, E) Y = Div(one, S)",
    "E = Exp(Z) S = Add(E, one) Y = Div(E, S)",
    "H = Mul(Z, half) T = Tanh(H) S = Add(T, one) Y = Mul(half, S)",
    "N = Neg(Z) P = Sigmoid(N) Y = Sub(one, P)",
    "H = Mul(Z, half) N = Neg(H) C = Concat<axis = 1>(N, H) L = LogSoftmax(C) "
    "Y = Gather<axis = 1>(L, second)",
]


def ending_in(ending, width):
    ports = "(float[N, 4] X) => (float[N, M] Y)"
    return parse(f"Z = MatMul(X, W) {ending}", ports, W=(4, width), **NUMBERS)


def scores(width):
    return X @ normal(4, width, seed=1)


def two_columns(p):
    return np.hstack([1 - p, p])


def assert_gives(model, y, wanted):
    still = OrtClassifier(model, optimizer=optim.SGD(0), max_iter=1, threads=1).fit(X, y)
    labels, exported = run(still.to_onnx(), X)
    np.testing.assert_allclose(still.predict_proba(X), wanted, atol=1e-5)
    np.testing.assert_allclose(exported, wanted, atol=1e-5)
    if y.ndim == 1:
        assert labels.tolist() == still.predict(X).tolist() == wanted.argmax(1).tolist()
        assert still.loss_ == pytest.approx(log_loss(y, wanted), rel=1e-4)
    else:
        assert labels.tolist() == still.predict(X).tolist() == (wanted > 0.5).tolist()
        assert still.loss_ == pytest.approx(log_loss(y.ravel(), wanted.ravel()), rel=1e-4)
    return still


@pytest.mark.parametrize("ending", SOFTMAXES)
def test_every_spelling_of_softmax(ending):
    assert_gives(ending_in(ending, 3), np.arange(24) % 3, softmax(scores(3), axis=1))


@pytest.mark.parametrize("ending", SIGMOIDS)
def test_every_spelling_of_sigmoid(ending):
    assert_gives(ending_in(ending, 1), np.arange(24) % 2, two_columns(expit(scores(1))))


@pytest.mark.parametrize("ending", SIGMOIDS[:4])
def test_several_labels_a_row(ending):
    assert_gives(ending_in(ending, 3), (normal(24, 3) > 0).astype(int), expit(scores(3)))


def test_a_sigmoid_for_each_class_is_divided_by_the_sum():
    each = expit(scores(3))
    assert_gives(ending_in("Y = Sigmoid(Z)", 3), np.arange(24) % 3, each / each.sum(1)[:, None])


@pytest.mark.parametrize(
    ("ending", "width"),
    [
        ("H = Mul(Z, half) Q = Mul(H, half) E = Erf(Q) S = Add(one, E) Y = Mul(half, S)", 1),
        ("E = Softsign(Z) S = Sub(E, one) N = Constant<value_float = -2.0>() Y = Div(S, N)", 1),
        ("C = Concat<axis = 1>(Z, X) P = Sigmoid(C) Y = ReduceProd(P, last)", 1),
        ("G = Softmax(X) A = Add(X, Z) P = Sigmoid(A) M = Mul(P, G) Y = ReduceSum(M, last)", 1),
        ("R = Relu(Z) A = Add(R, one) S = ReduceSum(A, last) Y = Div(A, S)", 3),
        ("E = Elu(Z) A = Add(E, one) S = ReduceL1(A, last) C = Clip(S, tiny) Y = Div(A, C)", 3),
        ("G = Softmax(X) P = Softmax(W) H = MatMul(G, P) Y = Identity(H)", 3),
        (
            "P = Softmax(Z) N = IsNaN(P) zero = Constant<value_float = 0.0>() "
            "F = Where(N, zero, P) I = IsInf(P) G = Greater(P, zero) C = And(G, I) "
            "M = Constant<value_float = 3e38>() Y = Where(C, M, F)",
            3,
        ),
    ],
)
def test_other_ways_to_make_probabilities(ending, width):
    model = ending_in(f"tiny = Constant<value_float = 1e-12>() {ending}", width)
    (p,) = run(model, X)
    assert_gives(model, np.arange(24) % max(2, width), p if width > 1 else two_columns(p))


@pytest.mark.parametrize("classes", [2, 3])
def test_clipped_probabilities_from_scikit_learn(classes):
    y = np.arange(24) % classes
    fitted = SGDClassifier("modified_huber", alpha=10, random_state=0).fit(X, y)
    assert_gives(to_onnx(fitted, X[:1], target_opset=21), y, fitted.predict_proba(X))


def test_values_squashed_into_0_to_1_are_no_classes():
    model = import_model(ending_in("T = Tanh(Z) S = Add(T, one) Y = Mul(S, half)", 3))
    assert usual_loss(model, "Y") == "squared_error"


@pytest.mark.parametrize(
    "ending",
    [
        "P = Sigmoid(Z) Y = Mul(P, Z)",
        "S = ReduceSum(Z, last) Y = Div(Z, S)",
        "Y = Tanh(Z)",
        "T = Tanh(Z) Y = Add(T, half)",
        "G = Softmax(X) Y = MatMul(G, W)",
    ],
)
def test_scores_that_may_be_negative_are_logits(ending):
    assert Head.for_classes(import_model(ending_in(ending, 3)), "Y").link == "softmax"


@pytest.mark.parametrize("ending", SIGMOIDS)
def test_a_confidently_wrong_row_keeps_its_gradient(ending):
    far = X[:1] * 200 / scores(1)[0]
    loss, grads = Trainer(ending_in(ending, 1), "binary_cross_entropy").gradients(far, [0])
    assert loss == pytest.approx(200, rel=1e-4)
    np.testing.assert_allclose(grads["W"], far.T, rtol=1e-4)


@pytest.mark.parametrize(
    "estimator",
    [LogisticRegression(), MLPClassifier(3, max_iter=9), OrtMLPClassifier(3, max_iter=9)],
)
def test_an_exported_binary_classifier_gets_no_second_softmax(estimator):
    y = (X[:, 0] > 0).astype(int)
    estimator.fit(X, y)
    model = estimator.to_onnx() if hasattr(estimator, "to_onnx") else to_onnx(estimator, X[:1])
    assert_gives(model, y, estimator.predict_proba(X))


def test_a_head_beside_a_zip_map_leaves_the_outputs_as_they_were():
    fitted = LogisticRegression().fit(X, X[:, 0] > 0)
    model = to_onnx(fitted, X[:1])
    head = Head.for_classes(import_model(model), "output_probability")
    names = head.add_labels(model, np.array(["no", "yes"]), keep_outputs=True)
    assert [port.name for port in model.graph.output] == [
        *("output_label", "output_probability"),
        *names,
    ]
    np.testing.assert_allclose(run(model, X)[3], fitted.predict_proba(X), atol=1e-6)
