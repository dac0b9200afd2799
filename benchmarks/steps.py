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


def torch_steps(
    module: Any,
    X: Any,
    y: np.ndarray,
    steps: int,
    optimizer: Any = None,
    layout: torch.memory_format = torch.preserve_format,
) -> Callable[[], str]:
    """`layout` is that of any images."""

    def tensor(x: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(x).to(memory_format=layout) if x.ndim == 4 else torch.from_numpy(x)

    optimizer = optimizer or torch.optim.Adam(module.parameters(), 1e-4, fused=True)
    inputs = {name: tensor(x) for name, x in X.items()} if isinstance(X, dict) else None
    # A sequence's positions are rows to torch's loss.
    target = torch.from_numpy(y.ravel() if y.ndim == 2 else y)

    def run() -> str:
        for _ in range(steps):
            optimizer.zero_grad()
            logits = module(**inputs) if inputs else module(tensor(X))
            logits = logits.flatten(0, 1) if y.ndim == 2 else logits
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
