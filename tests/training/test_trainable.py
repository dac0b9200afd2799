import pickle

import numpy as np
import pytest
import torch
from torch import nn

from ortdata import OrtDataLoader, Trainer, callbacks, layers, losses, optim
from tests.exported.torch_oracle import EXPORTERS, export
from tests.models import assert_same_parameters, blobs, mlp, parse

X, y = blobs()


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)
        self.lora_A, self.lora_B = nn.Linear(4, 2, bias=False), nn.Linear(2, 4, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x):
        return self.norm(self.base(x) + self.lora_B(self.lora_A(x)))


@pytest.mark.stock_only
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_patterns_take_what_they_take_in_torch(exporter):
    module = nn.Sequential(Adapted(), nn.Sequential(Adapted(), Adapted())).eval()
    trainer = Trainer(export(module, torch.randn(2, 3, 4), exporter))
    for patterns, takes in [
        (["*lora_*"], lambda name: "lora_" in name),
        (["1.1.*"], lambda name: name.startswith("1.1.")),
        (["1.0"], lambda name: name.startswith("1.0.")),
        (["base", "!*.bias"], lambda name: name.endswith("base.weight")),
        (["!*.bias", "base"], lambda name: name.endswith("base.weight")),
        (["!1.*"], lambda name: name.startswith("0.")),
        (["*", "!1", "1.1.norm"], lambda name: name.startswith(("0.", "1.1.norm"))),
    ]:
        trainer.trainable = patterns
        rows = trainer.summary().splitlines()[1:-1]
        shown = {row.split()[0] for row in rows if " yes" in row}
        assert shown == {name for name, _ in module.named_parameters() if takes(name)}
        assert len(trainer.trainable) == len(shown)


def two_layers(names, nodes, producer=""):
    body = "a = MatMul(X, w0) b = Add(a, b0) c = MatMul(b, w1) out = Add(c, b1)"
    rng = np.random.RandomState(0)
    shapes = {"w0": (4, 3), "b0": 3, "w1": (3, 2), "b1": 2}
    arrays = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    model = parse(f"m (float[n, 4] X) => (float[n, 2] out) {{ {body} }}", **arrays)
    model.producer_name, renamed = producer, dict(zip(shapes, names, strict=True))
    for weight in model.graph.initializer:
        weight.name = renamed[weight.name]
    for node, name in zip(model.graph.node, nodes, strict=True):
        node.name, node.input[1] = name, renamed[node.input[1]]
    return model


def test_a_weight_in_a_file_with_no_scopes_is_named_after_its_bias():
    model = two_layers(["17", "fc1.bias", "onnx::MatMul_18", "fc2.bias"], ["a", "b", "c", "d"])
    assert Trainer(model, trainable=["fc1.*"]).trainable == ["17", "fc1.bias"]


def test_a_quantized_weight_is_named_after_its_bias_too():
    body = """q, s, z = DynamicQuantizeLinear(X) p = MatMulInteger(q, val_1, z) f = Cast<to=1>(p)
        h = Mul(f, s) out = Add(h, in_proj_bias)"""
    weights = {"val_1": np.ones((4, 2), np.int8), "in_proj_bias": np.float32([1, 2])}
    model = parse(f"m (float[n, 4] X) => (float[n, 2] out) {{ {body} }}", **weights)
    assert "in_proj_weight" in Trainer(model).summary()


def test_a_pattern_must_settle_the_weights_in_its_module_that_have_lost_their_names():
    model = two_layers(["val_3", "block.shift", "val_5", "block.offset"], "abcd")
    with pytest.raises(ValueError, match="a module that 'val_5' may belong to"):
        Trainer(model, trainable=["block.*"])
    assert len(Trainer(model, trainable=["block.*", "val_5"]).trainable) == 3
    assert len(Trainer(model, trainable=["block.*", "!val_5"]).trainable) == 2
    assert len(Trainer(model, trainable=["*.shift", "*.offset"]).trainable) == 2


@pytest.mark.parametrize("pattern", ["dense_1", "model.dense_1.*", "*/dense_1/*"])
def test_a_keras_layer_is_taken_whole(pattern):
    ops = ["dense/Tensordot/MatMul", "dense/BiasAdd", "dense_1/Tensordot/MatMul", "dense_1/BiasAdd"]
    nodes = [f"StatefulPartitionedCall/model/{op}" for op in ops]
    biases = [f"{node}/ReadVariableOp:0" for node in nodes[1::2]]
    names = ["const_fold_opt__7", biases[0], "const_fold_opt__9", biases[1]]
    trainer = Trainer(two_layers(names, nodes, "tf2onnx"), trainable=[pattern])
    assert trainer.trainable == names[2:]
    trainer.trainable = ["*.kernel"]
    assert trainer.trainable == names[::2]


def test_a_penalty_takes_source_names():
    model = two_layers(["17", "fc1.bias", "18", "fc2.bias"], ["a", "b", "c", "d"])
    plain, penalised = Trainer(model), Trainer(model, penalty=losses.L2(0.5, ["fc1.weight"]))
    extra = penalised.gradients(X, X[:, :2])[0] - plain.gradients(X, X[:, :2])[0]
    assert extra == pytest.approx(0.5 * np.square(plain.get_parameters()["17"]).sum(), rel=1e-4)


def test_the_summary_counts_and_escapes():
    trainer = Trainer(two_layers(["17", "<b>.bias", "w", "v"], "abcd"), trainable=["<b>"])
    lines = trainer.summary().splitlines()
    assert lines[1].split() == ["<b>.weight", "[4,", "3]", "12", "yes", "17"]
    assert lines[-1] == "15 of 23 values train (65.2%)."
    assert b"ortdata" not in pickle.dumps(trainer.summary())
    assert repr(trainer.summary()) == trainer.summary()
    assert "<td>&lt;b&gt;.weight</td>" in trainer._repr_html_()


def test_unfreezing_in_stages_equals_torchs(device):
    trainer = Trainer(
        mlp(), "cross_entropy", optim.Adam(0.02), trainable=["2"], device=device, tf32=False
    )
    theirs = {n: torch.tensor(x) for n, x in trainer.get_parameters().items()}
    optimizer = torch.optim.Adam(theirs.values(), 0.02)
    for stage in (["2"], ["2", "0.weight"], ["0"]):
        trainer.trainable = stage
        trainer = pickle.loads(pickle.dumps(trainer)) if str(device) == "cpu" else trainer
        for name, weight in theirs.items():
            weight.requires_grad_(name.startswith(tuple(stage)))
        for _ in range(3):
            optimizer.zero_grad()
            hidden = (torch.tensor(X) @ theirs["0.weight"] + theirs["0.bias"]).tanh()
            logits = hidden @ theirs["2.weight"] + theirs["2.bias"]
            nn.functional.cross_entropy(logits, torch.tensor(y)).backward()
            optimizer.step()
            trainer.step(X, y)
    assert_same_parameters(trainer, {n: x.detach().numpy() for n, x in theirs.items()}, 1e-4)


def test_the_setter_keeps_dropout_and_a_bad_pattern_changes_nothing():
    model = layers.sequential([layers.Linear(8), layers.Dropout(0.5), layers.Linear(3)], 4, seed=0)
    trainer = Trainer(model, "cross_entropy", trainable=["2"], seed=0)
    trainer.step(X, y)
    loss = trainer.gradients(X, y)[0]
    with pytest.raises(ValueError, match="'nothing', which matches none"):
        trainer.trainable = ["nothing"]
    assert trainer.trainable == ["2.weight", "2.bias"]
    trainer.trainable = None
    assert len(trainer.trainable) == 4
    assert trainer.gradients(X, y)[0] == pytest.approx(loss) != trainer.evaluate((X, y))


def test_stages_share_a_checkpoint_folder_but_not_a_fit(tmp_path):
    class Thaw(callbacks.Callback):
        def on_epoch_end(self, run):
            run.trainer.trainable = ["*"]

    trainer, data = Trainer(mlp(), "cross_entropy"), OrtDataLoader(X, y, batch_size=48)
    for stage in (["2"], ["0"]):
        trainer.trainable = stage
        trainer.fit(data, callbacks=[callbacks.Checkpoint(tmp_path)])
    assert_same_parameters(Trainer.load(tmp_path / "step-000000004.ckpt"), trainer)
    with pytest.raises(ValueError, match="cannot change during a fit"):
        trainer.fit(data, callbacks=[Thaw()])


@pytest.mark.stock_only
def test_a_module_that_is_never_called_is_part_of_its_weights_names():
    class Holder(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = nn.ModuleDict({"decoder": Adapted()})

        def forward(self, x):
            return self.model["decoder"](x)

    module = Holder().eval()
    trainer = Trainer(export(module, torch.randn(2, 3, 4), "torchscript"), trainable=["model.*"])
    shown = {row.split()[0] for row in trainer.summary().splitlines() if " yes" in row}
    assert shown == {name for name, _ in module.named_parameters()}
