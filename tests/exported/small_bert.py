"""A two-layer BERT, written so that ONNX Runtime's optimizers recognise each of its parts."""

import numpy as np
import torch
from torch import nn

from tests.exported.torch_oracle import with_distinct_weights

WIDTH, HEADS = 32, 2


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.merge = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x, mask):
        query, key, value = (
            y.view(y.size(0), y.size(1), HEADS, WIDTH // HEADS).permute(0, 2, 1, 3)
            for y in (self.query(x), self.key(x), self.value(x))
        )
        scores = query @ key.transpose(-1, -2) / (WIDTH // HEADS) ** 0.5 + mask
        mixed = (scores.softmax(-1) @ value).permute(0, 2, 1, 3).contiguous()
        x = self.first_norm(self.merge(mixed.view(mixed.size(0), mixed.size(1), WIDTH)) + x)
        return self.second_norm(self.down(nn.functional.gelu(self.up(x))) + x)


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.segments = (nn.Embedding(n, WIDTH) for n in (30, 12, 2))
        self.register_buffer("positions", torch.arange(12)[None])
        self.norm, self.layers = nn.LayerNorm(WIDTH), nn.ModuleList([Layer(), Layer()])
        self.pool, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)

    def forward(self, ids, mask, segments):
        places = self.places(self.positions[:, : ids.size(1)])
        x = self.norm(self.words(ids) + self.segments(segments) + places)
        hidden = (1.0 - mask[:, None, None, :].float()) * -10000.0
        for layer in self.layers:
            x = layer(x, hidden)
        return self.head(self.pool(x[:, 0]).tanh())


def batch(rows, length, seed=0):
    rng = np.random.RandomState(seed)
    mask = np.arange(length) < rng.randint(2, length + 1, (rows, 1), dtype=np.int64)
    ids = rng.randint(0, 30, (rows, length), dtype=np.int64)
    return {"ids": ids, "mask": mask.astype(np.int64), "segments": ids % 2}, ids[:, 0] % 3


def exported(folder):
    torch.manual_seed(0)
    X, path = batch(2, 5)[0], folder / "bert.onnx"
    torch.onnx.export(
        with_distinct_weights(Bert()).eval(),
        tuple(map(torch.from_numpy, X.values())),
        path,
        dynamo=False,
        opset_version=17,
        input_names=list(X),
        dynamic_axes={name: {0: "batch", 1: "length"} for name in X},
    )
    return path
