import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge, SGDClassifier
from sklearn.metrics import log_loss
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, Normalizer, StandardScaler
from sklearn.svm import LinearSVC

from ortdata import OrtClassifier, Trainer, optim
from tests.importer.files import assert_pickles, assert_trains, normal, operators, parse, run

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = normal(40, 4)
TREES = np.array(["ash", "elm", "oak"])
SMALL = {"hidden_layer_sizes": 5, "max_iter": 5, "random_state": 0}


def labels(classes):
    return (X + normal(40, 4, seed=1))[:, :classes].argmax(1)


def convert(estimator, dtype=np.float32, **options):
    return to_onnx(estimator, X[:1].astype(dtype), target_opset=17, **options)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "classifier",
    [
        LogisticRegression(),
        SGDClassifier("log_loss", alpha=0.1, random_state=0),
        OneVsRestClassifier(LogisticRegression()),
        MLPClassifier(**SMALL),
        make_pipeline(StandardScaler(), MLPClassifier(**SMALL)),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_classifier_has_sklearns_loss_and_keeps_its_labels_and_zip_map(classifier, classes):
    y = labels(classes)
    model = convert(classifier.fit(X, TREES[y]))
    trainer, expected = Trainer(model, "cross_entropy"), classifier.predict_proba(X)
    np.testing.assert_allclose(trainer.predict(X), expected, atol=1e-5)
    assert all("coef" in name or "intercept" in name for name in trainer.trainable)
    assert trainer.step(X, y) == pytest.approx(log_loss(y, expected), rel=1e-4)
    assert_pickles(trainer, X, y)
    exported, probabilities = trainer.to_onnx(), trainer.predict(X)
    assert (exported.graph.output, operators(exported)) == (model.graph.output, operators(model))
    names, maps = run(exported, X)
    assert names.tolist() == TREES[probabilities.argmax(1)].tolist()
    zipped = [[row[tree] for tree in TREES[:classes]] for row in maps]
    np.testing.assert_allclose(zipped, probabilities, atol=1e-5)


@pytest.mark.parametrize("classes", [2, 3])
def test_logistic_regression_has_sklearns_parameters_and_stands_at_its_optimum(classes):
    y = labels(classes)
    fitted = LogisticRegression(C=1.0, tol=1e-8).fit(X.astype(float), y)
    trainer = Trainer(convert(fitted), "cross_entropy")
    coefficients, intercepts = trainer.get_parameters().values()
    np.testing.assert_allclose(coefficients, fitted.coef_, rtol=1e-6)
    np.testing.assert_allclose(intercepts, fitted.intercept_, rtol=1e-6)
    # There the gradient of the loss balances that of the penalty.
    grad = trainer.gradients(X, y)[1]["LinearClassifier.coefficients"]
    np.testing.assert_allclose(grad, -fitted.coef_ / len(X), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_confidently_wrong_row_has_its_true_loss(dtype):
    fitted = LogisticRegression().fit(X, labels(2))
    far = 1000 * X[:1]
    score = fitted.decision_function(far)
    trainer = Trainer(convert(fitted, dtype), "cross_entropy")
    loss, grads = trainer.gradients(far, (score < 0).astype(int))
    assert loss == pytest.approx(abs(score.item()), rel=1e-4)
    assert all(abs(grad).max() >= 1 for grad in grads.values())


SCALED_PART = ColumnTransformer([("a", StandardScaler(), [0, 2]), ("b", "passthrough", [1])])


@pytest.mark.parametrize(
    ("steps", "dtype", "weights"),
    [
        ([Ridge()], np.float32, 2),
        ([StandardScaler(), MinMaxScaler(), Normalizer(), Ridge()], np.float32, 2),
        ([StandardScaler(), MinMaxScaler(), Ridge()], np.float64, 2),
        ([SCALED_PART, MLPRegressor(**SMALL)], np.float32, 4),
        ([PoissonRegressor()], np.float32, 2),
    ],
)
def test_a_regression_pipeline_trains_its_last_step_alone(steps, dtype, weights):
    model = convert(make_pipeline(*steps).fit(X, abs(X[:, 0])), dtype)
    assert len(assert_trains(model, X.astype(dtype)).trainable) == weights


def test_an_imputer_takes_missing_values():
    gaps = np.where(X > 1, np.nan, X)
    assert_trains(convert(make_pipeline(SimpleImputer(), Ridge()).fit(gaps, X[:, :2])), gaps)


def test_a_linear_svm_gives_its_decision_function():
    fitted = LinearSVC().fit(X, labels(2))
    found = Trainer(convert(fitted), "hinge").predict(X)
    np.testing.assert_allclose(found.ravel(), fitted.decision_function(X), atol=1e-5)


@pytest.mark.parametrize(
    ("opset", "ending"),
    [
        (11, "Y = Softmax(Z)"),
        (13, "P = Softmax(Z) Q = Identity(P) Y = Cast<to = 11>(Q)"),
        (11, "U = Unsqueeze<axes = [2]>(Z) P = Softmax(U) Y = Flatten(P)"),
        (13, "T = Transpose(Z) P = Softmax<axis = 0>(T) Y = Transpose(P)"),
        (13, "L = LogSoftmax(Z) Y = Exp(L)"),
        (11, "E = Exp(Z) S = ReduceSum<axes = [1]>(E) Y = Div(E, S)"),
        (13, "P = Softmax(Z) Y = Mean(P, P)"),
    ],
)
def test_probabilities_are_never_taken_for_logits(opset, ending):
    ports = f"(float[N, 4] X) => ({'double' if 'Cast' in ending else 'float'}[N, 3] Y)"
    trainer = Trainer(parse(f"Z = MatMul(X, W) {ending}", ports, opset, W=(4, 3)), "cross_entropy")
    y, scores = labels(3), np.exp(X @ normal(4, 3, seed=1))
    probabilities = scores / scores.sum(1, keepdims=True)
    loss, grads = trainer.gradients(X, y)
    assert loss == pytest.approx(log_loss(y, probabilities), rel=1e-4)
    np.testing.assert_allclose(grads["W"], X.T @ (probabilities - np.eye(3)[y]) / 40, atol=1e-5)


def test_binary_cross_entropy_sees_through_a_column_of_probabilities():
    model = parse(
        "Z = MatMul(X, W) P = Softmax(Z) Y = Gather<axis = 1>(P, second)",
        "(float[N, 4] X) => (float[N, 1] Y)",
        W=(4, 2),
        second=[1],
    )
    loss = Trainer(model, "binary_cross_entropy").evaluate((X, labels(2)))
    assert loss == pytest.approx(log_loss(labels(2), run(model, X)[0]), rel=1e-4)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("last", [LogisticRegression(C=1e-3), MLPClassifier(**SMALL)])
def test_ort_classifier_improves_a_classifier_with_a_zip_map_and_exports_it(last, classes):
    y = TREES[labels(classes)]
    fitted = make_pipeline(StandardScaler(), last).fit(X, y)
    model = convert(fitted)
    assert "ZipMap" in operators(model)
    tuned = OrtClassifier(model, optimizer=optim.Adam(0.05), max_iter=30, random_state=0).fit(X, y)
    probabilities = tuned.predict_proba(X)
    assert log_loss(y, probabilities) < 0.8 * log_loss(y, fitted.predict_proba(X))
    names, exported = run(tuned.to_onnx(), X)
    assert names.tolist() == tuned.predict(X).tolist()
    np.testing.assert_allclose(exported, probabilities, atol=1e-5)
