"""What all four estimators promise alike."""

import copy
import pickle
import pickletools
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_all_start_methods

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import AdaBoostClassifier
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ortdata import OrtClassifier, OrtMLPClassifier, OrtMLPRegressor, OrtRegressor, optim
from ortdata._runtime.session import Session
from ortdata.estimators._epochs import EpochFit
from tests.estimators.problems import (
    ROOT,
    TARGETS,
    WEIGHTS,
    X,
    all_four,
    answers,
    network,
    partial_fit,
    run_exported,
    run_script,
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
NAMES = list(all_four())


@pytest.fixture(params=NAMES)
def problem(request):
    return all_four()[request.param]


def classifiers(outputs, **settings):
    settings = {"batch_size": 10, "max_iter": 12, "random_state": 0} | settings
    return [
        OrtMLPClassifier(16, learning_rate_init=0.03, **settings),
        OrtClassifier(network(outputs, dtype=np.float64), optimizer=optim.Adam(0.03), **settings),
    ]


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["oak", "elm", "åsh"]),
        np.array(["oak", "elm"], object),
        np.array([-5, 10, 700], np.int16),
        np.array([True, False]),
        np.array([3.0, 1.0, 2.0]),
    ],
    ids=str,
)
def test_labels_come_back_from_predict_and_from_the_file(labels):
    y = labels[X[:, : len(labels)].argmax(axis=1)]
    for each in classifiers(len(labels), early_stopping=True, validation_fraction=0.3):
        predicted = each.fit(X, y).predict(X)
        assert predicted.dtype == y.dtype
        assert np.mean(predicted == y) > 0.85
        assert_array_equal(each.classes_[each.predict_proba(X).argmax(axis=1)], predicted)
        exported = run_exported(each, X)
        assert exported["label"].tolist() == predicted.tolist()
        assert_allclose(exported["probabilities"], each.predict_proba(X), atol=1e-12)


def test_multilabel_predicts_the_same_from_the_file():
    for each in classifiers(3):
        assert each.fit(X, TARGETS["multilabel"]).score(X, TARGETS["multilabel"]) > 0.9
        exported = run_exported(each, X)
        assert_array_equal(exported["label"], each.predict(X), strict=True)
        assert_allclose(exported["probabilities"], each.predict_proba(X), atol=1e-12)


@pytest.mark.parametrize("task", ["values", "multioutput", "counts"])
def test_regressors_predict_the_same_from_the_file(task):
    y, narrow = TARGETS[task], X.astype(np.float32)
    settings = {"max_iter": 2, "loss": "poisson" if task == "counts" else "squared_error"}
    for each in (OrtMLPRegressor(**settings), OrtRegressor(network(y[0].size), **settings)):
        predicted = each.fit(narrow, y).predict(narrow)
        assert predicted.shape == y.shape
        assert_allclose(
            run_exported(each, narrow)["prediction"], predicted, 1e-5, 1e-6, strict=True
        )


def test_weights_of_one_give_the_same_model_and_others_do_not(problem):
    estimator, y = problem
    plain, ones, other = (answers(clone(estimator).fit(X, y, w)) for w in (None, 1.0, WEIGHTS))
    assert_array_equal(plain, ones)
    assert not np.array_equal(plain, other)


def test_adaboost_accepts_the_classifiers():
    for each in classifiers(3, max_iter=1):
        boosted = AdaBoostClassifier(each, n_estimators=3, random_state=0)
        assert boosted.fit(X, TARGETS["multiclass"]).score(X, TARGETS["multiclass"]) > 0.7
        assert len(boosted.estimators_) == 3


def test_in_a_pipeline_on_a_dataframe(problem):
    estimator, y = problem
    frame = pd.DataFrame(X, columns=list("abcde"))
    scaler = StandardScaler().set_output(transform="pandas")
    pipeline = make_pipeline(scaler, clone(estimator)).fit(frame, pd.Series(y))
    scaled = scaler.transform(frame)
    assert_array_equal(
        pipeline.predict(frame), estimator.fit(scaled.values, y).predict(scaled.values)
    )
    with pytest.raises(ValueError, match="feature names"):
        pipeline[-1].predict(scaled[list("edcba")])


def test_divergence_raises_and_keeps_finite_weights():
    y = TARGETS["values"]
    for each in (
        OrtMLPRegressor(solver="sgd", learning_rate_init=1e6, random_state=0),
        OrtRegressor(network(1), optimizer=optim.SGD(1e6), random_state=0),
    ):
        with pytest.raises(ValueError, match=r"diverged.*learning rate of 1e\+06"):
            each.fit(X, y)
        last_finite = clone(each).set_params(max_iter=each.n_iter_).fit(X, y)
        assert each.to_onnx() == last_finite.to_onnx()
        with pytest.warns(ConvergenceWarning, match="diverged.*best weights"):
            each.set_params(early_stopping=True).fit(X, y)
        assert np.isfinite(each.predict(X)).all()


def spoiled(array, value):
    array = array.copy()
    array[77] = value
    return array


def test_bad_input_is_named_and_changes_nothing(problem):
    estimator, y = problem
    before = pickle.dumps(estimator.fit(X, y))
    for arguments, message in [
        ((spoiled(X, np.nan), y), "X holds NaN in row 77"),
        ((spoiled(X, np.inf), y), "X holds infinity in row 77"),
        ((X, y[1:]), "X has 100, y has 99"),
        ((X, spoiled(np.zeros(100), np.nan)), "y contains NaN"),
        ((X, y, spoiled(WEIGHTS, -1)), "holds -1.0 in row 77"),
        ((X, y, np.zeros(100)), "zero in every row"),
        ((X[:0], y[:0]), "0 sample"),
        ((X, None), "y is None"),
    ]:
        for method in (estimator.fit, estimator.partial_fit):
            with pytest.raises(ValueError, match=message):
                method(*arguments)
    with pytest.raises(ValueError, match="X has 4 features"):
        estimator.partial_fit(X[:, :4], y)
    with pytest.raises(ValueError, match="NaN"):
        estimator.predict(spoiled(X, np.nan))
    assert pickle.dumps(estimator) == before


@pytest.mark.parametrize(
    "setting",
    [
        {"hidden_layer_sizes": (3, 0)}, {"activation": "gelu"}, {"solver": "newton"},
        {"alpha": -1}, {"batch_size": "all"}, {"learning_rate": 0.1}, {"learning_rate_init": 0},
        {"max_iter": 1.5}, {"shuffle": "yes"}, {"momentum": 2}, {"beta_2": 1}, {"verbose": "a"},
        {"validation_fraction": 1}, {"n_iter_no_change": 0}, {"loss": "huber"}, {"threads": 0},
        {"device": "tpu"},
    ],
    ids=str,
)  # fmt: skip
def test_a_bad_setting_is_named(setting):
    estimator = OrtMLPRegressor(**setting)
    with pytest.raises(ValueError, match=f"{next(iter(setting))} is"):
        estimator.fit(X, TARGETS["values"])
    with pytest.raises(NotFittedError):
        estimator.to_onnx()


def test_labels_must_agree_between_calls():
    y = TARGETS["multiclass"]
    for each in classifiers(3, max_iter=1, warm_start=True):
        with pytest.raises(ValueError, match="classes must be passed"):
            each.partial_fit(X, y)
        each.partial_fit(X[y == "oak"], y[y == "oak"], classes=["oak", "ash", "elm"])
        for call, arguments, message in [
            (each.partial_fit, (X, spoiled(y, "yew")), "classes not in"),
            (each.partial_fit, (X, y, None, ["oak", "elm"]), "not the same as on last call"),
            (each.partial_fit, (X, TARGETS["multilabel"]), "multilabel in every call"),
            (each.fit, (X[y != "oak"], y[y != "oak"]), "same classes"),
            (each.fit, (X, X[:, 0]), "Unknown label type"),
        ]:
            with pytest.raises(ValueError, match=message):
                call(*arguments)


def test_the_mlp_names_targets_and_weights_that_it_cannot_use():
    with pytest.raises(ValueError, match="poisson"):
        OrtMLPRegressor("poisson").fit(X, TARGETS["values"])
    regressor = OrtMLPRegressor(max_iter=1).fit(X, TARGETS["values"])
    with pytest.raises(ValueError, match="y has 2 columns"):
        regressor.partial_fit(X, TARGETS["multioutput"])
    regressor.intercepts_[0] = np.zeros(1)
    with pytest.raises(ValueError, match="coefs_ has shapes"):
        regressor.predict(X)
    assert not hasattr(regressor.set_params(solver="lbfgs"), "partial_fit")


def test_ctrl_c_warns_and_keeps_what_was_learned(problem, monkeypatch):
    estimator, y = problem
    wanted = answers(clone(estimator).set_params(max_iter=2).fit(X, y))

    def interrupt(self, run):
        if run.epoch == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(EpochFit, "on_epoch_begin", interrupt)
    with pytest.warns(UserWarning, match="interrupted"):
        estimator.fit(X, y)
    assert estimator.n_iter_ == 2
    assert_array_equal(answers(estimator), wanted)


def test_ctrl_c_in_lbfgs_keeps_the_last_iteration(monkeypatch):
    estimator, y = OrtMLPRegressor(solver="lbfgs", random_state=0, verbose=True), TARGETS["values"]
    wanted = clone(estimator).set_params(max_iter=2).fit(X, y).predict(X)

    def interrupt(line):
        if line.startswith("Iteration 2"):
            raise KeyboardInterrupt

    monkeypatch.setattr("builtins.print", interrupt)
    with pytest.warns(UserWarning, match="interrupted"):
        assert_array_equal(estimator.fit(X, y).predict(X), wanted)


def test_small_calls_load_no_new_session(problem, monkeypatch):
    estimator, y = problem
    partial_fit(estimator, X, y).predict(X)
    monkeypatch.setattr(Session, "__init__", None)
    before = answers(estimator)
    assert not np.array_equal(answers(partial_fit(estimator, X, y)), before)


def test_predict_from_many_threads_changes_no_attribute(problem):
    estimator, y = problem
    before = dict(vars(estimator.fit(X, y)))
    parts = [X[first : first + 10] for first in range(90)] * 2
    wanted = [answers(estimator, part) for part in parts]
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(lambda part: answers(estimator, part), parts)), wanted)
    assert vars(estimator).keys() == before.keys()
    assert all(vars(estimator)[name] is value for name, value in before.items())


def test_children_give_the_parents_answers_and_workers_take_one_thread(tmp_path):
    lines = run_script("tests/estimators/children.py", tmp_path).stdout.splitlines()
    assert lines[:4] == ["threading 1.0"] * 2 + ["loky 1.0"] * 2
    assert lines[4:] == [f"{name} True" for name in ["joblib", *get_all_start_methods()]]


@pytest.mark.parametrize("duplicate", [copy.copy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_goes_on_with_the_same_bits_and_on_its_own(problem, duplicate):
    estimator, y = problem
    other = duplicate(partial_fit(estimator, X, y))
    wanted = answers(partial_fit(estimator, X, y))
    assert_array_equal(answers(partial_fit(other, X, y)), wanted)
    assert other.loss_curve_ == estimator.loss_curve_


def test_a_pickle_names_nothing_private(problem):
    estimator, y = problem
    stored = pickle.dumps(estimator.fit(X, y), protocol=2)
    named = [name for op, name, _ in pickletools.genops(stored) if op.name == "GLOBAL"]
    ours = [name for name in named if name.startswith("ortdata")]
    assert f"ortdata {type(estimator).__name__}" in ours
    assert not [name for name in ours if "._" in name or " _" in name or "Trainer" in name]


@pytest.mark.parametrize("name", NAMES)
def test_a_pickle_of_format_1_opens_predicts_and_goes_on(name):
    stored = pickle.loads((ROOT / f"tests/stored/{name}-1.pkl").read_bytes())
    estimator = stored["estimator"]
    assert_allclose(answers(estimator, stored["X"]), stored["answers"], atol=1e-6)
    estimator.partial_fit(stored["X"], stored["y"])
    assert_allclose(answers(estimator, stored["X"]), stored["after_partial_fit"], atol=1e-6)


def test_a_newer_pickle_is_refused():
    estimator = OrtMLPClassifier()
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        estimator.__setstate__(estimator.__getstate__() | {"version": 2})


def test_without_cuda_a_fit_is_refused_and_a_fitted_pickle_warns(problem, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    estimator, y = problem
    wanted = answers(estimator.fit(X, y))
    stored = pickle.dumps(estimator.set_params(device="cuda"))
    with pytest.warns(UserWarning, match="runs on the CPU"):
        assert_array_equal(answers(pickle.loads(stored)), wanted)
    with pytest.raises(RuntimeError, match="onnxruntime-gpu"):
        pickle.loads(pickle.dumps(clone(estimator))).fit(X, y)
