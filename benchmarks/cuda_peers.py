"""An epoch of Adam in torch and JAX. Each sums its loss on the device, and reads it once."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from benchmarks.vision import small_cnn
from tests.exported.torch_oracle import export

# JAX would take three quarters of the GPU's memory at its first use.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

Epoch = Callable[[], float]


class Bert(nn.Module):
    """Six layers of MiniLM's size, and a classifier on the first token."""

    WORDS, WIDTH = 30_522, 384

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.words = nn.Embedding(self.WORDS, self.WIDTH)
        self.places = nn.Parameter(torch.randn(tokens, self.WIDTH))
        layers = (
            nn.TransformerEncoderLayer(
                self.WIDTH, 12, 4 * self.WIDTH, 0.0, "gelu", batch_first=True
            )
            for _ in range(6)
        )
        self.encoder = nn.Sequential(nn.LayerNorm(self.WIDTH), *layers)
        self.head = nn.Linear(self.WIDTH, 2)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.words(ids) + self.places)[:, 0])


@dataclass(frozen=True, eq=False)
class Work:
    # "CNN", "BERT", or an MLP's widths, as in "20-64-2".
    network: str
    X: np.ndarray
    y: np.ndarray
    batch: int
    # The 16-bit type of the products, if they have one.
    half: str | None
    tf32: bool
    device: str

    @classmethod
    def of(cls, network: str, batch: int, batches: int, precision: str, device: str) -> Self:
        rng, rows = np.random.default_rng(0), batch * batches
        if network == "BERT":
            X = rng.integers(Bert.WORDS, size=(rows, 8 if device == "cpu" else 128))
            y = X[:, 0] % 2
        else:
            widths = [] if network == "CNN" else _widths(network)
            shape, classes = (widths[:1], widths[-1]) if widths else ((3, 32, 32), 10)
            X = rng.standard_normal((rows, *shape), np.float32)
            y = X.reshape(rows, -1)[:, :classes].argmax(axis=1)
        half = precision if precision.endswith("16") else None
        return cls(network, X, y, batch, half, precision != "float32", device)

    @property
    def rate(self) -> float:
        return 1e-4 if self.network == "BERT" else 1e-3

    def module(self) -> nn.Module:
        torch.manual_seed(0)
        if self.network == "BERT":
            return Bert(self.X.shape[1])
        if self.network == "CNN":
            return small_cnn()
        pairs = [(nn.Linear(*sizes), nn.ReLU()) for sizes in pairwise(_widths(self.network))]
        return nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])

    def exported(self) -> Any:
        return export(self.module(), torch.from_numpy(self.X[:2]), "torchscript")


def _widths(network: str) -> list[int]:
    return list(map(int, network.split("-")))


def device_name(work: Work) -> str:
    return "the CPU" if work.device == "cpu" else torch.cuda.get_device_name(work.device)


class _TorchFit:
    def __init__(self, work: Work, capturable: bool = False) -> None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = work.tf32
        torch.backends.cudnn.benchmark = True
        kind = torch.device(work.device).type
        if kind == "cuda":
            torch.cuda.set_device(torch.device(work.device).index or 0)
        self._module = work.module().to(work.device)
        self._optimizer = torch.optim.Adam(
            self._module.parameters(), work.rate, fused=True, capturable=capturable
        )
        self._scaler = torch.amp.GradScaler(kind, enabled=work.half == "float16")
        narrow = getattr(torch, work.half or "bfloat16")
        self._autocast = partial(torch.autocast, kind, narrow, bool(work.half), not capturable)
        self._total = torch.zeros((), device=work.device)
        self._batches = len(work.X) // work.batch

    def step(self, X: torch.Tensor, y: torch.Tensor) -> None:
        self._optimizer.zero_grad()
        with self._autocast():
            loss = nn.functional.cross_entropy(self._module(X), y)
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._total += loss.detach()

    def epoch(self, batches: Iterable[Any], step: Callable[[Any], None]) -> float:
        self._total.zero_()
        for batch in batches:
            step(batch)
        return self._total.item() / self._batches


def _resident(work: Work) -> list[torch.Tensor]:
    return [torch.from_numpy(array).to(work.device) for array in (work.X, work.y)]


def _shuffled(work: Work) -> Iterable[torch.Tensor]:
    return torch.randperm(len(work.X), device=work.device).split(work.batch)


def torch_resident(work: Work) -> Epoch:
    fit, (X, y) = _TorchFit(work), _resident(work)
    return lambda: fit.epoch(_shuffled(work), lambda rows: fit.step(X[rows], y[rows]))


def torch_data_loader(work: Work) -> Epoch:
    fit, rows = _TorchFit(work), map(torch.from_numpy, (work.X, work.y))
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(*rows), work.batch, True, pin_memory=work.device != "cpu"
    )

    def step(batch: list[torch.Tensor]) -> None:
        fit.step(*(part.to(work.device, non_blocking=True) for part in batch))

    return lambda: fit.epoch(loader, step)


def torch_graph(work: Work) -> Epoch:
    """The graph gathers its own batch. In a trial on the CPU, the same step runs uncaptured."""
    is_cuda = work.device != "cpu"
    fit, (X, y) = _TorchFit(work, capturable=is_cuda), _resident(work)
    rows = torch.arange(work.batch, device=work.device)

    def gather_and_step() -> None:
        fit.step(X[rows], y[rows])

    replay = _Captured(gather_and_step) if is_cuda else gather_and_step

    def step(chosen: torch.Tensor) -> None:
        rows.copy_(chosen)
        replay()

    return lambda: fit.epoch(_shuffled(work), step)


class _Captured:
    """A step as a CUDA graph, which has only the addresses of the tensors that the step reads."""

    def __init__(self, step: Callable[[], None]) -> None:
        # Its closure keeps those tensors alive.
        self._step = step
        # torch asks for a few steps on a side stream first.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                step()
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            step()

    def __call__(self) -> None:
        self._graph.replay()


def jax_scan(work: Work) -> Epoch | None:
    """It is spared a little: it keeps no running statistics, and its loss scale is fixed."""
    kind, _, index = work.device.partition(":")
    try:
        device = jax.devices(kind)[int(index or 0)]
    except RuntimeError:
        return None
    module, rng = work.module(), np.random.default_rng(0)
    weights = [[p.detach().numpy() for p in layer.parameters()] for layer in module]
    zeros = jax.tree.map(np.zeros_like, weights)
    state, X, y = jax.device_put(((weights, zeros, zeros, np.float32(0)), work.X, work.y), device)
    scan = jax.jit(partial(_jax_epoch, work, module))

    def epoch() -> float:
        nonlocal state
        with jax.default_matmul_precision("tensorfloat32" if work.tf32 else "float32"):
            state, loss = scan(state, X, y, rng.permutation(len(X)).reshape(-1, work.batch))
        return float(loss)

    return epoch


def _jax_epoch(work: Work, module: nn.Sequential, state, X, y, batches):
    scale = 1024 if work.half == "float16" else 1

    def scaled_loss(weights, x, labels):
        for layer, own in zip(module, weights, strict=True):
            x = _jax_layer(layer, own, x, work.half or "float32")
        return -scale * jnp.take_along_axis(jax.nn.log_softmax(x), labels[:, None], 1).mean()

    def step(state, rows):
        weights, first, second, t = state
        found = jax.value_and_grad(scaled_loss)(weights, X[rows], y[rows])
        loss, grads = jax.tree.map(lambda value: value / scale, found)
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, grads)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, grads)
        rate = work.rate * jnp.sqrt(1 - 0.999 ** (t + 1)) / (1 - 0.9 ** (t + 1))
        weights = jax.tree.map(
            lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-8), weights, first, second
        )
        return (weights, first, second, t + 1), loss

    state, losses = jax.lax.scan(step, state, batches)
    return state, losses.mean()


def _jax_layer(layer: nn.Module, weights, x, narrow: str):
    match layer:
        case nn.Linear():
            product = x.astype(narrow) @ weights[0].astype(narrow).T
            return product.astype("float32") + weights[1]
        case nn.Conv2d():
            product = jax.lax.conv(x.astype(narrow), weights[0].astype(narrow), (1, 1), "SAME")
            return product.astype("float32") + weights[1][:, None, None]
        case nn.BatchNorm2d():
            scale, bias = (vector[:, None, None] for vector in weights)
            return jax.nn.standardize(x, (0, 2, 3), epsilon=layer.eps) * scale + bias
        case nn.MaxPool2d():
            return jax.lax.reduce_window(x, -np.inf, jax.lax.max, *[(1, 1, 2, 2)] * 2, "VALID")
        case nn.Flatten():
            return x.reshape(len(x), -1)
        case nn.ReLU():
            return jax.nn.relu(x)
    raise TypeError(f"There is no JAX version of {layer}.")
