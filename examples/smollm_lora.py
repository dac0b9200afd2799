"""Teach a 4-bit language model to write dates in ISO form, and generate from the exported file.

    pip install ".[examples]" onnxruntime-genai transformers torch
    python examples/smollm_lora.py

ONNX Runtime's model builder exports and quantizes SmolLM2, and only that needs PyTorch. ortdata
trains LoRA adapters beside the 4-bit weights. The stock runtime then runs the result.
"""

import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from ortdata import LoRA, OrtDataLoader, Trainer, optim

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE, TUNED = Path("smollm-int4/model.onnx"), Path("smollm-dates.onnx")
STEPS, BATCH_SIZE, LENGTH, HELD_OUT = 24, 3, 23, 20
END, IGNORED = "<|im_end|>", -100


def export_at_four_bits(published):
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    folders = ["-i", published, "-o", BASE.parent, "-c", BASE.parent / "cache"]
    options = ["-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"]
    subprocess.run([*builder, *folders, *options], check=True, stdout=subprocess.DEVNULL)


def questions_and_answers(count):
    offsets = np.random.RandomState(0).choice(40_000, count, replace=False)
    days = [date(1920, 1, 1) + timedelta(int(offset)) for offset in offsets]
    return [(f"Write {day.day} {day:%B %Y} as", f" {day}") for day in days]


def padded(pairs, encode):
    """Only the answers count. The padding after them needs no mask, and costs no time."""
    ids = np.zeros((len(pairs), LENGTH), np.int64)
    labels = np.full_like(ids, IGNORED)
    for row, (question, answer) in enumerate(pairs):
        asked, tokens = len(encode(question)), encode(question + answer + END)
        ids[row, : len(tokens)] = tokens
        labels[row, asked : len(tokens)] = tokens[asked:]
    # The key-value cache is left out, and so is empty.
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}, labels


def generate(session, tokens, end, at_most=13):
    """Greedy decoding with a key-value cache, on ONNX Runtime alone."""
    names = [port.name for port in session.get_inputs() if port.name.startswith("past")]
    cache = [np.zeros((1, 3, 0, 64), np.float32)] * len(names)
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in names)]
    answer = []
    while len(answer) < at_most:
        feed = {
            "input_ids": np.array([answer[-1:] or tokens]),
            "attention_mask": np.ones((1, len(tokens) + len(answer)), np.int64),
        }
        logits, *cache = session.run(outputs, feed | dict(zip(names, cache, strict=True)))
        if (token := int(logits[0, -1].argmax())) == end:
            break
        answer.append(token)
    return answer


def report(path, pairs, encode, decode):
    session = onnxruntime.InferenceSession(path)
    found = [decode(generate(session, encode(question), *encode(END))) for question, _ in pairs]
    right = sum(text.startswith(answer) for text, (_, answer) in zip(found, pairs, strict=True))
    print(f"{path}: {right} of {len(pairs)} right, such as {pairs[0][0] + found[0]!r}")


def main():
    published = snapshot_download(REPOSITORY, allow_patterns=["*.json", "model.safetensors"])
    if not BASE.exists():
        export_at_four_bits(published)
    tokenizer = Tokenizer.from_file(f"{published}/tokenizer.json")

    def encode(text):
        return tokenizer.encode(text).ids

    pairs = questions_and_answers(HELD_OUT + STEPS * BATCH_SIZE)
    test, train = pairs[:HELD_OUT], padded(pairs[HELD_OUT:], encode)
    report(BASE, test, encode, tokenizer.decode)

    optimizer = optim.Adam(optim.LinearDecay(1.5e-3, STEPS))
    trainer = Trainer(BASE, "next_token", optimizer, adapter=LoRA(rank=8), seed=0)
    trainer.fit(OrtDataLoader(*train, batch_size=BATCH_SIZE, random_iter=False), verbose=True)
    trainer.save_onnx(TUNED)
    report(TUNED, test, encode, tokenizer.decode)


if __name__ == "__main__":
    main()
