"""What the CUDA target runs in place of some nodes gives their results, and indices are checked."""

import numpy as np
import pytest

from ortdata import OrtDataLoader, Trainer
from ortdata._backends import CUDA, serialize
from ortdata._ir import Graph
from ortdata._runtime import Session
from tests.cuda import models
from tests.models import assert_same_parameters, parse


@pytest.mark.parametrize(
    "make",
    [models.strided, lambda: models.recurrent("LSTM"), lambda: models.recurrent("GRU")],
    ids=["strided", "LSTM", "GRU"],
)
def test_gradients_equal_the_cpus(make, accelerator):
    model, X = make()
    found, wanted = (
        Trainer(model, "cross_entropy", device=device, tf32=False).gradients(X, models.LABELS)
        for device in (accelerator, "cpu")
    )
    assert found[0] == pytest.approx(wanted[0], 1e-4)
    assert_same_parameters(found[1], wanted[1], 1e-4)


def test_no_float64_reaches_the_providers_softmax(accelerator):
    x, values = Graph().input("x", np.float64, [4, 5, 6]), np.random.RandomState(0).randn(4, 5, 6)
    outputs = {op: x.op(op, axis=1) for op in ("Softmax", "LogSoftmax")}
    model = serialize(outputs, CUDA).model
    assert not outputs.keys() & {node.op_type for node in model.graph.node}
    found = Session(model.SerializeToString(), accelerator).run({"x": values + 1000})
    wanted = np.exp(values) / np.exp(values).sum(1, keepdims=True)
    np.testing.assert_allclose(found, [wanted, np.log(wanted)], rtol=1e-11)


@pytest.mark.parametrize("count", [32, 33, 1100])
def test_a_wide_concat_becomes_a_tree_with_the_same_result(count):
    graph = Graph()
    parts = [graph.constant([k], np.float32) for k in range(count - 1)]
    joined = graph.concat([*parts, graph.input("x", np.float32, [1])], 0)
    model = serialize({"y": joined}, CUDA).model
    assert max(len(node.input) for node in model.graph.node) == 32
    (found,) = Session(model.SerializeToString()).run({"x": np.float32([count - 1])})
    assert found.tolist() == list(range(count))


@pytest.mark.parametrize("code", [7, -14])
def test_an_index_past_its_table_is_refused_before_any_step(code, accelerator):
    model, X = models.embedding()
    trainer = Trainer(model, "cross_entropy", device=accelerator)
    X[10, 1], X[0, 1] = code, -13
    loader = OrtDataLoader(X, models.LABELS, None, 5, accelerator)
    message = rf"of X give the Gather of node 'out' the index {code + 3}, but it takes -10 to 9\."
    for call in (
        lambda: trainer.fit(loader),
        lambda: trainer.fit(loader, accumulate=2),
        lambda: trainer.fit([(X[:3], [0] * 3), (X[9:], [0] * 3)]),
        lambda: trainer.evaluate(loader),
        lambda: trainer.predict(X),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert trainer.steps == 0
    assert trainer.step(X[:10], models.LABELS[:10]) > 0


def test_a_length_past_the_sequence_is_refused(accelerator):
    model, X = models.recurrent("GRU")
    X["lengths"][3] = 5
    with pytest.raises(ValueError, match="GRU of node 'y' the index 5, but it takes 0 to 4"):
        Trainer(model, "cross_entropy", device=accelerator).predict(X)


def test_each_axis_of_a_gather_by_tuples_is_checked(accelerator):
    graph = "g (int64[n, 2] X) => (float[n] out) { out = GatherND(w, X) }"
    trainer = Trainer(parse(graph, w=models.floats(5, 3)), device=accelerator)
    assert trainer.predict(np.array([[4, 2], [-5, -3]])).shape == (2,)
    with pytest.raises(ValueError, match=r"GatherND of .* index 4, but it takes -3 to 2"):
        trainer.predict(np.array([[4, 2], [2, 4]]))
