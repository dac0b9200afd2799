"""Where the standard, its shape inference and the runtime differ, training follows the runtime."""

import numpy as np
import pytest
from onnx import defs

from ortdata import Trainer, layers
from tests.importer.files import normal, parse, run

X = normal(2, 3)


def assert_trains_what_runs(model, X):
    trainer, wanted = Trainer(model, trainable=["W"]), run(model, X)[0]
    np.testing.assert_allclose(trainer.predict(X), wanted, atol=1e-5, strict=True)
    assert trainer.gradients(X, wanted + 1)[0] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("source", ["Z", "constant"])
@pytest.mark.parametrize(
    ("start", "end"), [(-9, -9), (-4, -(2**63)), (9, 2**63 - 1), (1, 2**31 - 1)]
)
def test_a_backward_slice_beyond_the_ends(source, start, end):
    body = f"Z = Mul(X, W) S = Slice({source}, start, end, back, back) Y = Concat<axis = 1>(Z, S)"
    bounds = {"start": [start], "end": [end], "back": [-1]}
    assert_trains_what_runs(parse(body, W=(3,), constant=(2, 3), **bounds), X)


@pytest.mark.parametrize("source", ["Z", "constant"])
def test_a_squeeze_with_empty_axes(source):
    body = f"Z = Mul(X, W) U = Unsqueeze({source}, one) S = Squeeze(U, none) Y = Add(S, Z)"
    axes = {"one": [1], "none": np.zeros(0, np.int64)}
    assert_trains_what_runs(parse(body, W=(3,), constant=(2, 3), **axes), X)


@pytest.mark.parametrize("name", ["Affine", "Elu", "HardSigmoid", "LeakyRelu", "ThresholdedRelu"])
def test_a_recurrent_activation_with_no_alpha(name):
    settings = (
        f'hidden_size = 2, activations = ["Sigmoid", "{name}", "Tanh"], activation_beta = [0.7]'
    )
    body = f"T = Transpose<perm = [1, 0, 2]>(X) a, h = LSTM<{settings}>(T, W, R) Y = Squeeze(h, z)"
    ports = "(float[N, 4, 3] X) => (float[N, 2] Y)"
    assert_trains_what_runs(parse(body, ports, W=(1, 8, 3), R=(1, 8, 2), z=[0]), normal(2, 4, 3))


def dilated(op, side="UPPER", stride=1, length=8):
    window = f'kernel_shape = [3], dilations = [2], strides = [{stride}], auto_pad = "SAME_{side}"'
    ports = f"(float[N, 1, {length}] X) => (float[N, 1, M] Y)"
    return parse(f"Z = Mul(X, W) Y = {op}<{window}>(Z)", ports, W=(1,))


@pytest.mark.parametrize("op", ["AveragePool", "LpPool", "MaxPool"])
@pytest.mark.parametrize("window", [("UPPER", 1, "L"), ("UPPER", 2, 8), ("LOWER", 2, 8)])
def test_dilated_same_pooling_is_exported_so_that_the_runtime_computes_the_standards(op, window):
    trainer, X = Trainer(dilated(op, *window)), normal(2, 1, 8)
    wanted = run(trainer.to_onnx(), X)[0]
    assert wanted.shape == (2, 1, 8 // window[1])
    np.testing.assert_allclose(trainer.predict(X), wanted, atol=1e-5)


def test_dilated_same_pooling_that_cannot_be_exported_so_is_refused():
    with pytest.raises(ValueError, match="Give the node explicit pads"):
        Trainer(dilated("MaxPool", stride=2, length="L"))


def test_mean_variance_normalization_far_from_zero():
    body = "Z = Mul(X, W) Y = MeanVarianceNormalization<axes = [1]>(Z)"
    model, row = (
        parse(body, "(float[N, 4] X) => (float[N, 4] Y)", W=np.ones(4, "f")),
        [0, 0.1, 0.2, 0.4],
    )
    found = Trainer(model).predict(np.float32([row]) + 1000)
    np.testing.assert_allclose(found[0], (row - np.mean(row)) / np.std(row), atol=1e-3)


@pytest.mark.skipif(defs.onnx_opset_version() < 29, reason="The reduction came with opset 29.")
def test_a_scattered_mean_counts_the_element_that_was_there():
    body = 'S = ScatterElements<reduction = "mean">(data, places, W) Y = Mul(X, S)'
    values = {"data": np.float32([1]), "places": [0, 0], "W": np.float32([2, 6])}
    trainer = Trainer(
        parse(body, "(float[N, 1] X) => (float[N, 1] Y)", 29, **values), trainable=["data", "W"]
    )
    loss, grads = trainer.gradients([[1.0]], [[0.0]])
    assert (loss, *grads["data"], *grads["W"]) == pytest.approx([9, 2, 2, 2])


@pytest.mark.parametrize(
    ("stack", "row", "small", "message"),
    [
        ([layers.LSTM(2, last=True)], (None, 3), (0, 3), "no steps"),
        ([layers.Conv(2, 3), layers.GlobalMaxPool()], (1, None, None), (1, 2, 2), "does not fit"),
        (
            [layers.Conv(2, 1), layers.MaxPool(3), layers.GlobalMaxPool()],
            (1, None),
            (1, 2),
            "not fit",
        ),
    ],
)
def test_a_short_batch_is_refused_also_once_lengths_are_open(stack, row, small, message):
    trainer = Trainer(layers.sequential(stack, row, seed=0))
    for length in (8, 10):
        batch = normal(2, *(n or length for n in row))
        trainer.step(batch, trainer.predict(batch))
    with pytest.raises(ValueError, match=message):
        trainer.predict(normal(2, *small))
    with pytest.raises(ValueError, match=message):
        trainer.step(normal(2, *small), np.zeros((2, 2)))


@pytest.mark.skipif(defs.onnx_opset_version() < 23, reason="Attention came with opset 23.")
@pytest.mark.parametrize("precision", ["", "<softmax_precision = 1>", "<softmax_precision = 11>"])
@pytest.mark.parametrize("hidden", [np.False_, np.float32(-np.inf)])
def test_attention_with_a_row_that_is_all_masked(precision, hidden):
    mask = np.array([[hidden] * 2, [hidden, hidden == 0]], hidden.dtype)
    body, shape = f"Z = Mul(X, W) Y = Attention{precision}(Z, Z, Z, mask)", "float[N, 1, 2, 3]"
    model, X = parse(body, f"({shape} X) => ({shape} Y)", 23, W=(3,), mask=mask), normal(1, 1, 2, 3)
    trainer = Trainer(model)
    # The second row sees only itself, and the first gives zeros.
    wanted = X[0, 0, 1] ** 2 * trainer.get_parameters()["W"] / 3
    np.testing.assert_allclose(trainer.gradients(X, 0 * X)[1]["W"], wanted, rtol=1e-5)
