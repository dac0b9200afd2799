import pickle

import numpy as np
import onnx
import pytest
from onnx import helper

from ortdata import Trainer, optim
from tests.importer.files import assert_pickles, normal, parse, run

X = normal(8, 3)


def test_everything_but_the_weights_is_as_it_was():
    model = parse("Y = MatMul(X, W)", opset=11, W=(3, 2))
    model.producer_name, model.doc_string, model.model_version = "me", "A <model>", 7
    model.graph.doc_string = model.graph.initializer[0].doc_string = "notes"
    helper.set_model_props(model, {"labels": "oak, elm"})
    trainer = Trainer(model)
    trainer.step(X, normal(8, 2))
    exported = pickle.loads(pickle.dumps(trainer)).to_onnx()
    assert exported != model
    model.graph.initializer[0].raw_data = trainer.get_parameters()["W"].tobytes()
    assert exported == model


@pytest.mark.parametrize(
    ("opset", "norm"),
    [
        (15, "H, m, v = BatchNormalization<training_mode = 1>"),
        (12, "H, m, v, saved_m, saved_v = BatchNormalization"),
    ],
)
def test_dropout_and_batch_normalization_are_exported_in_inference_mode(opset, norm):
    body = f"Z = MatMul(X, W) {norm}(Z, ones, zeros, zeros, ones) Y = Dropout(H, rate, on)"
    fills = {"ones": np.ones(4, "f"), "zeros": np.zeros(4, "f"), "rate": np.float32(0.5)}
    model = parse(body, "(float[8, 3] X) => (float[8, 4] Y)", opset, W=(3, 4), on=True, **fills)
    trainer, y = Trainer(model, seed=0), normal(8, 4)
    assert trainer.step(X, y) != pytest.approx(trainer.evaluate((X, y)), rel=0.05)
    exported = trainer.to_onnx()
    onnx.checker.check_model(exported, full_check=True)
    assert [port.name for port in (*exported.graph.input, *exported.graph.output)] == ["X", "Y"]
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in exported.graph.initializer}
    batch_mean = (X @ normal(3, 4, seed=1)).mean(0)
    np.testing.assert_allclose(weights["zeros_1"], 0.1 * batch_mean, atol=1e-6)
    for rows in (X[:1], X[:5]):
        np.testing.assert_allclose(run(exported, rows)[0], trainer.predict(rows), atol=1e-5)
    assert_pickles(trainer, X, y)


def half():
    body = """
        H = Cast<to = 10>(X) Z = MatMul(H, W) c = Constant<value = float16 {16384}>() Y = Mul(Z, c)
    """
    return parse(body, "(float[N, 3] X) => (float16[N, 2] Y)", W=np.ones((3, 2), np.float16))


def test_float16_trains_in_float32_and_is_exported_as_float16():
    trainer, y = Trainer(half(), optimizer=optim.Adam(1e-5)), normal(8, 2)
    trainer.step(X, y)
    # In float16 an update this small would round away.
    np.testing.assert_allclose(abs(trainer.get_parameters()["W"] - 1), 1e-5, rtol=0.02)
    assert_pickles(trainer, X, y)
    assert trainer.to_onnx() == half()
    np.testing.assert_allclose(run(half(), X)[0], trainer.predict(X), atol=0.01)


def test_a_weight_too_large_for_float16_is_not_exported_as_infinity():
    trainer = Trainer(half())
    trainer.set_parameters({"W": np.full((3, 2), 1e5)})
    with pytest.raises(ValueError, match=r"'W' has grown to 100000.*float16"):
        trainer.to_onnx()
