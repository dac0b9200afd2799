"""A tiny encoder's folder, texts that it can learn, and a way to serve it without ortdata."""

import json

import numpy as np
import onnx
import onnxruntime
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.models import parse

TOPICS = {"sport": "ball goal team", "food": "soup rice salt", "music": "drum song tune"}
FILLERS = ["a", "the", "some", "ask", "tell"]
WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *FILLERS, *" ".join(TOPICS.values()).split()]


def texts(count, seed=0):
    rng = np.random.RandomState(seed)
    labels = [[*TOPICS][row % 3] for row in range(count)]
    words = ([*rng.choice(FILLERS, rng.randint(4)), rng.choice(TOPICS[x].split())] for x in labels)
    return [" ".join(each) for each in words], labels


def pairs(count):
    return list(zip(texts(count, 1)[0], texts(count, 2)[0], strict=True))


def encoder(logits=None):
    """Each token sees its type, its position, and the others that are not masked."""
    ports = "int64[n, t] input_ids, int64[n, t] attention_mask, int64[n, t] token_type_ids"
    body = """
        zero = Constant<value_int = 0>() one = Constant<value_int = 1>()
        second = Constant<value_ints = [1]>() third = Constant<value_ints = [2]>()
        shape = Shape(input_ids) length = Gather(shape, one) steps = Range(zero, length, one)
        a = Gather(words, input_ids) b = Gather(types, token_type_ids) c = Gather(places, steps)
        ab = Add(a, b) embedded = Add(ab, c)
        kept = Cast<to = 1>(attention_mask) mask = Unsqueeze(kept, third)
        masked = Mul(embedded, mask) context = ReduceSum(masked, second)
        seen = Add(embedded, context) mixed = MatMul(seen, dense) last_hidden_state = Tanh(mixed)
    """
    shapes = {"words": (len(WORDS), 16), "types": (2, 16), "places": (24, 16), "dense": (16, 16)}
    output = "float[n, t, 16] last_hidden_state"
    if logits == "tokens":
        body += "logits = MatMul(last_hidden_state, head)"
        shapes["head"], output = (16, len(WORDS)), f"float[n, t, {len(WORDS)}] logits"
    elif logits:
        body += "first = Gather<axis = 1>(last_hidden_state, zero) logits = MatMul(first, head)"
        shapes["head"], output = (16, logits), f"float[n, {logits}] logits"
    normal = np.random.RandomState(0).normal
    weights = {name: normal(0, 0.2, shape).astype("f4") for name, shape in shapes.items()}
    return parse(f"encoder ({ports}) => ({output}) {{ {body} }}", **weights)


def write_folder(folder, model=None, files=None, **config):
    tokenizer = Tokenizer(models.WordLevel({x: at for at, x in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    # Published files come with such settings, which transformers overrides.
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=3)
    configs = {
        "config.json": {"max_position_embeddings": 24, "hidden_size": 16} | config,
        "tokenizer_config.json": {"pad_token": "[PAD]", "model_max_length": 1e30},
        "tokenizer.json": json.loads(tokenizer.to_str()),
    }
    for name, content in (configs | (files or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
    onnx.save(model or encoder(), folder / "model.onnx")
    return folder


def served(folder, X, file="model.onnx"):
    """The first output and the mask, from the runtime and the tokenizer as it was saved."""
    encoded = Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(X)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feeds = {name: np.array([getattr(x, key) for x in encoded]) for name, key in fields.items()}
    session = onnxruntime.InferenceSession(folder / file, providers=["CPUExecutionProvider"])
    taken = {port.name: feeds[port.name] for port in session.get_inputs()}
    return session.run(None, taken)[0], feeds["attention_mask"]


def config_of(folder, name="config.json"):
    return json.loads((folder / name).read_bytes())
