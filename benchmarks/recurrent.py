"""Recurrent text classifiers to time."""

import numpy as np
import torch

from benchmarks.steps import Work
from tests.exported.torch_oracle import export

VOCABULARY, WIDTH, ROWS, LENGTH = 2000, 128, 32, 64


class Classifier(torch.nn.Module):
    def __init__(self, kind: type[torch.nn.RNNBase], **options: object) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.recurrent = kind(WIDTH, WIDTH, batch_first=True, **options)
        self.head = torch.nn.Linear(WIDTH * (1 + self.recurrent.bidirectional), 2)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.recurrent(self.embedding(tokens))[0].mean(1))


def gru() -> Work:
    return _with_batch(Classifier(torch.nn.GRU))


def lstm() -> Work:
    return _with_batch(Classifier(torch.nn.LSTM, bidirectional=True))


def _with_batch(module: Classifier) -> Work:
    rng = np.random.RandomState(0)
    X, y = rng.randint(VOCABULARY, size=(ROWS, LENGTH)), rng.randint(2, size=ROWS)
    return Work(module, export(module, torch.from_numpy(X), "torchscript", free=(0, 1)), X, y)
