from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

from ortdata import LoRA, Trainer, optim
from tests.exported.torch_oracle import EXPORTERS, export

pytestmark = pytest.mark.stock_only


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 4)) for _ in range(2)
        )
        self.mix, self.head = nn.Linear(4, 4), nn.Linear(4, 9, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.mix(x))


@pytest.fixture(scope="module", params=EXPORTERS)
def exported(request):
    torch.manual_seed(0)
    module, ids = Tagger().eval(), torch.randint(9, (5, 3))
    return module, export(module, ids, request.param), ids


@pytest.mark.filterwarnings("ignore:.*tie")
def test_training_equals_pefts_from_the_same_start(exported):
    import peft

    module, model, ids = exported
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=r"blocks\.\d\.[02]|mix|head")
    theirs = peft.get_peft_model(deepcopy(module), config)
    factors = {
        name.removeprefix("base_model.model.").replace(".default", ""): weight
        for name, weight in theirs.named_parameters()
        if weight.requires_grad
    }
    ours = Trainer(model, "cross_entropy", optim.AdamW(0.02), adapter=LoRA(2, 5))
    assert set(ours.trainable) == set(factors)
    ours.set_parameters({name: weight.detach().numpy() for name, weight in factors.items()})
    optimizer, labels = torch.optim.AdamW(factors.values(), 0.02), ids.flip(0)
    for _ in range(5):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(theirs(ids).mT, labels)).backward()
        optimizer.step()
        assert ours.step(ids.numpy(), labels.numpy()) == pytest.approx(loss.item(), rel=1e-4)
    for name, weight in factors.items():
        np.testing.assert_allclose(ours.get_parameters()[name], weight.detach(), atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*tie")
def test_peft_loads_the_adapter_to_the_same_outputs(exported, tmp_path):
    import peft

    module, model, ids = exported
    lora, besides = LoRA(2, 5, ["blocks", "head"]), ["mix", "blocks.1.2.bias"]
    ours = Trainer(model, "cross_entropy", optim.Adam(0.05), adapter=lora, trainable=besides)
    for _ in range(3):
        ours.step(ids.numpy(), ids.flip(0).numpy())
    ours.save_adapter(tmp_path / "adapter_model.safetensors")
    theirs = peft.PeftModel.from_pretrained(deepcopy(module), tmp_path)
    np.testing.assert_allclose(theirs(ids).detach(), ours.predict(ids.numpy()), atol=1e-4)
    assert (theirs(ids) - module(ids)).abs().max() > 0.1
