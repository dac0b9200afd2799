import numpy as np
import onnxruntime
import pytest

from ortdata import Trainer
from ortdata._autodiff.rules import Mode
from ortdata._backends.serializing import serialize
from ortdata._ir.graph import Graph
from ortdata._onnx.importer.importer import import_model
from ortdata._onnx.tracing.replay import trace
from tests.autodiff.rules import harness
from tests.autodiff.rules.cases_recurrent import CASES
from tests.kernels.running import run
from tests.models import parse


def gru(attributes="hidden_size = 2", kind="float", state_rows=None):
    rng, dtype = np.random.RandomState(0), np.float32 if kind == "float" else np.float64
    weights = {name: rng.normal(size=(1, 6, 2)).astype(dtype) for name in "WR"}
    if state_rows:
        weights["h"] = np.ones((1, state_rows, 2), dtype)
    text = f"""gru ({kind}[rows, n, 2] X, int32[rows] lengths) => ({kind}[rows, 1, 2] out) {{
        steps = Transpose<perm = [1, 0, 2]>(X)
        all, last = GRU<{attributes}>(steps, W, R, , lengths{", h" if state_rows else ""})
        out = Transpose<perm = [1, 0, 2]>(last)
    }}"""
    return parse(text, **weights)


def batch(*lengths):
    rng, rows = np.random.RandomState(1), len(lengths)
    X = {"X": rng.normal(size=(rows, 4, 2)), "lengths": np.array(lengths)}
    return X, rng.normal(size=(rows, 1, 2))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_inference_equals_training_on_the_runtimes_kernel_and_on_ours(case):
    rng, found = np.random.RandomState(0), []
    floats = {f"in{i}": x for i, x in enumerate(case.inputs) if isinstance(x, harness.Floats)}
    point = {name: x.draw(rng).astype(np.float32) for name, x in floats.items()}
    model, names = (
        import_model(harness._model(case, np.float32)),
        [f"out{i}" for i in range(case.outputs)],
    )
    for training in (False, True):
        graph = Graph()
        given = {name: graph.input(name, np.float32, x.shape) for name, x in point.items()}
        outputs = trace(model, names, given, Mode(training))
        written = serialize(dict(zip(names, outputs, strict=True))).model
        assert (case.op in {node.op_type for node in written.graph.node}) != training
        found.append(onnxruntime.InferenceSession(written.SerializeToString()).run(None, point))
    graph = Graph(has_own_kernels=True)
    given = {name: graph.input(name, np.float32, x.shape) for name, x in point.items()}
    found.append(run(trace(model, names, given, Mode()), point))
    for fused, looped, native in zip(*found, strict=True):
        np.testing.assert_allclose(fused, looped, atol=1e-5)
        np.testing.assert_allclose(fused, native, atol=1e-5)


def test_float64_for_which_the_runtime_has_no_kernel():
    single, double = Trainer(gru()), Trainer(gru(kind="double"))
    X, y = batch(4, 2, 0)
    assert double.predict(X).dtype == np.float64
    np.testing.assert_allclose(double.predict(X), single.predict(X), atol=1e-5)
    for name, grad in single.gradients(X, y)[1].items():
        np.testing.assert_allclose(double.gradients(X, y)[1][name], grad, atol=1e-5)


def test_a_batch_of_no_steps_is_refused():
    X, y = batch(0, 0)
    with pytest.raises(ValueError, match="GRU is given sequences of no steps"):
        Trainer(gru()).step(X | {"X": X["X"][:, :0]}, y)


@pytest.mark.parametrize("length", [5, -1])
def test_a_length_out_of_range_is_refused(length):
    with pytest.raises(ValueError, match=f"Invalid sequence length: {length}"):
        Trainer(gru()).step(*batch(3, length))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attributes": 'activations = ["Sigmoid", "Swish"]'}, "the activation 'Swish'"),
        ({"attributes": 'activations = ["Sigmoid"]'}, "needs 2 of them"),
        ({"attributes": 'activations = ["Sigmoid", "ScaledTanh"]'}, "needs activation_alpha"),
        ({"attributes": 'direction = "both"'}, "direction 'both'"),
        ({"attributes": "hidden_size = 3"}, r"W has shape \(1, 6, 2\).*need \(1, 9, 2\)"),
        ({"state_rows": 1}, r"initial_h has shape \(1, 1, 2\).*need \(1, 2, 2\)"),
    ],
)
def test_a_malformed_node_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Trainer(gru(**options)).step(*batch(3, 4))
