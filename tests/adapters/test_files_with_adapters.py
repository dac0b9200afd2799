"""LoRA on a file that already holds adapters."""

from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from ortdata import LoRA, Trainer, optim
from tests.exported.torch_oracle import EXPORTERS, export
from tests.models import parse


def stepped(trainer, X, y):
    for _ in range(3):
        trainer.step(X, y)
    return trainer


def test_our_adapter_beside_a_quantized_weight_trains_on(tmp_path):
    rng = np.random.RandomState(0)
    weights = {
        "w": rng.randint(-9, 9, (4, 3), dtype=np.int64).astype(np.int8),
        "s": np.float32(0.1),
    }
    body = "d = DequantizeLinear(w, s) out = MatMul(X, d)"
    model = parse(f"m (float[n, 4] X) => (float[n, 3] out) {{ {body} }}", **weights)
    X, y = rng.randn(8, 4).astype("f4"), rng.randn(8, 3)
    first = stepped(Trainer(model, optimizer=optim.Adam(0.05), adapter=LoRA(2)), X, y)
    second = Trainer(first.to_onnx(), optimizer=optim.Adam(0.05), adapter=LoRA(3))
    assert second.trainable == ["w.lora_A.weight:down", "w.lora_B.weight:up"]
    assert stepped(second, X, y).evaluate((X, y)) < first.evaluate((X, y))
    assert second.to_onnx().graph.node == first.to_onnx().graph.node
    second.save_adapter(tmp_path / "adapter_model.safetensors")
    for base in (model, first.to_onnx(), first.to_onnx(adapter_inputs=True)):
        (loaded := Trainer(base, adapter=LoRA())).load_adapter(tmp_path)
        np.testing.assert_allclose(loaded.predict(X), second.predict(X), atol=1e-5)


@pytest.mark.stock_only
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(("shape", "alpha", "is_new"), [((5, 4), 2, False), ((5, 3, 4), 6, True)])
def test_pefts_adapters_train_on_and_go_back(exporter, shape, alpha, is_new, tmp_path):
    import peft

    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))
    options = {"r": 2, "lora_alpha": alpha, "init_lora_weights": is_new}
    wrapped = peft.get_peft_model(
        deepcopy(plain), peft.LoraConfig(target_modules=["0", "2"], **options)
    )
    x, y = torch.randn(shape), torch.randn(*shape[:-1], 3)
    model = export(wrapped.eval(), x, exporter, free=())
    ours = Trainer(model, optimizer=optim.SGD(0.1), adapter=LoRA(3, targets=["0", "2"]))
    assert len(ours.trainable) == 4
    optimizer = torch.optim.SGD(wrapped.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(wrapped(x), y)).backward()
        optimizer.step()
        assert ours.step(x.numpy(), y.numpy()) == pytest.approx(loss.item(), rel=1e-5)

    # The last layer gets a new one.
    ours = stepped(Trainer(model, optimizer=optim.Adam(0.1), adapter=LoRA(3)), x.numpy(), y.numpy())
    assert len(ours.trainable) == 6
    ours.save_adapter(tmp_path / "adapter_model.safetensors")
    theirs = peft.PeftModel.from_pretrained(plain, tmp_path)
    (loaded := Trainer(model)).load_adapter(tmp_path)
    for found in (theirs(x).detach(), loaded.predict(x.numpy())):
        np.testing.assert_allclose(found, ours.predict(x.numpy()), atol=1e-5)


def test_a_checkpoint_of_format_2_keeps_its_adapted_head_and_adapted_adapters():
    trainer = Trainer.load(Path(__file__).parents[1] / "stored" / "adapters-2.ckpt")
    assert {"table.lora_A.weight", "w.lora_B.weight:up.lora_B.weight"} < set(trainer.trainable)
    losses = [trainer.step(np.arange(5), np.arange(5)[::-1]) for _ in range(2)]
    assert losses == pytest.approx([1.648947, 1.386546], rel=1e-5)
