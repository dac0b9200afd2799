"""A small convolutional network to time."""

import numpy as np
import torch
from torch import nn

from benchmarks.steps import Work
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


def cnn() -> Work:
    module, (X, y) = small_cnn(), images()
    return Work(module, export(module, torch.from_numpy(X), "torchscript"), X, y)
