"""Each kind of saved adapter, through the program that loads it."""

import json
import pickle
from copy import deepcopy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from ortdata import LoRA, Trainer, optim
from tests.adapters.tiny_models import BATCH, IDS, X, exported, tiny
from tests.exported.torch_oracle import EXPORTERS

pytestmark = [pytest.mark.stock_only, pytest.mark.filterwarnings("ignore:.*(tie|fan_in_fan_out)")]

# Gemma's and GPT-2's heads are tied, so their embeddings train with them.
HEADS = dict.fromkeys(["llama", "gemma", "phi3", "gpt2"], "lm_head") | {"bert": "classifier"}
QUICK = [("gpt2", "torchscript"), ("llama", "torchscript"), ("bert", "dynamo")]
CASES = [
    pytest.param((x, y), id=f"{x}-{y}", marks=() if (x, y) in QUICK else pytest.mark.slow)
    for x in HEADS
    for y in EXPORTERS
]


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    """The family, its file, and a trainer that has tuned its adapters and its head."""
    family, path = request.param[0], tmp_path_factory.mktemp("base") / "model.onnx"
    onnx.save(exported(*request.param), path)
    trainer = opened(path, adapter=LoRA(2, 5), trainable=[HEADS[family]])
    for _ in range(2):
        trainer.step(X, labels(family))
    assert abs(trainer.predict(X) - logits(tiny(family))).max() > 0.1
    return family, path, trainer


def opened(path, **options):
    return Trainer(path, "cross_entropy", optim.Adam(0.02), threads=1, seed=0, **options)


def labels(family):
    return IDS[:, 0].numpy() % 3 if family == "bert" else IDS.flip(0).numpy()


def logits(module):
    with torch.no_grad():
        return module.eval()(**BATCH).logits.numpy()


def run(model, options=None):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, X, options)[0]


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=2e-4)


def test_the_default_targets_are_pefts_all_linear(case):
    import peft

    family, _, trainer = case
    theirs = peft.get_peft_model(
        deepcopy(tiny(family)), peft.LoraConfig(target_modules="all-linear")
    )
    adapted = [name.removesuffix(".lora_A.weight") for name in trainer.trainable if "_A" in name]
    assert sorted(adapted) == sorted(theirs.targeted_module_names)


def test_peft_loads_the_folder_and_keeps_the_head_when_it_saves_again(case, tmp_path):
    import peft

    family, path, trainer = case
    trainer.save_adapter(tmp_path / "ours" / "adapter_model.safetensors")
    config = json.loads((tmp_path / "ours" / "adapter_config.json").read_text())
    assert HEADS[family] in config["modules_to_save"]
    first = peft.PeftModel.from_pretrained(deepcopy(tiny(family)), tmp_path / "ours")
    first.save_pretrained(tmp_path / "theirs")
    second = peft.PeftModel.from_pretrained(deepcopy(tiny(family)), tmp_path / "theirs")
    loaded = opened(path)
    loaded.load_adapter(tmp_path / "theirs")
    for found in (logits(first), logits(second), loaded.predict(X)):
        assert_close(found, trainer.predict(X))


def test_the_runtime_swaps_the_adapter_into_the_files_own_model(case, tmp_path):
    family, path, trainer = case
    trainer.save_adapter(saved := tmp_path / "a.onnx_adapter")
    adapter, options = onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    adapter.Load(str(saved))
    options.add_active_adapter(adapter)
    for each in (trainer, pickle.loads(pickle.dumps(trainer))):
        base = each.to_onnx(adapter_inputs=True)
        assert_close(run(base), logits(tiny(family)))
        assert_close(run(base, options), trainer.predict(X))
    loaded = opened(path, adapter=LoRA(3))
    loaded.load_adapter(saved)
    assert_close(loaded.predict(X), trainer.predict(X))


def test_the_merged_file_and_the_checkpoint_give_the_same_model(case, tmp_path):
    _, _, trainer = case
    trainer.save(tmp_path / "a.ckpt")
    assert_close(run(trainer.to_onnx()), trainer.predict(X))
    assert np.array_equal(Trainer.load(tmp_path / "a.ckpt").predict(X), trainer.predict(X))


def test_pefts_own_adapter_loads_trains_on_and_goes_back(case, tmp_path):
    import peft

    family, path, _ = case
    special = "c_attn|query|o_proj"
    config = peft.LoraConfig(
        r=2,
        lora_alpha=1,
        target_modules="all-linear",
        init_lora_weights=False,
        use_rslora=True,
        rank_pattern={special: 3},
        alpha_pattern={f"{special}|dense|down_proj": 2},
    )
    theirs = peft.get_peft_model(deepcopy(tiny(family)), config)
    theirs.save_pretrained(tmp_path)
    trainer = opened(path)
    trainer.load_adapter(tmp_path / "adapter_model.safetensors")
    assert_close(trainer.predict(X), logits(theirs))
    assert all(".lora_" in name for name in trainer.trainable)
    trainer.step(X, labels(family))
    trainer.save(tmp_path / "a.ckpt")
    Trainer.load(tmp_path / "a.ckpt").save_adapter(tmp_path / "adapter_model.safetensors")
    back = peft.PeftModel.from_pretrained(deepcopy(tiny(family)), tmp_path)
    assert_close(logits(back), trainer.predict(X))
    assert abs(logits(back) - logits(theirs)).max() > 0.01
