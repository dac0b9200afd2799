"""A step with precision="bfloat16" against one in float32. It downloads MiniLM."""

from typing import Any

import numpy as np

from benchmarks.harness import OURS, race, report
from benchmarks.steps import our_steps
from benchmarks.transformers import TOKENS, onnx_minilm, sentences
from ortdata import LoRA, Trainer, layers, optim
from ortdata._backends import choose_library

SINGLE = "ortdata in float32"


def wide_mlp() -> tuple[object, np.ndarray, np.ndarray]:
    stack = [layers.Linear(2048), layers.ReLU()] * 2 + [layers.Linear(10)]
    X = np.random.RandomState(0).normal(size=(1024, 1024)).astype(np.float32)
    return layers.sequential(stack, 1024, seed=0), X, np.arange(1024) % 10


def main() -> None:
    # With no faster instruction than float32's, it is at least not to lose.
    target = 1.4 if choose_library("native").has_bfloat16 else 1.0
    lora = {"adapter": LoRA(targets=["encoder"]), "trainable": ["head"]}
    for title, (model, X, y), options in [
        ("MLP 1024-2048-2048-10, batch 1024", wide_mlp(), {}),
        ("MiniLM", (onnx_minilm(), *sentences(TOKENS)), {}),
        ("LoRA on MiniLM", (onnx_minilm(), *sentences(TOKENS)), lora),
    ]:
        contenders = {}
        for name, precision in ((OURS, "bfloat16"), (SINGLE, None)):
            settings: dict[str, Any] = {"threads": 1, "precision": precision, **options}
            trainer = Trainer(model, "cross_entropy", optim.Adam(1e-4), **settings)
            trainer.step(X, y)
            contenders[name] = our_steps(trainer, X, y, 1)
        report(f"{title} in bfloat16, threads=1", race(contenders, 5), {SINGLE: target})


if __name__ == "__main__":
    main()
