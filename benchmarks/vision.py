"""A whole Adam step of small convolutional networks, against torch."""

import numpy as np
import torch
from torch import nn

from benchmarks.steps import compare
from ortdata._runtime.threads import default_threads
from tests.exported.torch_oracle import export


def small_cnn() -> nn.Module:
    """Three blocks of convolution, batch normalisation and pooling, for 3x32x32 images."""
    blocks = [
        layer
        for before, after in [(3, 32), (32, 64), (64, 128)]
        for layer in (
            nn.Conv2d(before, after, 3, padding=1),
            nn.BatchNorm2d(after),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))


def images(rows: int = 64) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.standard_normal((rows, 3, 32, 32), np.float32), rng.integers(10, size=rows)


def main() -> None:
    X, y = images()
    for threads in sorted({1, default_threads()}):
        torch.manual_seed(0)
        module = small_cnn()
        model = export(module, torch.from_numpy(X), "torchscript")
        compare("CNN, batch 64", module, model, X, y, steps=5, threads=threads, target=1.0)


if __name__ == "__main__":
    main()
