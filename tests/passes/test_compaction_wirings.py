"""Models that are wired against what compaction might assume, each held against torch."""

import io
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from ortdata import Trainer
from tests.passes.sequence_models import CLASSES, HEADS, WIDTH, WORDS, Block, batch
from tests.passes.test_compaction import LOSS, PADDINGS, packings  # noqa: F401

STEPS = 7
AT = torch.arange(STEPS)
BEHIND = AT[:, None] - AT
ANGLES = AT[None, None, :, None] * torch.tensor([1, 0.1, 1, 0.1])


def hiding(is_hidden):
    return is_hidden.float() * -1e9


def padding(mask):
    return hiding(mask[:, None, None] == 0)


def pooled(x, shares):
    return (x * shares[..., None]).sum(1) / STEPS


class Wired(nn.Module):
    """Each method after `forward` is a model."""

    def __init__(self, wiring):
        super().__init__()
        torch.manual_seed(0)
        self.wiring, self.head = wiring, nn.Linear(WIDTH, CLASSES)
        self.words, self.relative = nn.Embedding(WORDS, WIDTH), nn.Embedding(2 * STEPS, HEADS)
        self.first, self.second = Block(0.0), Block(0.0)
        self.places = nn.Parameter(torch.randn(1, STEPS, WIDTH))
        self.attention = nn.MultiheadAttention(WIDTH, HEADS)

    def _body(self, x, bias):
        return self.second(self.first(x, bias, ANGLES), bias, ANGLES)

    def _causal(self, x, mask, bias=0):
        return self._body(x, padding(mask) + hiding(BEHIND < 0) + bias)

    def forward(self, ids, mask):
        return self.head(getattr(self, self.wiring)(self.words(ids), ids, mask.float()))

    def weight_with_every_position(self, x, _, mask):
        return self._causal(x + self.places, mask)

    def computed_table(self, _, ids, mask):
        return functional.embedding(ids, self.first.out(self.words.weight)) + mask[..., None]

    def two_taps_under_a_window(self, x, _, mask):
        bias = padding(mask) + hiding(BEHIND.abs() > 1)
        x = self.first(x, bias, ANGLES)
        return self._body(x, bias)[:, 0] + pooled(x, mask)

    def mask_inside_a_learned_bias(self, x, _, mask):
        learned = self.relative(BEHIND + STEPS).permute(2, 0, 1)
        return self._body(x, padding(mask) + learned.masked_fill(BEHIND < 0, -1e9))

    def mask_inside_a_computed_bias(self, x, _, mask):
        learned = self.relative(BEHIND + STEPS).permute(2, 0, 1) + hiding(BEHIND < 0)
        return self._body(x, padding(mask) + learned * 2)

    def float_mask(self, x, ids, mask):
        return pooled(self._body(x, padding(mask)), mask * (ids - 3) * 0.1)

    def steep_alibi(self, x, _, mask):
        return self._causal(x, mask, -BEHIND * torch.tensor([0.5, 2, 100, 4000])[:, None, None])

    def two_sequences_of_one_length(self, x, ids, mask):
        memory = self.first(self.words(ids.flip(1)), padding(mask), ANGLES)
        x = self.second(x, hiding(BEHIND < 0), ANGLES)
        return self._body(self.second(x, padding(mask), ANGLES, memory), hiding(BEHIND < 0))

    def time_major(self, x, _, mask):
        x = x.transpose(0, 1)
        x = self.attention(x, x, x, key_padding_mask=hiding(mask == 0))[0]
        return (x * mask.T[..., None]).sum(0)

    def also_read_whole(self, x, _, mask):
        x = self._body(x, padding(mask))
        return pooled(x, mask) + x.mean(1)

    def input_for_each_row(self, x, ids, mask):
        return self._causal(x * mask.mean(1)[:, None, None] + self.words(ids[:, -1:]), mask)

    def prefix_for_each_row(self, x, ids, mask):
        return self._causal(torch.cat([self.words(ids[:, -1:]), x[:, 1:]], 1), mask)

    def segments(self, x, _, mask):
        segment = (1 - mask).cumsum(1)[:, None]
        return self._body(x, hiding((segment[..., None] != segment[:, :, None]) | (BEHIND < 0)))


@pytest.mark.parametrize(
    ("wiring", "rows"),
    [
        ("weight_with_every_position", 1),
        ("computed_table", 2),
        ("two_taps_under_a_window", STEPS),
        ("mask_inside_a_learned_bias", STEPS),
        ("mask_inside_a_computed_bias", STEPS),
        ("float_mask", STEPS),
        ("steep_alibi", STEPS),
        ("two_sequences_of_one_length", STEPS),
        ("time_major", STEPS),
        ("also_read_whole", STEPS),
        ("input_for_each_row", STEPS),
        ("prefix_for_each_row", STEPS),
        # More rows than those among which a shared start is sought.
        ("segments", 40),
    ],
)
def test_every_gradient_is_torchs(wiring, rows, packings):  # noqa: F811
    module, file = Wired(wiring).eval(), io.BytesIO()
    example = {name: torch.tensor(x) for name, x in batch(rows, STEPS, "right")[0].items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"input_names": [*example], "dynamo": False, "do_constant_folding": False}
        torch.onnx.export(module, (*example.values(),), file, **options)
    trainer = Trainer(file.getvalue(), LOSS, kernels="native", threads=1)
    parameters = dict(module.named_parameters())
    for seed, kind in enumerate(PADDINGS):
        X, labels = batch(rows, STEPS, kind, seed)
        logits = module(*map(torch.tensor, X.values()))
        y = labels if logits.ndim == 3 else X["ids"][:, 0] % CLASSES
        wanted = functional.cross_entropy(logits.flatten(0, -2), torch.tensor(y).flatten())
        module.zero_grad()
        wanted.backward()
        loss, gradients = trainer.gradients(X, y)
        assert loss == pytest.approx(wanted.item(), rel=1e-4)
        for name, found in gradients.items():
            np.testing.assert_allclose(found, parameters[name].grad, atol=3e-5, err_msg=name)
    assert packings
