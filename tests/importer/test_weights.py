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
