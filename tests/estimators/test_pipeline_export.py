"""`skl2onnx.to_onnx` converts the estimators as it does scikit-learn's."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from skl2onnx import to_onnx
from sklearn.ensemble import VotingClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ortdata import OrtClassifier, OrtMLPClassifier, OrtMLPRegressor, OrtRegressor, layers
from tests.estimators.problems import TARGETS, X, network
from tests.importer.files import run

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
NARROW = X.astype(np.float32)
SMALL = {"hidden_layer_sizes": (4,), "max_iter": 2, "random_state": 0}


def converted(estimator, y, rows=NARROW, **options):
    pipeline = make_pipeline(StandardScaler(), estimator).fit(X, y)
    model = to_onnx(pipeline, rows[:1], **{"target_opset": 21} | options)
    onnx.checker.check_model(model, full_check=type(estimator).__module__ == "ortdata")
    return pipeline, model


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (TARGETS["multiclass"], {}),
        (TARGETS["multiclass"], {"options": {"zipmap": False}, "target_opset": 12}),
        (X[:, 0] > 0, {"target_opset": None}),
        (np.int32(X[:, 0] > 0) * 7, {"options": {"zipmap": "columns"}}),
        (TARGETS["multilabel"], {"options": {"zipmap": False}}),
        (TARGETS["values"], {"target_opset": 15}),
        (TARGETS["values"], {"rows": X}),
    ],
)
def test_an_mlp_gives_the_file_that_scikit_learns_gives(y, options):
    kinds = (
        (OrtMLPRegressor, MLPRegressor) if y.dtype == float else (OrtMLPClassifier, MLPClassifier)
    )
    ours, theirs = (converted(kind(**SMALL), y, **options)[1] for kind in kinds)
    assert [port.name for port in ours.graph.output] == [port.name for port in theirs.graph.output]
    rows = options.get("rows", NARROW)
    for found, wanted in zip(run(ours, rows), run(theirs, rows), strict=True):
        if isinstance(wanted, list):
            assert list(found[0]) == list(wanted[0])
            found, wanted = ([list(row.values()) for row in each] for each in (found, wanted))
        if np.asarray(wanted).dtype == object:
            assert found.tolist() == wanted.tolist()
        else:
            assert_allclose(found, wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize("opset", [18, 21])
def test_a_users_model_is_converted_in_inference_mode(opset):
    model = network(3, layers.BatchNorm(), layers.Dropout(), layers.Linear(3))
    classifier, options = OrtClassifier(model, max_iter=2), {"zipmap": False}
    pipeline, file = converted(
        classifier, TARGETS["multiclass"], options=options, target_opset=opset
    )
    labels, probabilities = run(file, NARROW)
    assert labels.tolist() == pipeline.predict(X).tolist()
    assert_allclose(probabilities, pipeline.predict_proba(X), atol=1e-5)
    pipeline, file = converted(OrtRegressor(network(2), max_iter=2), TARGETS["multioutput"])
    assert_allclose(run(file, NARROW)[0], pipeline.predict(X), atol=1e-5)


def test_inside_other_estimators():
    search = GridSearchCV(OrtMLPClassifier(**SMALL), {"alpha": [0.1]}, cv=2)
    pair = [(name, OrtMLPClassifier(size, max_iter=2)) for name, size in [("a", 3), ("b", 4)]]
    for outer in (search, VotingClassifier(pair, voting="soft", flatten_transform=False)):
        pipeline, file = converted(outer, TARGETS["multiclass"], options={"zipmap": False})
        assert_allclose(run(file, NARROW)[1], pipeline.predict_proba(X), atol=1e-5)


@pytest.mark.slow
def test_skl2onnx_may_be_imported_after_the_fit():
    program = """if True:
        import sys, numpy, ortdata
        X = numpy.eye(2, dtype="f")
        fitted = ortdata.OrtMLPRegressor().partial_fit(X, [0, 1])
        assert "skl2onnx" not in sys.modules
        import skl2onnx
        print(skl2onnx.to_onnx(fitted, X).graph.output[0].name)
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "variable\n"
