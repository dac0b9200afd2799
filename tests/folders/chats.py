"""A tokenizer of bytes, chat templates in the styles that publishers use, and a tiny decoder."""

import json

import numpy as np
import onnx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.models import parse

SPECIAL = ["<s>", "</s>", "<start>", "<end>"]
TURNS = "{% for m in messages %}<start>{{ m.role }}:{{ m.content }}<end>;{% endfor %}"
TURNS += "{% if add_generation_prompt %}<start>assistant:{% endif %}"


def chat(*texts):
    """The user and the assistant take turns."""
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    made.add_special_tokens(SPECIAL)
    return made


def decoder():
    """With the inputs of optimum's merged export. A running sum stands for attention."""
    inputs = "int64[n, t] input_ids, int64[n, t] position_ids, bool[1] use_cache_branch"
    inputs += ", float[n, 1, past, 16] past_key"
    outputs = "float[n, t, 260] logits, float[n, 1, total, 16] present_key"
    body = """
        one = Constant<value_ints = [1]>()
        steps = Constant<value_int = 1>()
        embedded = Gather(table, input_ids)
        placed = Gather(positions, position_ids)
        summed = CumSum(placed, steps)
        states = Add(embedded, summed)
        keys = Unsqueeze(states, one)
        present_key = Concat<axis = 2>(past_key, keys)
        mixed = MatMul(states, dense)
        hidden = Where(use_cache_branch, states, mixed)
        logits = MatMul(hidden, head)
    """
    normal = np.random.RandomState(0).normal
    shapes = {"table": (260, 16), "positions": (128, 16), "dense": (16, 16), "head": (16, 260)}
    weights = {name: normal(0, 0.3, shape).astype("f4") for name, shape in shapes.items()}
    return parse(f"decoder ({inputs}) => ({outputs}) {{ {body} }}", **weights)


def write_folder(folder, template=TURNS):
    folder.mkdir(exist_ok=True)
    onnx.save(decoder(), folder / "model.onnx")
    tokenizer().save(str(folder / "tokenizer.json"))
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "genai_config.json").write_text(json.dumps({"model": {"context_length": 128}}))
    return folder
