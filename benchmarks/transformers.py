"""Dense and attention models to time, and a benchmark of MiniLM's memory and start-up.

It downloads MiniLM from Hugging Face. The processes that measure ortdata's memory import this
module, so it imports torch only where that is needed.
"""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.harness import verdict
from ortdata import Trainer, layers, optim

ROWS, TOKENS = 16, 48


def mlp() -> tuple[Any, ...]:
    from torch import nn

    hidden = [m for n in (784, 512) for m in (nn.Linear(n, 512), nn.LayerNorm(512), nn.GELU())]
    return exported(nn.Sequential(*hidden, nn.Linear(512, 10)), 128, 784)


def encoder() -> tuple[Any, ...]:
    from torch import nn

    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    stack = nn.TransformerEncoder(layer, 2)
    return exported(nn.Sequential(stack, nn.Flatten(), nn.Linear(64 * 128, 10)), 32, 64, 128)


def exported(module: Any, *shape: int) -> tuple[Any, ...]:
    import torch

    from tests.exported.torch_oracle import export

    X, y = torch.randn(shape), np.arange(shape[0]) % 10
    return module, export(module, X, "torchscript"), X.numpy(), y


def minilm() -> tuple[Any, ...]:
    from onnx import numpy_helper

    model, module = onnx_minilm(), torch_minilm()
    head = {w.name: numpy_helper.to_array(w) for w in model.graph.initializer if "head" in w.name}
    module.head.weight.detach().numpy()[:] = head["head.1.weight"].T
    module.head.bias.detach().numpy()[:] = head["head.1.bias"]
    return module, model, *sentences(TOKENS)


def onnx_minilm() -> Any:
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return layers.with_head(path, [layers.MeanPool("attention_mask"), layers.Linear(2)], seed=0)


def torch_minilm() -> Any:
    import torch

    from tests.exported.torch_minilm import MiniLM

    class Classifier(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.bert, self.head = MiniLM(), torch.nn.Linear(384, 2)

        def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
            mask = inputs["attention_mask"][..., None]
            return self.head((self.bert(**inputs) * mask).sum(1) / mask.sum(1))

    return Classifier()


def sentences(tokens: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    rng = np.random.RandomState(tokens)
    mask = (np.arange(tokens) < rng.randint(tokens // 2, tokens + 1, (ROWS, 1))).astype(np.int64)
    ids = rng.randint(1000, 30000, mask.shape) * mask
    X = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    return X, np.arange(ROWS) % 2


def main() -> None:
    peaks, theirs = in_new_process(our_peaks), in_new_process(torch_peak)
    ready, resident = in_new_process(stream)
    print(f"\nMiniLM, batch {ROWS} x {TOKENS}, each in a process of its own")
    for call, ours in peaks.items():
        print(f"  peak memory of {call} {ours:.0f} MB, torch {theirs:.0f} MB: ", end="")
        print(f"{ours / theirs:.2f}x, target at most 1.05x {verdict(ours <= 1.05 * theirs)}")
    print(
        f"  from the file through the first step {ready:.1f} s, target 10 s {verdict(ready < 10)}"
    )
    print("  MB in memory after every 8 new lengths:", *(f"{size:.0f}" for size in resident))


def in_new_process(function: Callable[[], Any]) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function).result()


def our_peaks() -> dict[str, float]:
    trainer = Trainer(onnx_minilm(), "cross_entropy", optim.Adam(1e-4))
    for _ in range(2):
        trainer.step(*sentences(TOKENS))
    stepping = megabytes("VmHWM")
    trainer.fit([sentences(TOKENS)], epochs=2)
    return {"step": stepping, "fit": megabytes("VmHWM")}


def torch_peak() -> float:
    from benchmarks.steps import torch_steps

    torch_steps(torch_minilm(), *sentences(TOKENS), 4)()
    return megabytes("VmHWM")


def stream() -> tuple[float, list[float]]:
    """Seconds to the end of the first step, and the memory in use as new lengths arrive."""
    start = time.perf_counter()
    trainer = Trainer(onnx_minilm(), "cross_entropy", optim.Adam(1e-4))
    trainer.step(*sentences(TOKENS))
    ready, resident = time.perf_counter() - start, []
    for lengths in np.random.RandomState(0).permutation(np.arange(8, TOKENS)).reshape(-1, 8):
        for tokens in lengths:
            trainer.step(*sentences(tokens))
        resident.append(megabytes("VmRSS"))
    return ready, resident


def megabytes(field: str) -> float:
    # Not getrusage, whose peak a child inherits from its parent.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) * 1024e-6


if __name__ == "__main__":
    main()
