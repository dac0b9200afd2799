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
    ours = Trainer(model, "cross_entropy", optim.AdamW(0.02), adapter=LoRA(2, 5, ["*", "head"]))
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


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3)
        self.norm.running_mean += 0.5
        self.gru = nn.GRU(4, 4, batch_first=True)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.twice = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        x = self.gru(self.norm(self.conv(x)))[0]
        return self.twice(self.twice(self.attention(x, x, x, need_weights=False)[0]))


@pytest.fixture(scope="module", params=EXPORTERS)
def mixed(request):
    torch.manual_seed(0)
    module, x = Mixed().eval(), torch.randn(5, 3, 4)
    return module, export(module, x, request.param), x


@pytest.mark.parametrize("targets", [None, ["in_proj_weight"], ["out_proj"]], ids=str)
def test_peft_loads_either_projection_of_torchs_attention(mixed, targets, tmp_path):
    import peft

    module, model, x = mixed
    lora = LoRA(2, 5, targets)
    ours = Trainer(model, optimizer=optim.Adam(0.1), adapter=lora, trainable=["attention.*bias"])
    for _ in range(3):
        ours.step(x.numpy(), x.numpy())
    ours.save_adapter(tmp_path / "adapter_model.safetensors")
    theirs = peft.PeftModel.from_pretrained(deepcopy(module), tmp_path)
    np.testing.assert_allclose(theirs(x).detach(), ours.predict(x.numpy()), atol=1e-4)


@pytest.mark.parametrize("layer", ["conv", "gru"])
def test_a_weight_that_the_exporter_computed_is_not_given_to_peft(mixed, layer, tmp_path):
    if layer == "conv" and any(n.op_type == "BatchNormalization" for n in mixed[1].graph.node):
        pytest.skip("This export has folded nothing into the Conv.")
    ours = Trainer(mixed[1], adapter=LoRA(2), trainable=[layer])
    with pytest.raises(ValueError, match=f"the exporter has rearranged '{layer}"):
        ours.save_adapter(tmp_path / "adapter_model.safetensors")


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_pefts_own_factors_keep_their_names_in_an_export(dropout):
    import peft

    config = peft.LoraConfig(
        r=2, target_modules=["mix", "0.2"], lora_dropout=dropout, init_lora_weights=False
    )
    module = peft.get_peft_model(Tagger(), config)
    ours = Trainer(export(module, torch.randint(9, (5, 3)), "torchscript"), trainable=["*lora_*"])
    shown = {row.split()[0] for row in ours.summary().splitlines() if " yes" in row}
    assert shown == {name for name, weight in module.named_parameters() if weight.requires_grad}


class Folded(nn.Module):
    def __init__(self):
        super().__init__()
        self.normed, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.norm.running_var *= 3
        self.scaled, self.uncalled, self.plain = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.late_norm, self.bare = nn.BatchNorm1d(4), nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        x = self.norm(self.normed(x)).tanh()
        x = nn.functional.linear(x, self.scaled.weight * 0.5, self.scaled.bias).tanh()
        x = nn.functional.linear(x, self.uncalled.weight, self.uncalled.bias).tanh()
        return self.late_norm((self.plain(x) * 0.5).tanh()) @ self.bare


@pytest.fixture(scope="module", params=EXPORTERS)
def folded(request):
    torch.manual_seed(0)
    module, x = Folded().eval(), torch.randn(5, 4)
    return module, export(module, x, request.param), x, request.param


@pytest.mark.parametrize(
    ("target", "besides", "refusal"),
    [
        ("normed", [], "folded a BatchNorm"),
        ("plain", ["normed.bias"], "folded a BatchNorm"),
        ("scaled", [], "or a scale"),
        ("uncalled", [], "without calling its module"),
        ("bare", [], "does not show that of 'bare'"),
        ("plain", ["bare"], "shows none that holds 'bare'"),
        ("plain", ["plain"], "leaves it no adapter"),
        ("plain", ["late_norm"], None),
        ("plain", ["uncalled.weight", "plain.bias"], None),
    ],
    ids=str,
)
def test_pefts_model_is_equal_or_saving_is_refused(folded, target, besides, refusal, tmp_path):
    import peft

    module, model, x, exporter = folded
    lora, path = LoRA(2, targets=[target]), tmp_path / "adapter_model.safetensors"
    ours = Trainer(model, optimizer=optim.Adam(0.1), adapter=lora, trainable=besides)
    # TorchScript leaves a BatchNorm after a Linear as it is.
    if refusal and not (exporter == "torchscript" and "BatchNorm" in refusal):
        with pytest.raises(ValueError, match=refusal):
            ours.save_adapter(path)
        assert not any(tmp_path.iterdir())
        return
    for _ in range(3):
        ours.step(x.numpy(), x.numpy())
    ours.save_adapter(path)
    (loaded := Trainer(model)).load_adapter(tmp_path)
    peft.PeftModel.from_pretrained(deepcopy(module), tmp_path).save_pretrained(tmp_path)
    theirs = peft.PeftModel.from_pretrained(deepcopy(module), tmp_path)
    if exporter == "torchscript":
        loaded.load_adapter(tmp_path)
    for found in (theirs(x).detach(), loaded.predict(x.numpy())):
        np.testing.assert_allclose(found, ours.predict(x.numpy()), atol=1e-4)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_weight_that_two_modules_share_is_saved_for_both_and_not_adapted(exporter, tmp_path):
    import peft

    module, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).eval(), torch.randn(5, 4)
    module[1].weight = module[0].weight
    model, path = export(module, x, exporter), tmp_path / "adapter_model.safetensors"
    with pytest.raises(ValueError, match="several modules share"):
        Trainer(model, adapter=LoRA()).save_adapter(path)
    ours = Trainer(
        model, optimizer=optim.Adam(0.1), adapter=LoRA(targets="2"), trainable=["0", "1"]
    )
    ours.step(x.numpy(), x.numpy())
    ours.save_adapter(path)
    theirs = peft.PeftModel.from_pretrained(module, tmp_path)
    np.testing.assert_allclose(theirs(x).detach(), ours.predict(x.numpy()), atol=1e-5)


def test_a_batch_norm_that_the_runtime_folded_in_is_refused(tmp_path):
    import onnx
    import onnxruntime

    module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()
    for values in module[1].state_dict().values():
        values += torch.randint(1, 9, values.shape)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path := tmp_path / "optimized.onnx")
    model = onnx.shape_inference.infer_shapes(export(module, torch.randn(5, 4), "torchscript"))
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    with pytest.raises(ValueError, match="peft needs each weight's name and values"):
        Trainer(path, adapter=LoRA()).save_adapter(tmp_path / "adapter_model.safetensors")
