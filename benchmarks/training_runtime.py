"""A whole AdamW step against onnxruntime-training's own, both on that package's runtime.

Run with ``python -m benchmarks.training_runtime`` where onnxruntime-training is installed. It
downloads MiniLM from Hugging Face.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from benchmarks.harness import OURS, race, report
from benchmarks.steps import our_steps
from ortdata import Trainer, layers, optim
from ortdata._runtime.threads import default_threads
from ortdata._runtime.training import HAS_TRAINING

RATE = 1e-4


def main() -> None:
    if not HAS_TRAINING:
        print("\nonnxruntime-training is not installed, so its step is not timed.")
        return
    for threads in sorted({1, default_threads()}):
        compare("MLP 784-256-10, batch 128", *mlp(), steps=100, threads=threads)
        compare("MiniLM", *minilm(), steps=1, threads=threads)


def mlp() -> tuple[Any, ...]:
    model = layers.sequential([layers.Linear(256), layers.ReLU(), layers.Linear(10)], 784, seed=0)
    X = np.random.RandomState(0).normal(size=(128, 784)).astype(np.float32)
    return model, X, np.arange(128) % 10


def minilm() -> tuple[Any, ...]:
    from benchmarks.transformers import TOKENS, onnx_minilm, sentences

    return onnx_minilm(), *sentences(TOKENS)


def compare(title: str, model: Any, X: Any, y: np.ndarray, *, steps: int, threads: int) -> None:
    def ours(autodiff: str) -> Trainer:
        optimizer = optim.AdamW(RATE)
        return Trainer(model, "cross_entropy", optimizer, threads=threads, autodiff=autodiff)

    trainer = ours("ortdata")
    sessions = training_api(model, trainer.trainable, threads)
    contenders = {
        OURS: our_steps(trainer, X, y, steps),
        "ortdata, autodiff='onnxruntime'": our_steps(ours("onnxruntime"), X, y, steps),
        "onnxruntime.training.api": their_steps(*sessions, X, y, steps),
    }
    for warm_up in contenders.values():
        warm_up()
    report(f"{title}: {steps} steps, threads={threads}", race(contenders, 5))


def training_api(model: onnx.ModelProto, trainable: list[str], threads: int) -> tuple[Any, Any]:
    from onnxruntime.training import api, artifacts

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        artifacts.generate_artifacts(
            onnx.load_from_string(model.SerializeToString()),
            requires_grad=trainable,
            loss=artifacts.LossType.CrossEntropyLoss,
            optimizer=artifacts.OptimType.AdamW,
            artifact_directory=folder,
        )
        update = onnx.load(folder / "optimizer_model.onnx")
        update.ir_version = 10
        onnx.save(update, folder / "optimizer_model.onnx")
        state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
        module = api.Module(folder / "training_model.onnx", state, session_options=options)
        optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(RATE)
    return module, optimizer


def their_steps(
    module: Any, optimizer: Any, X: Any, y: np.ndarray, steps: int
) -> Callable[[], str]:
    arrays = [X[name] for name in module.input_names()[:-1]] if isinstance(X, dict) else [X]
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(x) for x in (*arrays, y)]

    def run() -> str:
        for _ in range(steps):
            loss = module(*values)
            optimizer.step()
            module.lazy_reset_grad()
        return f"loss {loss.numpy():.4f}"

    return run


if __name__ == "__main__":
    main()
