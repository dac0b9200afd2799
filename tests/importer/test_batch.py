import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ortdata import OrtDataLoader, Trainer
from ortdata._ir import Place, RowAnalysis
from ortdata._ir.rows import RowAxis
from ortdata._onnx.importer import import_model
from ortdata._onnx.tracing import Replay
from tests.exported.torch_oracle import EXPORTERS, export
from tests.importer.files import assert_pickles, normal, parse, run


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0][:, -1]


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 4)

    def forward(self, x):
        heads = self.project(x).view(len(x), 6, 2, 2).transpose(1, 2).reshape(-1, 6, 2)
        mixed = (heads @ heads.transpose(1, 2)).softmax(-1) @ heads
        return mixed.view(len(x), -1)


def convolutional():
    return nn.Sequential(nn.Conv1d(6, 2, 2), nn.GroupNorm(1, 2), nn.Flatten(), nn.Linear(6, 2))


def encoder():
    return nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True))


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("build", [convolutional, Recurrent, Attending, encoder])
def test_a_fixed_batch_is_freed_in_training_and_in_the_export(build, size):
    torch.manual_seed(0)
    module, file, X = build(), io.BytesIO(), normal(5, 6, 4)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.randn(size, 6, 4),), file, dynamo=False)
    trainer, expected = Trainer(file.getvalue()), module(torch.from_numpy(X)).detach().numpy()
    onnx.checker.check_model(trainer.to_onnx(), full_check=True)
    np.testing.assert_allclose(run(trainer.to_onnx(), X)[0], expected, atol=1e-5)
    assert trainer.gradients(X, 0 * expected)[0] == pytest.approx((expected**2).mean(), 1e-4)
    assert_pickles(trainer, X, 0 * expected)


PORTS = "(float[4, 3] X) => (float[4, 3] Y)"
MIXING = [
    "Y = Add(Z, table)",
    "Y = Softmax<axis = 0>(Z)",
    "m = ReduceMean(Z, zero) Y = Sub(Z, m)",
    "t = Transpose(Z) Y = Reshape(t, shape)",
    "t = Transpose(Z) g = MatMul(Z, t) Y = MatMul(g, Z)",
    "Y = Gather(Z, order)",
    "Y = Gemm(Z, W, table)",
]


def fixed(body):
    constants = {"zero": [0], "shape": [4, 3], "order": [3, 2, 1, 0]}
    return parse(f"Z = MatMul(X, W) {body}", PORTS, W=(3, 3), table=(4, 3), **constants)


@pytest.mark.parametrize("body", MIXING)
def test_a_batch_that_the_model_depends_on_stays_fixed(body):
    trainer, X = Trainer(fixed(body)), normal(10, 3)
    assert trainer.to_onnx().graph.input == fixed(body).graph.input
    with pytest.raises(ValueError, match=r"has 2 rows.*batch_size=4 and last_batch='drop'"):
        trainer.step(X[:2], X[:2])
    trainer.fit(OrtDataLoader(X, X, batch_size=4, last_batch="overlap"))
    expected = np.concatenate([run(trainer.to_onnx(), part)[0] for part in (X[:4], X[4:8])])
    np.testing.assert_allclose(trainer.predict(X)[:8], expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("link", "loss", "formula"),
    [
        ("Softmax", "cross_entropy", lambda p: -np.log(p[:, 0])),
        ("Sigmoid", "binary_cross_entropy", lambda p: -np.log(1 - p)),
        ("Exp", "poisson", lambda p: p),
    ],
)
def test_a_fixed_batch_is_scored_on_any_number_of_rows(link, loss, formula):
    trainer = Trainer(fixed(f"S = Add(Z, table) Y = {link}(S)"), loss)
    for rows in (1, 2, 3, 5, 6, 9):
        X = normal(rows, 3)
        y = np.zeros(rows, int) if link == "Softmax" else 0 * X
        assert trainer.predict(X).shape == (rows, 3)
        assert trainer.evaluate((X, y)) == pytest.approx(formula(trainer.predict(X)).mean(), 1e-4)


def test_a_learned_initial_state_is_not_taken_for_a_constant_zero():
    body = """
        T = Transpose<perm = [1, 0, 2]>(X) h = Expand(start, shape)
        all, last = RNN<hidden_size = 3>(T, W, R, "", "", h) Y = Squeeze(last, zero)
    """
    weights = {"start": np.zeros(3, "f"), "W": (1, 3, 3), "R": (1, 3, 3)}
    ports = "(float[2, 5, 3] X) => (float[2, 3] Y)"
    assert "start" in Trainer(parse(body, ports, shape=[1, 2, 3], zero=[0], **weights)).trainable


@settings(max_examples=60)
@given(
    size=st.sampled_from([1, 2, 3]),
    first=st.permutations(range(3)),
    lengths=st.permutations(range(3)),
    op=st.sampled_from(["Softmax", "LpNormalization"]),
    axis=st.integers(0, 2),
)
def test_freeing_never_changes_a_rows_result(size, first, lengths, op, axis):
    body = f"""
        Z = Mul(X, W) T = Transpose<perm = {first}>(Z) R = Reshape(T, middle)
        S = {op}<axis = {axis}>(R) Y = Reshape(S, flat)
    """
    shapes = {"middle": np.array([size, 2, 6])[lengths], "flat": [size, 12]}
    model = parse(body, f"(float[{size}, 3, 4] X) => (float[{size}, 12] Y)", W=(3, 4), **shapes)
    X = normal(3 * size, 3, 4)
    expected = np.concatenate([run(model, part)[0] for part in np.split(X, 3)])
    np.testing.assert_allclose(Trainer(model).predict(X), expected, atol=1e-6)


class Vision(nn.Module):
    """Tokens that are expanded over the batch: two are fresh, and so equal."""

    def __init__(self):
        super().__init__()
        self.token, self.query = nn.Parameter(torch.zeros(1, 1, 4)), nn.Parameter(torch.randn(2, 4))
        self.second = nn.Parameter(torch.zeros(1, 1, 4))
        self.mix, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        tokens = [each.expand(x.shape[0], -1, -1) for each in (self.token, self.second)]
        x = self.mix(torch.cat([*tokens, x], 1)).tanh()
        queries = self.query.expand(x.shape[0], -1, -1)
        return self.head(((queries @ x.transpose(1, 2)).softmax(-1) @ x).mean(1))


@pytest.mark.parametrize(
    ("exporter", "size"), [("dynamo", 4), ("torchscript", 1), ("torchscript", 2)]
)
def test_a_token_that_was_expanded_over_the_batch_is_one_weight(exporter, size):
    torch.manual_seed(0)
    module, X = Vision().eval(), normal(5, 6, 4)
    trainer = Trainer(export(module, torch.randn(size, 6, 4), exporter, free=()))
    module(torch.from_numpy(X)).square().mean().backward()
    grads = trainer.gradients(X, np.zeros((5, 2)))[1].values()
    found, wanted = (
        np.sort(np.concatenate([np.ravel(grad) for grad in each]))
        for each in (grads, [parameter.grad for parameter in module.parameters()])
    )
    np.testing.assert_allclose(found, wanted, atol=1e-6)
    onnx.checker.check_model(trainer.to_onnx(), full_check=True)
    np.testing.assert_allclose(run(trainer.to_onnx(), X)[0], trainer.predict(X), atol=1e-6)
    assert_pickles(trainer, X, np.zeros((5, 2)))


def assert_frees(model, X, size=1):
    """It predicts, exports and scores as the file does, a batch of its size at a time."""
    trainer, parts = Trainer(model, threads=1), np.split(X, len(X) // size)
    expected = np.concatenate([run(model, part)[0] for part in parts])
    np.testing.assert_allclose(trainer.predict(X), expected, atol=1e-5)
    np.testing.assert_allclose(run(trainer.to_onnx(), X)[0], expected, atol=1e-5)
    assert trainer.gradients(X, 0 * expected)[0] == pytest.approx((expected**2).mean(), 1e-4)
    onnx.checker.check_model(trainer.to_onnx(), full_check=True)


@pytest.mark.parametrize("equation", ["bhd,hde->be", "hbd,hde->be", "bhd,hde->he"])
def test_an_einsum_over_an_axis_of_one_does_not_sum_the_rows(equation):
    body = f'H = Reshape(X, shape) Y = Einsum<equation = "{equation}">(H, W)'
    model = parse(body, "(float[1, 4] X) => (float[1, 2] Y)", shape=[1, 1, 4], W=(1, 4, 2))
    assert_frees(model, normal(3, 4))


def test_the_rows_of_an_output_stay_its_first_axis():
    body = "Z = MatMul(X, W) R = Reshape(Z, shape) Y = Transpose<perm = [1, 0, 2]>(R)"
    model = parse(body, "(float[1, 4] X) => (float[1, 1, 2] Y)", shape=[1, 1, 2], W=(4, 2))
    assert_frees(model, normal(3, 4))


class LearntState(nn.Module):
    def __init__(self, kind, repeats):
        super().__init__()
        self.layer, self.repeats = kind(4, 3, batch_first=True), repeats
        self.states = nn.ParameterList(torch.randn(1, 1, 3) for _ in range(1 + (kind is nn.LSTM)))

    def forward(self, x):
        n = x.shape[0]
        h = [s.repeat(1, n, 1) if self.repeats else s.expand(-1, n, -1) for s in self.states]
        return self.layer(x, h[0] if len(h) == 1 else tuple(h))[0][:, -1]


class Stacked(nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.layer, self.cut = nn.Linear(4, 2), cut

    def forward(self, x):
        a, b, c = self.cut(self.layer(torch.cat([x, x.sin(), x * x])), x.shape[0])
        return a * b - c


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(
    "build",
    [
        lambda: LearntState(nn.GRU, False),
        lambda: LearntState(nn.LSTM, True),
        lambda: Stacked(lambda h, n: h.chunk(3)),
        lambda: Stacked(lambda h, n: (h[:n], h[n:-n], h[-n:])),
    ],
)
def test_learnt_states_and_concatenated_batches_are_freed(build, exporter, size):
    torch.manual_seed(0)
    module = build().eval()
    model = export(module, torch.randn(size, 5, 4), exporter, free=())
    assert_frees(model, normal(3 * size, 5, 4), size)
    counts = [x.size for x in Trainer(model).get_parameters().values()]
    assert sum(counts) == sum(x.numel() for x in module.parameters())


@pytest.mark.parametrize(
    ("link", "loss"),
    [
        ("Identity", "squared_error"),
        ("Softmax", "cross_entropy"),
        ("Sigmoid", "binary_cross_entropy"),
    ],
)
def test_a_batch_of_one_that_stays_fixed_trains_a_row_at_a_time(link, loss):
    body = f"Z = MatMul(X, W) m = ReduceMax(Z) S = Sub(Z, m) T = Mul(S, steep) Y = {link}(T)"
    ports = "(float[1, 3] X) => (float[1, 3] Y)"
    trainer = Trainer(parse(body, ports, W=(3, 3), steep=np.float32(100)), loss)
    assert trainer.to_onnx().graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1
    for rows in range(2, 8):
        X, y = normal(rows, 3), np.arange(rows) % 3 if link == "Softmax" else np.ones((rows, 3))
        each = [trainer.gradients(X[[at]], y[[at]]) for at in range(rows)]
        found, grads = trainer.gradients(X, y)
        assert found == pytest.approx(np.mean([loss for loss, _ in each]), 1e-4)
        wanted = np.mean([grad["W"] for _, grad in each], 0)
        np.testing.assert_allclose(grads["W"], wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("body", MIXING[1:5])
def test_the_runtime_overrules_an_analysis_that_is_wrong(body, monkeypatch):
    def first_axis(self, x):
        return RowAxis(Place(0), self.count) if x.value is None and x.name != "W" else None

    monkeypatch.setattr(RowAnalysis, "__getitem__", first_axis)
    assert Trainer(fixed(body)).to_onnx().graph.input == fixed(body).graph.input


@pytest.mark.parametrize("size", [1, 2])
def test_the_search_is_linear_in_the_layers(size, monkeypatch):
    def nodes_traced(layers):
        body = " ".join(
            f"c{n} = Concat<axis = 1>(t{n}, x{n}) m{n} = MatMul(c{n}, W) "
            f"x{n + 1} = Slice(m{n}, one, end, one)"
            for n in range(layers)
        )
        tokens = {f"t{n}": normal(1, 1, 4, seed=n).repeat(size, 0) for n in range(layers)}
        ports = f"(float[{size}, 3, 4] x0) => (float[{size}, 3, 4] x{layers})"
        calls.clear()
        model = import_model(parse(body, ports, W=(4, 4), one=[1], end=[9], **tokens))
        assert model.fixed_rows is None
        return len(calls)

    calls, replay = [], Replay.run
    monkeypatch.setattr(Replay, "run", lambda *args: calls.append(replay(*args)))
    assert nodes_traced(192) == 4 * nodes_traced(48)


def test_a_repeated_weight_is_one_also_where_no_exporter_says_so():
    row = normal(1, 3)
    trainer = Trainer(parse("Z = MatMul(X, W) Y = Add(Z, T)", PORTS, W=(3, 3), T=row.repeat(4, 0)))
    np.testing.assert_array_equal(trainer.get_parameters()["T"], row, strict=True)
    assert run(trainer.to_onnx(), normal(7, 3))[0].shape == (7, 3)
