import pickle

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import numpy_helper
from scipy.special import softmax
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.model_selection import GridSearchCV

from ortdata import LoRA, OrtClassifier, OrtDataLoader, OrtRegressor, Trainer, layers, losses, optim
from tests.estimators.problems import TARGETS, WEIGHTS, X, network, run_exported
from tests.importer.files import parse

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

QUICK = {"optimizer": optim.Adam(0.03), "batch_size": 10, "max_iter": 10, "random_state": 0}
TO_THE_MINIMUM = {"optimizer": optim.SGD(0.2, 0.8), "max_iter": 300, "tol": 1e-13}


def linear(outputs, *last):
    return layers.sequential([layers.Linear(outputs), *last], 5, dtype=np.float64, seed=0)


def weights_of(estimator):
    return {
        each.name: numpy_helper.to_array(each) for each in estimator.to_onnx().graph.initializer
    }


@pytest.mark.parametrize(
    ("classes", "model"),
    [
        (2, linear(1)),
        (2, linear(1, layers.Sigmoid())),
        (2, linear(2)),
        (3, linear(3)),
        (3, linear(3, layers.Softmax())),
    ],
    ids=["logit", "sigmoid", "two logits", "logits", "softmax"],
)
def test_a_linear_classifier_is_logistic_regression(classes, model):
    y = np.array(["b", "c", "a"])[np.random.RandomState(0).randint(classes, size=len(X))]
    ours = OrtClassifier(model, **TO_THE_MINIMUM).fit(X, y, WEIGHTS)
    theirs = LogisticRegression(C=np.inf, tol=1e-10).fit(X, y, WEIGHTS)
    exported = run_exported(ours, X)
    for labels, probabilities in [(ours.predict(X), ours.predict_proba(X)), exported.values()]:
        assert_allclose(probabilities, theirs.predict_proba(X), atol=1e-4)
        assert labels.tolist() == theirs.predict(X).tolist()


def test_a_linear_poisson_regressor_predicts_rates():
    ours = OrtRegressor(linear(1), loss="poisson", **TO_THE_MINIMUM).fit(X, TARGETS["counts"])
    theirs = PoissonRegressor(alpha=0, tol=1e-10).fit(X, TARGETS["counts"])
    assert_allclose(ours.predict(X), theirs.predict(X), rtol=1e-4)


def test_it_takes_the_trainers_steps():
    settings = {"loss": "huber", "optimizer": optim.RMSprop(), "penalty": losses.L1(0.01)}
    y = TARGETS["multioutput"]
    trainer = Trainer(network(2), **settings)
    history = trainer.fit(OrtDataLoader(X, y, batch_size=30, random_iter=False), 3)
    ours = OrtRegressor(network(2), batch_size=30, shuffle=False, max_iter=3, **settings).fit(X, y)
    assert_array_equal(ours.predict(X), trainer.predict(X))
    assert_allclose(ours.loss_curve_, history["loss"])


@pytest.mark.parametrize("shape", [(), (2, 3), (1, 2, 3)])
def test_x_of_any_rank_and_type(shape):
    images = np.random.RandomState(0).randint(0, 4, (100, *shape), np.uint8)
    y = images.reshape(100, -1)[:, 0] > 1
    classifier = OrtClassifier(network(2, shape=shape or 1), early_stopping=True, **QUICK)
    assert classifier.fit(images, y).score(images.tolist(), y) > 0.85
    with pytest.raises(ValueError, match="that input takes shape"):
        classifier.predict(np.zeros((4, 7, 7)))


def test_y_of_rank_three_and_a_length_that_varies():
    steps = X.reshape(25, 4, 5)
    model = layers.sequential([layers.Linear(2)], (None, 5), seed=0)
    settings = QUICK | {"optimizer": optim.SGD(0.3), "early_stopping": True}
    regressor = OrtRegressor(model, **settings).fit(steps, steps[..., :2])
    assert regressor.score(steps[:, :3], steps[:, :3, :2]) > 0.99
    assert run_exported(regressor, np.float32(steps))["prediction"].shape == (25, 4, 2)


def test_early_stopping_ends_on_the_best_epoch():
    y = np.random.RandomState(0).randn(len(X))
    settings = QUICK | {"max_iter": 100, "early_stopping": True, "n_iter_no_change": 2}
    stopped = OrtRegressor(network(1), **settings).fit(X, y)
    best = int(np.argmax(stopped.validation_scores_)) + 1
    assert stopped.n_iter_ == best + 3
    assert clone(stopped).set_params(max_iter=best).fit(X, y).to_onnx() == stopped.to_onnx()


def test_fit_starts_again_unless_warm():
    regressor = OrtRegressor(network(1), **QUICK)
    first = regressor.fit(X, TARGETS["values"]).loss_curve_
    assert regressor.fit(X, TARGETS["values"]).loss_curve_ == first
    regressor.set_params(warm_start=True).fit(X, TARGETS["values"])
    assert regressor.loss_curve_[:10] == first
    assert regressor.loss_curve_[10] < first[0] / 5


def test_each_prediction_reads_the_latest_weights():
    y, regressor = TARGETS["multioutput"], OrtRegressor(network(2), **QUICK)
    for _ in range(3):
        found = regressor.partial_fit(X, y).predict(X)
        assert_array_equal(regressor.predict(X), found)
        assert_array_equal(pickle.loads(pickle.dumps(regressor)).predict(X), found)


def test_a_warm_start_may_train_other_weights():
    y = TARGETS["values"]
    regressor = OrtRegressor(network(1), trainable=["3.*"], warm_start=True, **QUICK)
    start = {w.name: numpy_helper.to_array(w) for w in regressor.model.graph.initializer}
    head = weights_of(regressor.fit(X, y))
    body = weights_of(regressor.set_params(trainable=["1.*"]).fit(X, y))
    for name, is_head in [("3.weight", True), ("1.weight", False)]:
        assert np.array_equal(start[name], head[name]) != is_head
        assert np.array_equal(head[name], body[name]) == is_head
    assert (
        weights_of(regressor.set_params(trainable=["3.*"]))["1.weight"].tolist()
        == body["1.weight"].tolist()
    )


@pytest.mark.parametrize(
    "grid",
    [
        {"optimizer": [optim.SGD(1e-6), optim.Adam(0.03)]},
        {"optimizer__learning_rate": [1e-6, 0.03]},
        {"penalty": [losses.L1(10), None]},
        {"model": [network(3, layers.Tanh(), layers.Linear(1), layers.Linear(3)), network(3)]},
    ],
    ids=lambda grid: next(iter(grid)),
)
def test_grid_search(grid):
    search = GridSearchCV(OrtClassifier(network(3), **QUICK), grid, cv=2)
    assert search.fit(X, TARGETS["multiclass"]).best_index_ == 1
    assert search.best_score_ > 0.85


def test_nested_options():
    clipped = optim.ClipByGlobalNorm(optim.SGD(0.1), 1)
    regressor = OrtRegressor(network(1))
    with pytest.raises(ValueError, match="None has no option 'learning_rate'"):
        regressor.set_params(optimizer__learning_rate=1)
    regressor.set_params(optimizer__optimizer__momentum=0.5, optimizer=clipped)
    assert regressor.optimizer == optim.ClipByGlobalNorm(optim.SGD(0.1, 0.5), 1)


def test_a_pickle_needs_no_file(tmp_path):
    onnx.save(network(1), path := tmp_path / "model.onnx")
    regressor = OrtRegressor(path, **QUICK).fit(X, TARGETS["values"])
    path.unlink()
    assert_array_equal(pickle.loads(pickle.dumps(regressor)).predict(X), regressor.predict(X))


def test_the_file_of_an_old_model_that_has_outputs_of_the_same_names():
    model = onnx.parser.parse_model("""
        <ir_version: 4, opset_import: ["" : 8]>
        old (float[n, 5] X) => (int64[n] label, float[n, 3] probabilities)
        <float[5, 3] W = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}> {
            scores = MatMul(X, W)
            probabilities = Softmax(scores)
            label = ArgMax<axis = 1, keepdims = 0>(probabilities)
        }""")
    classifier = OrtClassifier(model, **QUICK).fit(X, TARGETS["multiclass"])
    assert classifier.score(X, TARGETS["multiclass"]) > 0.85
    exported = run_exported(classifier, np.float32(X))
    assert exported["label"].tolist() == classifier.predict(X).tolist()
    assert_allclose(exported["probabilities"], classifier.predict_proba(X), atol=1e-6)


def test_a_model_that_does_not_fit_the_labels_is_named():
    with pytest.raises(ValueError, match=r"y has 3 classes.*shape \(100, 4\)"):
        OrtClassifier(network(4)).fit(X, TARGETS["multiclass"])
    with pytest.raises(ValueError, match="not an ONNX model"):
        OrtClassifier(b"").fit(X, TARGETS["multiclass"])


@pytest.mark.parametrize("settings", [{}, {"batch_size": 20}, {"early_stopping": True}])
def test_batch_normalization_trains_where_the_last_batch_would_have_one_row(settings):
    rows = np.random.RandomState(0).randn(224 if "early_stopping" in settings else 201, 5)
    model = layers.sequential([layers.Linear(4), layers.BatchNorm(), layers.Linear(2)], 5, seed=0)
    classifier = OrtClassifier(model, optimizer=optim.Adam(0.1), max_iter=9, random_state=0)
    y = rows[:, 0] > 0
    assert classifier.set_params(**settings).fit(rows, y).score(rows, y) > 0.9
    with pytest.raises(ValueError, match="batch_size of at least 2"):
        classifier.set_params(early_stopping=False, batch_size="auto").partial_fit(rows[:1], y[:1])


def test_a_model_that_fixes_its_batch_size_gets_batches_of_that_size():
    body = "Z = MatMul(X, W) m = ReduceMean(Z) Y = Sub(Z, m)"
    regressor = OrtRegressor(
        parse(body, "(float[8, 5] X) => (float[8, 1] Y)", W=(5, 1)), max_iter=3
    )
    first, *_, last = regressor.fit(X, TARGETS["values"]).loss_curve_
    assert first != last
    with pytest.raises(ValueError, match="Give batch_size=8"):
        regressor.set_params(batch_size=10).fit(X, TARGETS["values"])


def test_a_weight_that_is_named_like_a_slot_changes_nothing():
    def fitted(name):
        model = parse(
            "Z = MatMul(X, w) Y = Add(Z, b)", "(float[N, 5] X) => (float[N, 1] Y)", w=(5, 1), b=(1,)
        )
        model.graph.initializer[1].name = model.graph.node[1].input[1] = name
        return OrtRegressor(model, **QUICK).partial_fit(X, y).partial_fit(X, y).predict(X)

    y = TARGETS["values"]
    assert_array_equal(fitted("w:first"), fitted("b"))


def two_inputs():
    return parse(
        "A = MatMul(a, W) B = MatMul(b, V) Y = Add(A, B)",
        "(float[N, 2] a, float[N, 3] b) => (float[N, 3] Y)",
        W=(2, 3),
        V=(3, 3),
    )


def test_a_dict_of_inputs_trains_as_the_same_columns_side_by_side():
    y, inputs = X[:, :3].argmax(1), {"b": X[:, 2:].tolist(), "a": X[:, :2]}
    one = parse("Y = MatMul(X, W)", "(float[N, 5] X) => (float[N, 3] Y)", W=(5, 3))
    start = np.vstack([numpy_helper.to_array(each) for each in two_inputs().graph.initializer])
    one.graph.initializer[0].CopyFrom(numpy_helper.from_array(start, "W"))
    ours = OrtClassifier(two_inputs(), early_stopping=True, **QUICK).fit(inputs, y)
    joined = OrtClassifier(one, early_stopping=True, **QUICK).fit(X, y)
    assert_allclose(ours.predict_proba(inputs), joined.predict_proba(X), atol=1e-5)
    with pytest.raises(ValueError, match=r"needs the inputs \['a', 'b'\], but X has \['a'\]"):
        ours.fit({"a": X[:, :2]}, y)

    fields = np.ascontiguousarray(X).view([("a", X.dtype, 2), ("b", X.dtype, 3)])[:, 0]
    search = GridSearchCV(OrtRegressor(two_inputs(), **QUICK), {"max_iter": [1, 30]}, cv=2)
    assert search.fit(fields, X[:, 1:4]).best_score_ > 0.95


def test_an_adapter_trains_as_in_the_trainer_and_pickles():
    y, options = X[:, :3].argmax(1), QUICK | {"shuffle": False, "max_iter": 3}
    ours = OrtClassifier(linear(3), adapter=LoRA(rank=2), **options).set_params(adapter__rank=1)
    seed = np.random.RandomState(0).randint(2**31)
    trainer = Trainer(linear(3), "cross_entropy", optim.Adam(0.03), adapter=LoRA(rank=1), seed=seed)
    trainer.fit(OrtDataLoader(X, y, batch_size=10, order=lambda epoch: np.arange(len(X))), 3)
    again = pickle.loads(pickle.dumps(ours.fit(X, y)))
    assert_allclose(again.predict_proba(X), softmax(trainer.predict(X), 1))
    assert_allclose(run_exported(again, X)["probabilities"], ours.predict_proba(X))
    change = weights_of(again)["0.weight"] - numpy_helper.to_array(linear(3).graph.initializer[0])
    assert np.linalg.matrix_rank(change, tol=1e-9) == 1
