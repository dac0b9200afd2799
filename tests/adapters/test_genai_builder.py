"""The genai builder gives every model Llama's names, and takes Phi-3's projections apart."""

import subprocess
import sys
from copy import deepcopy

import numpy as np
import onnx
import pytest

from ortdata import LoRA, Trainer, optim
from tests.adapters.test_round_trips import assert_close, logits
from tests.adapters.tiny_models import IDS, X, tiny

pytestmark = [pytest.mark.slow, pytest.mark.stock_only]
# Without the configuration, the folder also holds the modules of the other architecture.
pytestmark += [pytest.mark.filterwarnings("ignore:.*(pattern keys|unexpected adapter keys)")]


@pytest.fixture(scope="module", params=["llama", "phi3", "gemma"])
def built(request, tmp_path_factory):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    module, folder = tiny(request.param), tmp_path_factory.mktemp(request.param)
    module.save_pretrained(folder / "torch")
    # The builder wants a tokenizer, which it only copies.
    words = Tokenizer(models.WordLevel({"a": 0}, "a"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "torch")
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", "torch", "-o", "."]
    options = ["-p", "fp32", "-e", "cpu", "--extra_options", "hf_token=false"]
    subprocess.run([*builder, *options], cwd=folder, check=True)
    return module, folder / "model.onnx"


@pytest.mark.parametrize("targets", [None, ["v_proj", "up_proj"]], ids=str)
@pytest.mark.parametrize("has_config", [True, False])
def test_pefts_model_is_equal(built, targets, has_config, tmp_path):
    import peft

    module, path = built
    source = path if has_config else onnx.load(path)
    ours = Trainer(source, "next_token", optim.Adam(0.05), adapter=LoRA(2, 5, targets), threads=1)
    ours.fit([(X, IDS.numpy())] * 2)
    ours.save_adapter(tmp_path / "adapter_model.safetensors")
    theirs = peft.PeftModel.from_pretrained(deepcopy(module), tmp_path)
    assert abs(logits(theirs) - logits(module)).max() > 0.1
    assert_close(logits(theirs), ours.predict(X))
    for _ in ("ours", "peft's"):
        (loaded := Trainer(source, threads=1)).load_adapter(tmp_path)
        assert_close(loaded.predict(X), logits(theirs))
        theirs.save_pretrained(tmp_path)


@pytest.mark.parametrize(("besides", "refused"), [("norm", "gemma"), ("gate_proj", "phi3")])
def test_a_weight_that_the_builder_computed_is_refused(built, besides, refused, tmp_path):
    import peft

    module, path = built
    ours = Trainer(path, "next_token", optim.Adam(0.05), adapter=LoRA(2), trainable=[besides])
    ours.step(X, IDS.numpy())
    if module.config.model_type == refused:
        with pytest.raises(ValueError, match="has rearranged"):
            ours.save_adapter(tmp_path / "adapter_model.safetensors")
        return
    ours.save_adapter(tmp_path / "adapter_model.safetensors")
    theirs = peft.PeftModel.from_pretrained(deepcopy(module), tmp_path)
    np.testing.assert_allclose(logits(theirs), ours.predict(X), atol=2e-4)
