"""A step that is not finite is refused on every back end, and the error says where it failed."""

import numpy as np
import pytest

from ortdata import DivergenceError, OrtClassifier, OrtDataLoader, Trainer, layers, optim
from ortdata._runtime.devices import SIMULATED
from tests.models import assert_same_parameters, blobs, parse

X, y = blobs(24)
SQUARING = [optim.Adam(), optim.AdamW(), optim.RMSprop(), optim.Adagrad()]


@pytest.fixture(params=["native", "standard", "simulated"])
def backend(request):
    return {"device": SIMULATED} if request.param == "simulated" else {"kernels": request.param}


def mlp():
    return layers.sequential([layers.Linear(8), layers.ReLU(), layers.Linear(3)], 4, seed=0)


def spoilt():
    """The loss stays finite, and the square of a gradient does not."""
    rows = X.copy()
    rows[13] = 1e25
    return rows, (Trainer(mlp()).predict(rows).argmax(axis=1) + 1) % 3


@pytest.mark.parametrize("optimizer", SQUARING, ids=lambda each: type(each).__name__)
def test_a_step_that_overflows_the_optimizers_state_changes_nothing(optimizer, backend):
    trainer, twin = (Trainer(mlp(), "cross_entropy", optimizer, **backend) for _ in range(2))
    for each in (trainer, twin):
        each.step(X, y)
    with pytest.raises(DivergenceError, match=r"'2.weight' overflows.*holds 1e\+25") as caught:
        trainer.step(*spoilt())
    assert "learning rate" not in str(caught.value)
    assert trainer.step(X, y) == twin.step(X, y)
    assert_same_parameters(trainer, twin)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_fit_that_overflows_the_optimizers_state_is_refused(accumulate, backend):
    trainer = Trainer(mlp(), "cross_entropy", **backend)
    with pytest.raises(DivergenceError, match=r"'2.weight' overflows.*before epoch 1"):
        trainer.fit(OrtDataLoader(*spoilt(), batch_size=4, seed=0), accumulate=accumulate)
    assert trainer.steps == 0
    assert_same_parameters(trainer, Trainer(mlp()))


def through(operators):
    body = f"h = MatMul(X, a) {operators} out = MatMul(z, b)"
    weights = {"a": np.eye(2, dtype="f"), "b": np.ones((2, 1), "f")}
    model = parse(f"g (float[n, 2] X) => (float[n, 1] out) {{ {body} }}", **weights)
    for node in model.graph.node:
        node.name = f"/{node.output[0]}_layer/{node.op_type}"
    return model


@pytest.mark.parametrize(
    ("operators", "row", "place"),
    [
        ("z = Log(h)", [1, -1], r"in layer 'z_layer' \(node '/z_layer/Log'\)"),
        ("e = Exp(h) z = Relu(e)", [1, 100], "in layer 'e_layer'"),
        ("z = Asin(h)", [0.5, 1], "in the gradient of layer 'z_layer'"),
    ],
)
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_row_outside_an_operators_domain_names_the_layer_and_not_the_rate(
    operators, row, place, accumulate, backend
):
    rows = np.full((12, 2), 0.5, "f")
    rows[7] = row
    trainer = Trainer(through(operators), optimizer=optim.SGD(0.0), **backend)
    with pytest.raises(DivergenceError, match=f"{place}.*no other learning rate helps") as caught:
        trainer.fit(OrtDataLoader(rows, np.ones(12), batch_size=2, seed=0), accumulate=accumulate)
    assert "Lower the learning rate" not in str(caught.value)


def test_an_infinity_that_a_mask_puts_in_is_not_blamed():
    masking = "m = Constant<value = float[2] {0, -inf}>() s = Add(h, m) p = Softmax(s)"
    trainer = Trainer(through(f"{masking} l = Log(h) z = Mul(p, l)"), trainable=["a", "b"])
    with pytest.raises(DivergenceError, match="in layer 'l_layer'"):
        trainer.step([[-1.0, 1.0]], [0.0])


def test_a_rate_that_is_too_high_is_blamed_and_a_layer_is_named(backend):
    trainer = Trainer(mlp(), optimizer=optim.SGD(1e3), **backend)
    with pytest.raises(DivergenceError, match=r"'[02][.'].*rate of 1000.*Lower the learning rate"):
        trainer.fit(OrtDataLoader(X, X[:, :3], batch_size=2, seed=0), 5)


def test_a_first_update_that_overflows_blames_the_rate(backend):
    trainer = Trainer(mlp(), optimizer=optim.SGD(3e38), **backend)
    with pytest.raises(DivergenceError, match=r"'2.\w+' is no longer finite.*Lower the learning"):
        trainer.step(X, 100 * X[:, :3])


def test_an_estimator_passes_the_finding_on():
    with pytest.raises(DivergenceError, match=r"'2.weight' overflows.*holds 1e\+25"):
        OrtClassifier(mlp(), random_state=0).fit(*spoilt())


def test_a_bad_index_and_a_bad_shape_name_the_layer(backend):
    body = "e = Gather(t, X) f = Flatten(e) out = MatMul(f, w)"
    graph = f"g (int64[n, m] X) => (float[n, 1] out) {{ {body} }}"
    model = parse(graph, t=np.ones((5, 2), "f"), w=np.ones((4, 1), "f"))
    for node, layer in zip(model.graph.node, ["words", "flat", "head"], strict=True):
        node.name = f"/{layer}/{node.op_type}"
    with pytest.raises(ValueError, match="/words/Gather"):
        Trainer(model, **backend).step([[0, 5]], [1.0])
    with pytest.raises(ValueError, match="layer 'head'"):
        Trainer(model, **backend).step([[0, 1, 2]], [1.0])
