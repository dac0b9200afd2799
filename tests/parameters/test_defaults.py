import pickle
import re

import numpy as np
import pytest
import torch
from onnx import helper
from scipy import fft, signal
from torch import nn

from ortdata import Trainer
from ortdata._onnx.parameters.values import formula
from tests.exported.torch_oracle import EXPORTERS, export
from tests.importer.files import assert_trains, normal, parse

X = normal(5, 3)
ZEROS = np.zeros(3, np.float32)


def as_constant_nodes(model, *names):
    for tensor in [tensor for tensor in model.graph.initializer if tensor.name in names]:
        model.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
        model.graph.initializer.remove(tensor)
    return model


def test_constant_nodes_train_only_as_the_weights_of_layers():
    body = """
        P = Add(X, table) S = Mul(P, scale) T = Transpose(W) Z = MatMul(S, T) A = Add(Z, B)
        M = Add(A, mask) Y = Softmax(M)
    """
    values = {"W": (3, 3), "B": ZEROS, "table": (3,), "scale": (1,)}
    values["mask"] = np.float32([0, 0, -np.inf])
    trainer = assert_trains(as_constant_nodes(parse(body, **values), *values), X)
    assert sorted(trainer.trainable) == ["B", "W"]


def test_a_filled_constant_node_among_initializers_is_no_weight():
    body = "Z = Gemm(X, W, B) Y = MatMul(Z, V)"
    model = as_constant_nodes(parse(body, W=(3, 3), B=ZEROS, V=(3, 2)), "B", "V")
    assert Trainer(model).trainable == ["W", "V"]


def test_a_mask_is_no_parameter_unless_it_is_named():
    mask = np.float32([0, 0, -1e9])
    model = parse("Z = Mul(X, W) M = Add(Z, mask) Y = Softmax(M)", W=(3,), mask=mask)
    assert Trainer(model).trainable == ["W"]
    assert Trainer(model, trainable=["mask"]).trainable == ["mask"]


@pytest.mark.parametrize("hidden", [-1e9, -np.inf])
def test_a_mask_after_a_matmul_is_not_its_bias(hidden):
    body = "Z = MatMul(X, W) M = Add(Z, K) Y = Softmax(M)"
    trainer = assert_trains(parse(body, W=(3, 3), K=np.float32([0, hidden, 0])), X)
    assert trainer.trainable == ["W"]


def test_a_merged_bias_is_untied_but_not_that_of_a_layer_used_twice():
    body = "a = Gemm(X, W, B) b = Gemm(a, W, B) c = MatMul(b, V) Y = Add(c, B)"
    trainer = assert_trains(parse(body, W=(3, 3), V=(3, 3), B=ZEROS), X)
    assert trainer.trainable == ["W", "V", "B", "B_1"]
    assert [node.input[-1] for node in trainer.to_onnx().graph.node] == ["B", "B", "V", "B_1"]


def test_a_tied_weight_that_becomes_filled_stays_tied_in_a_pickle():
    trainer = Trainer(parse("a = Mul(X, W) Y = Add(a, W)", W=(3,)))
    trainer.set_parameters({"W": ZEROS})
    copy = pickle.loads(pickle.dumps(trainer))
    assert list(copy.get_parameters()) == ["W"]


class Fresh(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.twice = (nn.LayerNorm(4) for _ in range(3))
        self.linear, self.groups = nn.Linear(4, 4), nn.GroupNorm(2, 6)
        # The ones and zeros that an exporter gives to these equal the weights of others.
        self.more_groups, self.pairs = nn.GroupNorm(2, 6), nn.InstanceNorm1d(2, affine=True)
        self.bare = nn.LayerNorm(4, elementwise_affine=False)
        nn.init.zeros_(self.linear.bias)

    def forward(self, x):
        x = self.first(x + torch.arange(4.0).sin()) * torch.tensor([2.0])
        x = self.twice(self.linear(self.twice(self.second(x.tanh()).tanh())))
        x = self.pairs(self.more_groups(self.bare(x).tanh()).reshape(-1, 2, 12)).reshape(-1, 6, 4)
        scores = x @ self.groups(x).transpose(1, 2) + torch.full((6, 6), -torch.inf).triu(1)
        return scores.softmax(-1) @ x


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_fresh_torch_model_has_torchs_parameters_and_no_others(exporter):
    torch.manual_seed(0)
    module, x, y = Fresh().eval(), torch.randn(3, 6, 4), torch.randn(3, 6, 4)
    _, grads = Trainer(export(module, x, exporter)).gradients(x.numpy(), y.numpy())
    nn.functional.mse_loss(module(x), y).backward()
    assert len(grads) == len(list(module.parameters()))
    for name, parameter in module.named_parameters():
        if not name.startswith(("groups", "more_groups", "linear.weight")):
            np.testing.assert_allclose(grads[name], parameter.grad, atol=1e-5, err_msg=name)


NORMS = {
    "layer": """
        m = ReduceMean(Z, last) c = Sub(Z, m) q = Pow(c, two) v = ReduceMean(q, last)
        e = Add(v, eps) s = Sqrt(e) n = Div(c, s) a = Mul(n, G) H = Add(a, B)""",
    "keras": """
        m = ReduceMean(Z, last) c = Sub(Z, m) q = Mul(c, c) v = ReduceMean(q, last) e = Add(v, eps)
        s = Sqrt(e) r = Reciprocal(s) i = Mul(r, G) a = Mul(Z, i) o = Mul(m, i) b = Sub(B, o)
        H = Add(a, b)""",
    "root mean square": """
        q = Mul(Z, Z) v = ReduceMean(q, last) e = Add(v, eps) r = Pow(e, root) n = Mul(Z, r)
        g = Add(G, two) a = Mul(g, n) H = Add(B, a)""",
}


@pytest.mark.parametrize("before", ["Z = MatMul(X, W)", "Z = Identity(X)"])
@pytest.mark.parametrize("in_nodes", [(), ("W", "V")])
@pytest.mark.parametrize("norm", NORMS)
def test_a_decomposed_norm_trains_its_constant_nodes_but_no_scalar(norm, in_nodes, before):
    values = {"G": ZEROS + 1, "B": ZEROS, "eps": np.float32([0.01]), "last": [-1]}
    values |= {"two": np.float32(2), "root": np.float32(-0.5)}
    model = parse(f"{before} {NORMS[norm]} Y = MatMul(H, V)", W=(3, 3), V=(3, 2), **values)
    trainer = assert_trains(as_constant_nodes(model, *values, *in_nodes), X)
    assert set(trainer.trainable) - {"W"} == {"B", "G", "V"}
    assert "ONNX does not mark" not in trainer.summary()


def test_a_constant_node_outside_layers_trains_only_where_the_layers_are_constant_nodes():
    def model(*names):
        body = "Z = MatMul(X, W) T = Tanh(Z) S = Mul(T, scale) Y = MatMul(S, W)"
        return as_constant_nodes(parse(body, W=(3, 3), scale=(3,)), "scale", *names)

    assert "scale trains: it is no layer's" in Trainer(model("W")).summary()
    assert list(Trainer(model()).get_parameters()) == ["W"]


@pytest.mark.parametrize(
    "start",
    [
        "s = Sub(X, a) P = Mul(s, b)",
        "s = Sub(X, a) P = Div(s, b)",
        "s = Add(X, a) P = Mul(b, s)",
        "s = Mul(X, b) P = Sub(s, a)",
        "x = Div(X, two) s = Sub(x, a) r = Sqrt(b) m = Max(r, two) P = Div(s, m)",
        "t = Tanh(X) s = Sub(t, a) P = Div(s, b)",
    ],
)
def test_a_standardised_input_stays_so_and_what_follows_trains(start):
    values = {"a": (1, 3), "b": np.float32([1, 5, 9]), "two": np.float32(2)}
    body = f"{start} g = Mul(P, G) h = Add(g, B) Y = MatMul(h, W)"
    model = parse(body, G=(3,), B=(3,), W=(3, 2), **values)
    trainer = assert_trains(model, X)
    assert trainer.trainable == Trainer(model, trainable=["*"]).trainable == ["G", "B", "W"]
    np.testing.assert_array_equal(trainer.get_parameters()["b"], values["b"])
    assert "a is fixed: it standardises the input" in trainer.summary()
    assert "G trains: it is no layer's weight or bias" in trainer.summary()
    assert Trainer(model, trainable=["W", "[ab]"]).trainable == ["W", "a", "b"]


def test_a_model_of_nothing_but_a_shift_and_a_scale_trains_them():
    assert Trainer(parse("s = Sub(X, a) Y = Mul(s, b)", a=(3,), b=(3,))).trainable == ["a", "b"]


ANGLES = np.outer(np.arange(16), np.arange(9)) * np.pi / 8
FOURIER = np.hstack([np.cos(ANGLES), np.sin(ANGLES)])
RATES = np.outer(np.arange(16), 100.0 ** -(np.arange(9) / 9))


@pytest.mark.parametrize(
    ("basis", "is_fixed"),
    [
        (FOURIER, True),
        (FOURIER * np.hanning(16)[:, None], True),
        (np.stack([np.sin(RATES), np.cos(RATES)], -1).reshape(16, 18), True),
        (FOURIER + normal(16, 18) / 100, False),
        (np.cos(np.arange(16 * 18.0)).reshape(16, 18), False),
        (np.arange(16 * 18.0).reshape(16, 18), False),
        (np.eye(16, 18), False),
        (np.zeros((16, 18)), False),
    ],
)
def test_a_basis_of_sinusoids_and_the_filter_bank_after_it_stay_fixed(basis, is_fixed):
    body = "f = MatMul(X, F) p = Mul(f, f) m = MatMul(p, M) Y = MatMul(m, W)"
    weights = {"F": np.float32(basis), "M": np.eye(18, 4, dtype="f"), "W": (4, 2)}
    trainer = Trainer(parse(body, "(float[N, 16] X) => (float[N, 2] Y)", **weights))
    assert trainer.trainable == (["W"] if is_fixed else ["F", "M", "W"])


@pytest.mark.parametrize(("second", "trainable"), [("Cos", ["W"]), ("Tanh", ["F", "W"])])
def test_random_fourier_features_stay_fixed(second, trainable):
    body = f"""
        f = MatMul(X, F) a = Mul(f, turn) s = Sin(a) c = {second}(a) b = Concat<axis = 1>(s, c)
        Y = MatMul(b, W)"""
    assert Trainer(parse(body, F=(3, 4), W=(8, 2), turn=np.float32(6.28))).trainable == trainable


@pytest.mark.parametrize("name", ["/rotary/Constant_1_output_0", "where_2", "norm.running_var"])
def test_an_array_whose_name_shows_it_to_be_no_parameter_stays_fixed(name):
    model = parse("Z = MatMul(X, W) Y = Mul(Z, C)", W=(3, 3), C=(3,))
    model.graph.initializer[1].name = model.graph.node[1].input[1] = name
    assert Trainer(model).trainable == ["W"]


def test_one_feature_is_standardised_by_single_numbers():
    body, ports = (
        "s = Sub(X, a) P = Mul(s, b) Y = Gemm(P, W, B)",
        "(float[N, 1] X) => (float[N, 1] Y)",
    )
    assert Trainer(parse(body, ports, a=(1, 1), b=(1, 1), W=(1, 1), B=(1,))).trainable == ["W", "B"]


def hann(taps, width):
    return np.pad(signal.get_window("hann", taps), (width - taps) // 2)


def fourier(width, window):
    return np.fft.rfft(np.eye(width)).T * window


def constant_q(bins=24, width=256):
    bank = np.zeros((bins, width))
    for row, rate in zip(bank, 0.07 * 2 ** (np.arange(bins) / 12), strict=True):
        taps = int(16.8 / rate)
        wave = np.cos(2 * np.pi * rate * (np.arange(taps) - taps // 2))
        row[(width - taps) // 2 :][:taps] = signal.get_window("hann", taps) * wave / taps
    return bank


def mel(bins=257, bands=32):
    edges = 700 * (np.geomspace(1, 1 + 8000 / 700, bands + 2) - 1)
    hertz = np.linspace(0, 8000, bins)
    return np.stack([np.interp(hertz, edges[k : k + 3], [0, 1, 0]) for k in range(bands)])


FILTERS = {
    "cosines under a short window": fourier(512, hann(400, 512)).real,
    "sines under a short window": fourier(512, hann(400, 512)).imag,
    "no window": fourier(64, 1).imag,
    "hamming": fourier(128, np.pad(np.hamming(100), (0, 28))).real,
    "kaiser": fourier(256, np.kaiser(256, 12)).imag,
    "povey": fourier(400, np.hanning(400) ** 0.85).real,
    "float16": fourier(512, hann(400, 512)).real.astype(np.float16),
    "constant Q": constant_q(),
    "mel": mel(),
    "narrow mel": mel(201, 80),
    "DCT": fft.dct(np.eye(40), axis=0, norm="ortho")[:13],
    "low pass": signal.firwin(63, 0.5)[None],
    "ramp": np.arange(16.0)[None],
}


def filtered(bank, op):
    """A layer before the bank, so that only its values show what it is."""
    count, width = bank.shape
    body = "f = MatMul(h, F)"
    if op == "Conv":
        body = "u = Unsqueeze(h, one) c = Conv(u, F) f = Flatten(c)"
    weights = {"F": np.float32(bank.T if op == "MatMul" else bank[:, None]), "one": [1]}
    body = f"h = MatMul(X, A) {body} Y = Gemm(f, W, B)"
    return parse(body, A=(3, width), W=(count, 2), B=np.zeros(2, "f"), **weights)


@pytest.mark.parametrize("op", ["Conv", "MatMul"])
@pytest.mark.parametrize("name", FILTERS)
def test_computed_filters_stay_fixed_and_the_same_filters_train_once_tuned(name, op):
    bank = FILTERS[name]
    trainer = Trainer(filtered(bank, op))
    assert trainer.trainable == ["A", "W", "B"]
    assert "F is fixed: it " in trainer.summary()
    trainer.trainable = ["F"]
    assert trainer.trainable == ["F"]
    tuned = bank + normal(*bank.shape) * bank.std() / 50
    assert "F" in Trainer(filtered(tuned, op)).trainable


def test_no_random_weight_looks_computed():
    rng = np.random.RandomState(0)
    for _ in range(1500):
        shape = rng.choice([1, 1, 2, 3, 5, 8, 9, 16, 40], rng.randint(1, 5))
        x = rng.normal(size=shape) if rng.rand() < 0.5 else rng.uniform(size=shape)
        changes = [x, x * (rng.rand(*shape) < 0.5), 1 + x / 20, x / 1e4, (x * 50).round() / 50]
        # A few sparse or quantized numbers are symmetric by chance.
        x = changes[rng.choice(5 if x.size > 200 else [0, 2, 3])].astype(rng.choice(["f2", "f4"]))
        assert x.size < 8 or formula(x) is None, x
        # As an optimizer pads a bias to its processor's block of channels.
        assert formula(np.pad(abs(rng.normal(size=rng.randint(2, 8))), (0, 12))) is None


@pytest.mark.parametrize("bins", [4, 16])
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_the_bins_of_a_box_stay_fixed(exporter, bins):
    module = nn.Sequential(nn.Conv1d(3, bins, 1), nn.Softmax(1), nn.Conv1d(bins, 1, 1, bias=False))
    module[2].weight.data[:] = torch.arange(bins).view(1, bins, 1)
    trainer = assert_trains(export(module.eval(), torch.randn(2, 3, 5), exporter), normal(2, 3, 5))
    assert trainer.trainable == ["0.weight", "0.bias"]
    assert trainer.get_parameters()["2.weight"].ravel().tolist() == list(range(bins))


def test_the_zero_bias_that_a_converter_gives_to_a_fixed_filter_stays_zero():
    body = "a = Conv(X, blur, zero) b = Conv(a, W, zero) Y = Flatten(b)"
    weights = {"blur": np.float32([[[1, 2, 1]]]) / 4, "W": (1, 1, 3), "zero": np.float32([0])}
    trainer = Trainer(parse(body, "(float[N, 1, 9] X) => (float[N, M] Y)", **weights))
    assert trainer.trainable == ["W", "zero_1"]
    assert "zero is fixed: it is the zero bias of a fixed filter" in trainer.summary()


def test_a_file_of_nothing_but_filters_says_how_to_train_them():
    model = parse("Y = MatMul(X, F)", "(float[N, 257] X) => (float[N, M] Y)", F=np.float32(mel().T))
    with pytest.raises(ValueError, match="'F' is fixed, as it is a filter bank"):
        Trainer(model)
    assert Trainer(model, trainable=["F"]).trainable == ["F"]


RAMP = np.linspace(1, 2, 12, dtype="f")


@pytest.mark.parametrize(
    ("step", "value", "trains"),
    [
        # The role comes before the values.
        ("Add(h, C)", RAMP, True),
        ("LayerNormalization(h, C)", RAMP, True),
        ("Mul(t, C)", RAMP, False),
        ("Mul(t, C)", np.repeat(np.float32([8, 16, 32]), [7, 3, 2]), False),
        ("Mul(t, C)", np.hanning(12).astype("f"), False),
        ("Mul(t, C)", np.ones(12, "f"), True),
        ("Mul(t, C)", np.float32([0.5]), True),
        ("Mul(t, C)", np.float32(2.4807408), False),
    ],
)
def test_an_array_outside_a_layer_is_judged_by_its_values(step, value, trains):
    model = parse(f"h = MatMul(X, W) t = Tanh(h) Y = {step}", W=(3, 12), C=value)
    trainer = Trainer(model)
    assert trainer.trainable == ["W", "C"][: 1 + trains]
    assert trains or re.search("C is fixed|literals of formulas: 'C'", trainer.summary())


@pytest.mark.parametrize("name", ["const_fold_opt__286", "auto.cast.74"])
@pytest.mark.parametrize(
    ("value", "trains"), [([15**-0.5], False), ([[-0.4]], False), ([2.4807408], True)]
)
def test_a_number_that_a_converter_named_trains_only_if_it_looks_learned(name, value, trains):
    model = parse("h = MatMul(X, W) Y = Mul(h, C)", W=(3, 3), C=np.float32(value))
    model.graph.initializer[1].name = model.graph.node[1].input[1] = name
    assert Trainer(model).trainable == ["W", name][: 1 + trains]


def test_what_dynamo_records_comes_before_the_values():
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.decay = nn.Parameter(torch.from_numpy(RAMP))
            self.register_buffer("noise", torch.randn(12, 12))

        def forward(self, x):
            return (x @ self.noise).tanh() * self.decay

    trainer = Trainer(export(Gate().eval(), torch.randn(2, 12), "dynamo"))
    assert trainer.trainable == ["decay"]
    assert "noise is fixed: it is a buffer" in trainer.summary()
