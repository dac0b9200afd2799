import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import load_file

from ortdata import layers
from tests.cli.tables import orders


def run(path, values):
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    results = session.run(None, {x.name: np.asarray(values[x.name]) for x in session.get_inputs()})
    return dict(zip((output.name for output in session.get_outputs()), results, strict=True))


def step(X, y):
    """The loss, the exported state, and the state after one step."""
    protocol, state = (
        json.loads(Path("out/step.json").read_text()),
        load_file("out/state.safetensors"),
    )
    results = run("out/step.onnx", state | {protocol["inputs"][0]: X, protocol["target"]: y})
    return results[protocol["loss"]], state, {k: results[v] for k, v in protocol["state"].items()}


def test_a_step_of_gradient_descent(ortdata):
    onnx.save(layers.sequential([layers.Linear(1)], 3, seed=0), "m.onnx")
    start = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load("m.onnx").graph.initializer}
    line = "export-step m.onnx --out out --optimizer SGD --learning-rate 0.1 --trainable *weight"
    assert "1 parameter on squared_error, with SGD at a learning rate of 0.1" in ortdata(line).out
    X, y = np.split(np.random.default_rng(0).random((8, 4), np.float32), [3], axis=1)
    error = X @ start["0.weight"] + start["0.bias"] - y
    loss, _, after = step(X, y)
    np.testing.assert_allclose(loss, np.mean(error**2), rtol=1e-5)
    np.testing.assert_allclose(after["0.weight"], start["0.weight"] - 0.2 * X.T @ error / 8, 1e-5)
    assert "0.bias" not in after


@pytest.mark.parametrize(
    ("ending", "options", "loss"),
    [
        ([layers.Softmax()], "", "cross_entropy"),
        ([layers.Sigmoid()], "", "binary_cross_entropy"),
        ([], "--loss cross_entropy", "cross_entropy"),
    ],
)
def test_the_loss_follows_the_models_ending(ortdata, ending, options, loss):
    onnx.save(layers.sequential([layers.Linear(2), *ending], 3), "m.onnx")
    assert f" on {loss}, with Adam" in ortdata(f"export-step m.onnx --out out {options}").out


def test_a_step_that_trains_adapters_alone(ortdata):
    onnx.save(layers.sequential([layers.Linear(4), layers.Linear(1)], 3, seed=0), "m.onnx")
    ortdata("export-step m.onnx --out out --optimizer sgd --lora-rank 2 --lora-target 0.weight")
    *_, after = step(np.ones((2, 3), np.float32), np.ones((2, 1), np.float32))
    assert sorted(x.shape for x in after.values() if x.ndim == 2) == [(2, 3), (4, 2)]


@pytest.mark.parametrize("target", ["size", "price"])
def test_a_tables_model_comes_with_its_encoding(ortdata, trained, target):
    model, rows = trained / f"{target}.onnx", orders(50, seed=1)
    ortdata(f"export-step {model} --out out --learning-rate 1e-5")
    (X,), whole = run("out/encode.onnx", rows).values(), run(model, rows)
    card = json.loads(onnx.load(model).metadata_props[0].value)
    if target == "size":
        y = np.searchsorted(card["classes"], rows["size"])
        expected = -np.log(whole["probabilities"][np.arange(50), y]).mean()
    else:
        y = ((rows[["price"]].to_numpy() - card["offset"]) / card["scale"]).astype(np.float32)
        expected = np.mean(((whole["prediction"] - rows.price) / card["scale"][0]) ** 2)
    loss, before, after = step(X, y)
    np.testing.assert_allclose(loss, expected, rtol=1e-3)
    assert (before["network.1.weight"] != after["network.1.weight"]).any()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("step.onnx --out out --loss mse", "loss is 'mse', but must be one of"),
        ("step.onnx --out out --trainable head*", "matches none of"),
        ("step.onnx --out step.onnx", "which is a file"),
        ("step.onnx --out .", "also an input"),
    ],
)
def test_a_failure_writes_nothing(ortdata, line, message):
    model = layers.sequential([layers.Linear(1)], 3)
    onnx.save(model, "step.onnx")
    assert message in ortdata.error(f"export-step {line}")
    assert [onnx.load(path) for path in Path().iterdir()] == [model]


def test_an_earlier_models_encoder_does_not_stay(ortdata, trained):
    ortdata(f"export-step {trained}/price.onnx --out step")
    assert Path("step/encode.onnx").exists()
    onnx.save(layers.sequential([layers.Linear(1)], 2, seed=0), "plain.onnx")
    ortdata("export-step plain.onnx --out step")
    assert not Path("step/encode.onnx").exists()
