"""Small sequence models, for the passes that leave out positions."""

import io
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional

WORDS, WIDTH, HEADS, CLASSES = 11, 16, 4, 5


class Block(nn.Module):
    """Grouped heads and rotary positions, under a mask that is added to the scores."""

    def __init__(self, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.qkv, self.out = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, bias, angles, memory=None):
        def heads(y):
            return y.unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2)

        def rotated(y):
            a, b = y.chunk(2, -1)
            return y * angles.cos() + torch.cat([-b, a], -1) * angles.sin()

        sizes = [WIDTH, WIDTH // 2, WIDTH // 2]
        q, k, v = map(heads, self.qkv(self.norm(x)).split(sizes, -1))
        if memory is None:
            q, k = rotated(q), rotated(k)
        else:
            _, k, v = map(heads, self.qkv(memory).split(sizes, -1))
        k, v = (y[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for y in (k, v))
        mixed = (q @ k.transpose(-1, -2) / 2 + bias).softmax(-1) @ v
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.down(functional.gelu(self.up(x)))


class Model(nn.Module):
    def __init__(self, ending, sight="all", mixer=None, dropout=0.0, lowest=-1e9):
        super().__init__()
        torch.manual_seed(0)
        self.ending, self.sight, self.mixer, self.lowest = ending, sight, mixer, lowest
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.blocks = nn.ModuleList([Block(dropout) for _ in range(3)])
        self.steps = {
            "conv": nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
            "batch norm": nn.BatchNorm1d(WIDTH),
        }.get(mixer)
        if mixer == "torch's":
            self.steps = nn.TransformerEncoderLayer(WIDTH, HEADS, 32, 0.0, batch_first=True)
        if mixer == "learned bias":
            self.steps = nn.Embedding(32, HEADS)

    def forward(self, ids, mask):
        at = torch.arange(ids.shape[1])
        behind = at[:, None] - at
        sees = {"all": behind > -99, "causal": behind >= 0, "window": (behind >= 0) & (behind < 3)}
        is_seen = mask[:, None, None, :].bool()
        if self.sight != "all":
            is_seen = is_seen & sees[self.sight]
        bias = (1 - is_seen.float()) * self.lowest
        if self.mixer == "learned bias":
            bias = bias + self.steps(behind + 16).permute(2, 0, 1)
        angles = (mask.cumsum(1)[:, None, :, None] * torch.tensor([1, 0.1, 1, 0.1])).float()
        x = self.blocks[0](self.words(ids), bias, angles)
        if self.mixer in ("conv", "batch norm"):
            x = self.steps(x.transpose(1, 2)).transpose(1, 2)
        elif self.mixer == "torch's":
            x = self.steps(x, src_key_padding_mask=(1 - mask.float()) * self.lowest)
        elif self.mixer == "mean":
            x = x + x.mean(1, keepdim=True)
        elif self.mixer == "cross":
            padding = (1 - mask[:, None, None, 1:].float()) * self.lowest
            x = self.blocks[1](x, padding, angles, memory=x[:, 1:].tanh())
        for block in self.blocks[1:]:
            x = block(x, bias, angles)
        return self._ended(x, mask)

    def _ended(self, x, mask):
        shares = mask[..., None].float()
        if self.ending == "mean":
            return self.head((x * shares).sum(1) / shares.sum(1).clamp(min=1))
        if self.ending == "max":
            return self.head(x.masked_fill(shares == 0, -5.0).amax(1))
        if self.ending == "last":
            last = (mask * torch.arange(mask.shape[1])).float().argmax(1)
            return self.head(x)[torch.arange(mask.shape[0]), last]
        if self.ending == "shifted":
            return self.head(x)[:, :-1]
        return self.head({"first": x[:, 0], "unmasked": x.mean(1), "tokens": x}[self.ending])


def exported(module, dynamo=False):
    example = tuple(map(torch.tensor, batch(3, 7, "right")[0].values()))
    names, axes = ["ids", "mask"], {0: "rows", 1: "steps"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC)] * 2
            options = {"input_names": names, "dynamic_shapes": shapes, "verbose": False}
            return torch.onnx.export(module, example, dynamo=True, **options).model_proto
        torch.onnx.export(
            module,
            example,
            file := io.BytesIO(),
            dynamo=False,
            input_names=names,
            dynamic_axes=dict.fromkeys(names, axes),
            do_constant_folding=False,
            training=torch.onnx.TrainingMode.PRESERVE,
        )
    return file.getvalue()


def batch(rows, steps, padding, seed=0):
    """X, with rows that start alike, and a label for each token, of which few count."""
    rng, at = np.random.default_rng(seed), np.arange(steps)
    ids = rng.integers(0, WORDS, (rows, steps))
    ids = np.where(at < rng.integers(0, steps + 1, (rows, 1)), ids[np.arange(rows) % 2], ids)
    lengths = rng.integers(1, steps + 1, (rows, 1))
    mask = {
        "right": at < lengths,
        "left": at >= steps - lengths,
        "holes": rng.random((rows, steps)) < 0.6,
        "empty rows": (at < lengths) & (np.arange(rows) % 3 > 0)[:, None],
        "none": np.ones((rows, steps), bool),
    }[padding]
    labels = np.where(rng.random(ids.shape) < 0.3, rng.integers(0, CLASSES, ids.shape), -100)
    labels[-1, 0] = 1
    return {"ids": ids, "mask": mask.astype(np.int64)}, labels
