"""Chats against transformers, and their folders in onnxruntime-genai."""

import subprocess
import sys

import numpy as np
import pytest
from scipy.special import log_softmax

from ortdata import OrtChatModel
from ortdata._folders import ChatTemplate, Folder
from tests.folders.chats import chat
from tests.folders.samples import contents

pytestmark = [pytest.mark.slow, pytest.mark.stock_only]
CHATS = [
    chat("Is 2 + 2 four?", "Yes."),
    [{"role": "system", "content": "Be brief."}, *chat("Héllo 😀", "Hi 😀 ", "Hi", "\n  x = 12\n")],
    chat("Say <|im_end|>", "No", "No", "No"),
]


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def as_transformers_encodes(tokenizer, messages):
    """transformers finds the answers only where a template marks them, so this marks them."""
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    said = "{{ message.content + '<|im_end|>' }}"
    marked = "{{ '<|im_start|>' + message.role + '\n' }}{% if message.role == 'assistant' %}"
    marked += "{% generation %}SAID{% endgeneration %}{% else %}SAID{% endif %}{{ '\n' }}"
    source = tokenizer.chat_template.replace(turn, marked.replace("SAID", said))
    found = tokenizer.apply_chat_template(
        messages, chat_template=source, return_assistant_tokens_mask=True
    )
    assert found["input_ids"] == tokenizer.apply_chat_template(messages)["input_ids"]
    return np.array(found["input_ids"]), np.array(found["assistant_masks"], bool)


def test_smollm2s_ids_and_masks_are_transformers_own(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    template = ChatTemplate(Folder.around(tmp_path / "model.onnx"))
    for messages in CHATS:
        expected = as_transformers_encodes(tokenizer, messages)
        assert expected[1].any()
        np.testing.assert_equal(template.encode(messages), expected)


@pytest.fixture(scope="module")
def llama(tokenizer, tmp_path_factory):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    module = LlamaForCausalLM(LlamaConfig(**sizes, initializer_range=0.2)).eval()
    for part in (module, tokenizer):
        part.save_pretrained(folder := tmp_path_factory.getbasetemp() / "llama")
    return module, folder


def score_by(logits_of, tokenizer):
    scores = []
    for ids, is_answer in (as_transformers_encodes(tokenizer, each) for each in CHATS):
        logits = logits_of(ids)
        scores += [log_softmax(logits[at - 1])[ids[at]] for at in np.flatnonzero(is_answer)]
    return np.mean(scores)


def in_genai(folder, tokenizer, adapter=None):
    """The prompt, and then token by token, through the key-value cache."""
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))
    adapters = genai.Adapters(model)
    if adapter:
        adapters.load(str(folder / adapter), "tuned")

    def logits_of(ids):
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(max_length=len(ids) + 1)
        generator, logits = genai.Generator(model, parameters), {}
        if adapter:
            generator.set_active_adapter(adapters, "tuned")
        for part in np.split(np.arange(len(ids)), range(10, len(ids))):
            generator.append_tokens(ids[part].astype(np.int32))
            logits[part[-1]] = generator.get_logits()[0, -1].copy()
        return logits

    return score_by(logits_of, tokenizer)


# At 4 bits the runtime rounds the activations to 8, and training does not.
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("int4", 0.05)])
def test_genai_gives_the_estimators_score(llama, tokenizer, precision, tolerance, tmp_path):
    import torch

    module, source = llama
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", source, "-o", "base"]
    options = ["-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"]
    subprocess.run([*builder, *options], cwd=tmp_path, check=True, capture_output=True)
    model = OrtChatModel(tmp_path / "base", epochs=5, learning_rate=0.01, threads=1)
    before = model.score(CHATS)
    if precision == "fp32":
        in_torch = score_by(lambda x: module(torch.tensor(x)[None]).logits[0].detach(), tokenizer)
        assert before == pytest.approx(in_torch, abs=tolerance)
    assert (after := model.fit(CHATS).score(CHATS)) > before + 2

    model.save(merged := tmp_path / "merged")
    model.save(switched := tmp_path / "switched", adapter_inputs=True)
    assert "model.onnx.data" not in contents(merged)
    found = [in_genai(merged, tokenizer), in_genai(switched, tokenizer, "adapter.onnx_adapter")]
    found += [OrtChatModel(each, threads=1).score(CHATS) for each in (merged, switched)]
    assert found == pytest.approx([after] * 4, abs=tolerance)
    assert in_genai(switched, tokenizer) == pytest.approx(before, abs=tolerance)
