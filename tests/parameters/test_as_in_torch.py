"""A new module has many equal weights, and must still train as it does in torch."""

import copy
import io
import pickle
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from ortdata import Trainer, optim
from tests.exported.torch_oracle import export
from tests.importer.files import run


class Net(nn.Module):
    def __init__(self, function, /, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def number(value):
    return nn.Parameter(torch.tensor(value))


def block():
    def forward(net, x):
        return net.dense(x).tanh() * net.gain * 0.5 + x * net.skip

    return Net(forward, dense=nn.Linear(4, 4), gain=number(0.5), skip=number([0.5]))


def copies(module):
    return nn.Sequential(*(copy.deepcopy(module) for _ in range(3)))


def tied():
    layers = [make(4, *more) for _ in "abc" for make, *more in ([nn.Linear, 4], [nn.LayerNorm])]
    layers[2].weight, layers[3].weight = layers[0].weight, layers[1].weight
    return nn.Sequential(*layers)


def twice():
    def forward(net, x):
        return net.norm(net.a(net.norm_b(net.b(net.norm(net.a(x))))))

    return Net(forward, a=block(), b=block(), norm=nn.GroupNorm(2, 6), norm_b=nn.GroupNorm(2, 6))


def decoder():
    layer = nn.TransformerDecoderLayer(4, 2, 8, 0.0, batch_first=True)
    return Net(lambda net, x: net.layers(x, x.tanh()), layers=nn.TransformerDecoder(layer, 2))


MODULES = {
    "encoder": lambda: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 3, enable_nested_tensor=False
    ),
    "decoder": decoder,
    "round numbers": lambda: copies(block()),
    "copies with no bias": lambda: copies(nn.Linear(4, 4, bias=False)),
    "numbered names": lambda: Net(
        lambda net, x: net.dense_1(net.dense(x).tanh()),
        **dict(zip(["dense", "dense_1"], copies(nn.Linear(4, 4)), strict=False)),
    ),
    "tied": tied,
    "applied twice": twice,
    "GroupNorm and LSTM": lambda: Net(
        lambda net, x: net.lstm(net.norm(x))[0],
        norm=nn.GroupNorm(2, 6),
        lstm=nn.LSTM(4, 3, batch_first=True),
    ),
    "short names": lambda: Net(
        lambda net, x: net.dense(x) / net.t * net.v,
        dense=nn.Linear(4, 2),
        t=number(1.5),
        v=number([0.5]),
    ),
    "scalar": lambda: Net(
        lambda net, x: net.dense(x) * net.scale * 2.5, dense=nn.Linear(4, 2), scale=number(2.5)
    ),
}


def files(module, x):
    """From both exporters, with constants folded and not."""
    with warnings.catch_warnings(action="ignore"):
        for folds in (False, True):
            file = io.BytesIO()
            torch.onnx.export(module, (x,), file, dynamo=False, do_constant_folding=folds)
            yield f"torchscript, {folds=}", onnx.load_from_string(file.getvalue())
        program = torch.onnx.export(module, (x,), dynamo=True, optimize=False, verbose=False)
        yield "dynamo", program.model_proto
        program.optimize()
        yield "dynamo, optimized", program.model_proto


@pytest.mark.parametrize("name", MODULES)
def test_a_new_module_takes_torchs_steps(name):
    torch.manual_seed(0)
    module, x = MODULES[name]().eval(), torch.randn(3, 6, 4)
    exported, y = list(files(module, x)), torch.randn(module(x).shape)
    optimizer = torch.optim.SGD(module.parameters(), 0.02)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(module(x), y).backward()
        optimizer.step()
    for way, model in exported:
        trainer = Trainer(model, optimizer=optim.SGD(0.02), threads=1)
        for _ in range(2):
            trainer.step(x.numpy(), y.numpy())
        trainer = pickle.loads(pickle.dumps(trainer))
        trainer.step(x.numpy(), y.numpy())
        found = run(tuned := trainer.to_onnx(), x.numpy())[0]
        np.testing.assert_allclose(found, module(x).detach(), rtol=1e-5, atol=1e-5, err_msg=way)
        for each in (trainer, Trainer(tuned)):
            count = sum(each.get_parameters()[name].size for name in each.trainable)
            assert count == sum(p.numel() for p in module.parameters()), way


def test_new_norms_that_an_optimizer_merged_are_untied_and_its_rotary_table_stays(tmp_path):
    def forward(net, x):
        angles = torch.arange(x.shape[1])[:, None] * 0.1 ** torch.arange(4.0)
        x = net.second(net.first(x).tanh())
        return x / x.norm(dim=-1, keepdim=True) * angles.cos()

    module = Net(forward, first=nn.LayerNorm(4), second=nn.LayerNorm(4)).eval()
    model = export(module, torch.randn(3, 6, 4), "torchscript", (0, 1))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    trainer = Trainer(tmp_path / "m.onnx")
    assert len(trainer.trainable) == 4
