import pickle

import numpy as np
import pytest
import torch
from onnx import helper
from torch import nn

from ortdata import Trainer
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
def test_a_spelt_out_norm_trains_its_constant_nodes_but_no_scalar(norm, in_nodes, before):
    values = {"G": ZEROS + 1, "B": ZEROS, "eps": np.float32([0.01]), "last": [-1]}
    values |= {"two": np.float32(2), "root": np.float32(-0.5)}
    model = parse(f"{before} {NORMS[norm]} Y = MatMul(H, V)", W=(3, 3), V=(3, 2), **values)
    trainer = assert_trains(as_constant_nodes(model, *values, *in_nodes), X)
    assert set(trainer.trainable) - {"W"} == {"B", "G", "V"}
    assert "Uncertain" not in trainer.summary()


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
