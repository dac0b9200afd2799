"""A whole Adam step on an exported model, in ortdata and in torch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ortdata import Trainer


class Work(NamedTuple):
    """A classifier, its ONNX export with the same weights, and a batch."""

    module: Any
    model: Any
    X: Any
    y: np.ndarray


def torch_steps(module: Any, X: Any, y: np.ndarray, steps: int) -> Callable[[], str]:
    optimizer = torch.optim.Adam(module.parameters(), 1e-4, fused=True)
    inputs = {k: torch.from_numpy(v) for k, v in X.items()} if isinstance(X, dict) else None
    target = torch.from_numpy(y)

    def run() -> str:
        for _ in range(steps):
            optimizer.zero_grad()
            logits = module(**inputs) if inputs else module(torch.from_numpy(X))
            loss = torch.nn.functional.cross_entropy(logits, target)
            loss.backward()
            optimizer.step()
        return f"loss {loss.item():.4f}"

    return run


def our_steps(trainer: Trainer, X: Any, y: np.ndarray, steps: int) -> Callable[[], str]:
    def run() -> str:
        for _ in range(steps):
            loss = trainer.step(X, y)
        return f"loss {loss:.4f}"

    return run
