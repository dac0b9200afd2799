"""Teach a 4-bit language model to write dates in ISO form, and generate from the saved folder.

    pip install ".[text]" onnxruntime-genai transformers torch
    python examples/smollm_lora.py

ONNX Runtime's model builder exports and quantizes SmolLM2, and only that needs PyTorch. ortdata
trains LoRA adapters beside the 4-bit weights, and onnxruntime-genai runs the result.
"""

import json
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path
from random import Random

import onnxruntime_genai as genai
from huggingface_hub import snapshot_download

from ortdata import OrtChatModel

REPOSITORY, BASE, TUNED = "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm-int4", "smollm-dates"


def export_at_four_bits():
    published = snapshot_download(REPOSITORY, allow_patterns=["*.json", "model.safetensors"])
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", published]
    options = ["-o", BASE, "-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"]
    subprocess.run([*builder, *options], check=True, stdout=subprocess.DEVNULL)


def conversation(day):
    question = {"role": "user", "content": f"{day.day} {day:%B %Y}"}
    return [question, {"role": "assistant", "content": str(day)}]


def report(folder, chats):
    model, right = genai.Model(folder), 0
    tokenizer = genai.Tokenizer(model)
    for question, answer in chats:
        prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps([question])))
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(max_length=len(prompt) + 11)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        said = tokenizer.decode(generator.get_sequence(0)[len(prompt) :])
        right += said == answer["content"]
    print(f"{folder}: {right} of {len(chats)} right, such as {said!r} for {question['content']}")


def main():
    if not Path(BASE, "genai_config.json").exists():
        export_at_four_bits()
    days = (date(1920, 1, 1) + timedelta(n) for n in Random(0).sample(range(40_000), 92))
    chats = [*map(conversation, days)]
    report(BASE, chats[:20])
    OrtChatModel(BASE, epochs=1, batch_size=3, verbose=True).fit(chats[20:]).save(TUNED)
    report(TUNED, chats[:20])


if __name__ == "__main__":
    main()
