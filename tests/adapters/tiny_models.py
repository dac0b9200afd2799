"""Tiny transformers, and their exports."""

import io
import warnings
from copy import deepcopy
from functools import cache

import onnx
import torch

SIZES = {"vocab_size": 23, "hidden_size": 64, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SIZES | {"num_key_value_heads": 2, "use_cache": False}
IDS = torch.randint(3, 23, (4, 5), generator=torch.Generator().manual_seed(0))
# TorchScript cannot export a decoder that is given no mask.
BATCH = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
X = {name: x.numpy() for name, x in BATCH.items()}


@cache
def tiny(family):
    import transformers as hf

    torch.manual_seed(0)
    kind, config = {
        "llama": (hf.AutoModelForCausalLM, hf.LlamaConfig(**DECODER)),
        "gemma": (hf.AutoModelForCausalLM, hf.GemmaConfig(**DECODER, head_dim=16)),
        "phi3": (hf.AutoModelForCausalLM, hf.Phi3Config(**DECODER)),
        "gpt2": (hf.AutoModelForCausalLM, hf.GPT2Config(**SIZES, n_positions=8, use_cache=False)),
        "bert": (hf.AutoModelForSequenceClassification, hf.BertConfig(**SIZES, num_labels=3)),
    }[family]
    module = kind.from_config(config, attn_implementation="eager").eval()
    for name, parameter in module.named_parameters():
        # A new head has a bias of zeros, which an exporter may drop.
        parameter.data += 0.1 * torch.randn(parameter.shape) * (name != "classifier.bias")
    return module


@cache
def exported(family, exporter):
    module = tiny(family)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if exporter == "dynamo":
            shapes = dict.fromkeys(BATCH, dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC))
            options = {"dynamo": True, "dynamic_shapes": shapes, "verbose": False}
            return torch.onnx.export(module, kwargs=BATCH, **options).model_proto
        # TorchScript would make an input of each argument that has a default.
        module = deepcopy(module)
        forward = module.forward
        module.forward = lambda ids, mask: forward(input_ids=ids, attention_mask=mask).logits
        axes = {name: {0: "rows", 1: "tokens"} for name in BATCH}
        options = {"dynamo": False, "input_names": [*BATCH], "dynamic_axes": axes}
        torch.onnx.export(module, (*BATCH.values(),), file := io.BytesIO(), **options)
    return onnx.load_from_string(file.getvalue())
