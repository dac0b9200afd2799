"""The two MLPs against scikit-learn's, for the same random_state."""

import inspect
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.neural_network import MLPClassifier, MLPRegressor

from ortdata import OrtMLPClassifier, OrtMLPRegressor
from tests.estimators.problems import TARGETS, WEIGHTS, X

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

SMALL = {"hidden_layer_sizes": (7, 4), "batch_size": 32, "max_iter": 4, "random_state": 3}


def pair(task, **settings):
    settings = SMALL | {"alpha": 0.1} | settings
    if task in ("counts", "multicounts"):
        settings["loss"] = "poisson"
    if task in ("binary", "multiclass", "multilabel"):
        return OrtMLPClassifier(**settings), MLPClassifier(**settings)
    return OrtMLPRegressor(**settings), MLPRegressor(**settings)


def learned(estimator):
    return {k: v for k, v in vars(estimator).items() if k.endswith("_") and k[0] != "_"}


def assert_same(ours, theirs, X=X, tolerance=1e-10):
    assert learned(ours).keys() == learned(theirs).keys()
    for name, wanted in learned(theirs).items():
        found = getattr(ours, name)
        if name in ("coefs_", "intercepts_"):
            for a, b in zip(found, wanted, strict=True):
                assert_allclose(a, b, atol=tolerance, rtol=0, err_msg=name, strict=True)
        elif name == "classes_" or wanted is None or isinstance(wanted, str):
            assert_array_equal(found, wanted, name, strict=True)
        else:
            assert_allclose(found, wanted, atol=tolerance, rtol=tolerance, err_msg=name)
    if hasattr(theirs, "predict_proba"):
        assert_array_equal(ours.predict(X), theirs.predict(X), strict=True)
        assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), 0, tolerance, strict=True)
    else:
        assert_allclose(ours.predict(X), theirs.predict(X), tolerance, tolerance, strict=True)


def fit_both(task, X=X, weight=None, **settings):
    return [each.fit(X, TARGETS[task], weight) for each in pair(task, **settings)]


@pytest.mark.parametrize("task", ["binary", "values"])
def test_arguments_have_the_same_names_defaults_and_positions(task):
    ours, theirs = (dict(inspect.signature(type(each)).parameters) for each in pair(task))
    assert (ours.pop("device").default, ours.pop("threads").default) == ("cpu", None)
    assert {k: (p.default, p.kind) for k, p in ours.items()} == {
        k: (p.default, p.kind) for k, p in theirs.items()
    }
    positional = [[k for k, p in ps.items() if p.kind != p.KEYWORD_ONLY] for ps in (ours, theirs)]
    assert positional[0] == positional[1]


@pytest.mark.parametrize("weight", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs"])
@pytest.mark.parametrize("task", TARGETS)
def test_every_task_and_solver(task, solver, weight):
    assert_same(*fit_both(task, weight=weight, solver=solver))


@pytest.mark.parametrize("task", ["binary", "multiclass", "multioutput"])
def test_float32_stays_float32(task):
    narrow = X.astype(np.float32)
    ours, theirs = fit_both(task, narrow)
    assert_same(ours, theirs, narrow, 2e-5)
    assert_same(ours, theirs, X, 2e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, bool, np.float16, np.longdouble, ">f8"])
def test_other_types_of_x_train_in_float64(dtype):
    given_X = abs(X * 2).round().astype(dtype)
    assert_same(*fit_both("multiclass", given_X), given_X.astype(np.float64))


@settings(max_examples=25)
@given(
    task=st.sampled_from(list(TARGETS)),
    weighted=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "hidden_layer_sizes": st.sampled_from([(), 5, [3, 4, 2]]),
            "activation": st.sampled_from(["identity", "logistic", "tanh", "relu"]),
            "solver": st.sampled_from(["adam", "sgd"]),
            "alpha": st.sampled_from([0, 0.5]),
            "batch_size": st.sampled_from(["auto", 7, 50]),
            "learning_rate": st.sampled_from(["constant", "invscaling", "adaptive"]),
            "power_t": st.sampled_from([0.1, 0.5]),
            "momentum": st.sampled_from([0, 0.5, 1]),
            "nesterovs_momentum": st.booleans(),
            "beta_1": st.sampled_from([0, 0.8]),
            "beta_2": st.sampled_from([0, 0.9]),
            "epsilon": st.sampled_from([1e-3, 0.1]),
            "shuffle": st.booleans(),
            "early_stopping": st.booleans(),
            "validation_fraction": st.sampled_from([0.1, 0.3]),
            "n_iter_no_change": st.sampled_from([1, np.inf]),
            "tol": st.sampled_from([0, 0.05]),
            "random_state": st.integers(0, 9),
        }
    ),
)
def test_any_combination_of_arguments(task, weighted, options):
    assert_same(*fit_both(task, weight=WEIGHTS if weighted else None, **options))


@pytest.mark.parametrize("early_stopping", [False, True])
@pytest.mark.parametrize("schedule", ["constant", "adaptive", "invscaling"])
def test_stopping_and_rates_print_the_same(schedule, early_stopping, capsys):
    printed = []
    estimators = pair("binary", solver="sgd", learning_rate=schedule, verbose=True, max_iter=60)
    for each in estimators:
        each.set_params(tol=0.01, n_iter_no_change=2, early_stopping=early_stopping)
        each.fit(X, TARGETS["binary"])
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]
    assert printed[0].endswith("Stopping.\n")
    assert_same(*estimators)


def test_the_same_warnings():
    found = []
    for each in pair("multiclass", batch_size=1000):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            each.fit(X, TARGETS["multiclass"][:, None])
        found.append([(warning.category, str(warning.message)) for warning in caught])
    assert found[0] == found[1]
    assert len(found[0]) == 3


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_the_reported_loss_is_clipped_alike(task):
    ours, theirs = fit_both(task, X * 1e5, max_iter=1)
    assert 5 < ours.loss_ == pytest.approx(theirs.loss_, rel=1e-3)


@pytest.mark.parametrize("options", [{}, {"solver": "sgd", "learning_rate": "invscaling"}])
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel", "values"])
def test_partial_fit(task, options):
    y, estimators = TARGETS[task], pair(task, batch_size="auto", **options)
    classes = np.arange(3) if task == "multilabel" else np.unique(y)
    for each in estimators:
        for rows in (slice(0, 40), slice(40, 41), slice(41, None), slice(0, 40)):
            known = {} if task == "values" else {"classes": classes}
            each.partial_fit(X[rows], y[rows], WEIGHTS[rows], **known)
    assert_same(*estimators)


# scikit-learn 1.7 itself fails to stop early on labels that are text.
STOPPING = pytest.param({"early_stopping": True}, marks=pytest.mark.stock_only)


@pytest.mark.parametrize("options", [{}, STOPPING, {"solver": "lbfgs"}])
def test_warm_start(options):
    estimators = fit_both("multiclass", warm_start=True, **options)
    assert_same(*(each.fit(X[::2], TARGETS["multiclass"][::2]) for each in estimators))


def test_edited_weights_are_used_by_predict_and_partial_fit():
    estimators = fit_both("values")
    for each in estimators:
        each.partial_fit(X, TARGETS["values"]).predict(X)
        each.coefs_[0][:2] = 0
        each.intercepts_[1] = np.ones(4)
    assert_same(*estimators)
    assert_same(*(each.partial_fit(X, TARGETS["values"]) for each in estimators))


def test_a_random_state_object_is_left_at_the_same_draw():
    estimators = pair("binary", early_stopping=True)
    for each in estimators:
        each.set_params(random_state=np.random.RandomState(1)).fit(X, TARGETS["binary"])
    assert estimators[0].random_state.rand() == estimators[1].random_state.rand()


def test_sparse_multilabel_targets_come_back_sparse():
    y = sparse.csr_array(TARGETS["multilabel"])
    ours, theirs = (each.fit(X, y).predict(X) for each in pair("multilabel"))
    assert_array_equal(ours.toarray(), theirs.toarray())


def test_one_class():
    assert_same(*(each.fit(X, ["oak"] * len(X)) for each in pair("binary")))


def test_a_single_class_is_always_right_in_validation():
    ours, theirs = pair("binary", early_stopping=True, learning_rate_init=1e-6)
    for each in ours, theirs:
        each.fit(X, np.full(len(X), 7))
    assert ours.validation_scores_ == theirs.validation_scores_ == [1.0] * 4
