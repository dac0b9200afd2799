"""Small folders in Hugging Face's layout."""

import json
import os

import numpy as np
import onnx
import onnxruntime

from tests.models import parse

UNTUNED = ("model.safetensors", "pytorch_model.bin", "weights.json", "onnx/model_quantized.onnx")
X = np.random.RandomState(0).randint(10, size=(12, 5), dtype=np.int64)


def encoder(states="last_hidden_state"):
    """Like BERT, it has a second output with weights of its own."""
    normal = np.random.RandomState(0).normal
    ports = f"(int64[n, t] ids) => (float[n, t, 32] {states}, float[n, 2] pooler_output)"
    body = f"""
        embedded = Gather(table, ids)
        mixed = MatMul(embedded, dense)
        {states} = Tanh(mixed)
        first = Constant<value_int = 0>()
        token = Gather<axis = 1>({states}, first)
        pooler_output = MatMul(token, pooler)
    """
    shapes = {"table": (10, 32), "dense": (32, 32), "pooler": (32, 2)}
    weights = {name: normal(0, 0.3, shape).astype("f4") for name, shape in shapes.items()}
    return parse(f"encoder {ports} {{ {body} }}", **weights)


def write_folder(folder, model=None, name="onnx/model.onnx", external=False, **config):
    for each in (name, *UNTUNED, "1_Pooling/config.json"):
        (folder / each).parent.mkdir(parents=True, exist_ok=True)
        (folder / each).write_text("{}")
    options = {"save_as_external_data": external, "location": "weights.bin"}
    onnx.save(encoder() if model is None else model, folder / name, **options)
    (folder / "config.json").write_text(json.dumps({"model_type": "bert"} | config))
    (folder / "tokenizer.json").write_text('{"é": 1}', encoding="utf-8")
    return folder


def into_cache(folder, cache, repository="owner/name"):
    """As huggingface_hub leaves it: each file is a link to a blob."""
    home = cache / f"models--{repository.replace('/', '--')}"
    snapshot = home / "snapshots" / ("0" * 40)
    for part in ("blobs", "refs"):
        (home / part).mkdir(parents=True)
    (home / "refs" / "main").write_text(snapshot.name)
    for number, name in enumerate(contents(folder)):
        (blob := home / "blobs" / str(number)).write_bytes((folder / name).read_bytes())
        (link := snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    return snapshot


def contents(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def config_of(folder):
    return json.loads((folder / "config.json").read_bytes())


def served(path, feeds=None):
    """The outputs by name, from the runtime alone."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds or {"ids": X}), strict=True))
