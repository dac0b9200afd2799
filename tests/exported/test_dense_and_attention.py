import mmap
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from torch import nn

from ortdata import Trainer
from ortdata._backends import base as _base
from tests import systems
from tests.exported.torch_minilm import MiniLM
from tests.exported.torch_oracle import (
    EXPORTERS,
    assert_gradients_match,
    export,
    with_distinct_weights,
)


class Encoder(nn.Module):
    """Token 0 is padding."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(11, 8), nn.Parameter(torch.randn(1, 12, 8))
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
        self.stack = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions[:, : ids.shape[1]]
        return self.stack(x, src_key_padding_mask=ids == 0)


class CausalAttention(nn.Module):
    """With padding on the left, the first queries may attend to nothing."""

    def __init__(self):
        super().__init__()
        self.tokens, self.project = nn.Embedding(11, 8), nn.Linear(8, 24)

    def forward(self, ids):
        heads = self.project(self.tokens(ids)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        place = torch.arange(ids.shape[1])
        allowed = (place <= place[:, None]) & (ids != 0)[:, None, None]
        return nn.functional.scaled_dot_product_attention(heads[0], heads[1], heads[2], allowed)


def sentences(rows, length):
    generator = torch.Generator().manual_seed(length)
    used = torch.randint(1, length + 1, (rows, 1), generator=generator)
    return torch.randint(1, 11, (rows, length), generator=generator) * (torch.arange(length) < used)


def made(kind):
    torch.manual_seed(0)
    return with_distinct_weights(kind())


@pytest.fixture
def sessions(monkeypatch):
    """Every session that a trainer loads."""
    loaded, load = [], _base.Session
    monkeypatch.setattr(_base, "Session", lambda *a, **k: loaded.append(a) or load(*a, **k))
    return loaded


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_mlp_with_layer_norm_and_gelu(exporter):
    module = made(
        lambda: nn.Sequential(
            *(nn.Linear(6, 130), nn.LayerNorm(130), nn.GELU()),
            *(nn.Linear(130, 7), nn.LayerNorm(7), nn.GELU("tanh"), nn.Linear(7, 3)),
        )
    )
    model = export(module, torch.randn(4, 6), exporter)
    assert_gradients_match(module, model, [torch.randn(rows, 6) for rows in (5, 1, 2, 3, 4, 1)])


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_transformer_encoder_with_a_padding_mask(exporter, sessions):
    module = made(Encoder)
    model = export(module, sentences(3, 5), exporter, free=(0, 1))
    # The TorchScript exporter writes the example's length into nn.MultiheadAttention's reshapes.
    lengths = [5] * 5 if exporter == "torchscript" else [5, 12, 1, 7, 2]
    assert_gradients_match(module, model, map(sentences, [3, 2, 4, 1, 5], lengths))
    assert exporter == "torchscript" or len(sessions) == 2


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_attention_with_rows_that_are_masked_throughout(exporter):
    module = made(CausalAttention)
    # Below opset 23 the dynamo exporter masks with the lowest float, and so differs from torch.
    model = export(module, sentences(3, 5), exporter, free=(0, 1), opset_version=23)
    assert ("Attention" in {node.op_type for node in model.graph.node}) == (exporter == "dynamo")
    batches = [sentences(*shape).flip(1) for shape in [(4, 6), (3, 9), (1, 1)]]
    assert (batches[0][:, 0] == 0).any()
    assert_gradients_match(module, model, batches)


@systems.needs_linux
def test_a_stream_of_new_lengths_is_served_by_one_step(sessions):
    trainer = Trainer(export(made(CausalAttention), sentences(3, 5), "torchscript", free=(0, 1)))
    for length in range(2, 40):
        rows = 1 + length % 5
        trainer.step(sentences(rows, length).numpy(), np.zeros((rows, 2, length, 4)))
    # One for the first shape, which might have been the only one.
    assert len(sessions) == 2


@systems.needs_linux
@pytest.mark.stock_only
def test_a_stream_of_new_lengths_takes_no_more_memory_than_the_longest():
    trainer = Trainer(export(made(CausalAttention), sentences(3, 5), "torchscript", free=(0, 1)))

    def resident_after(lengths):
        for length in lengths:
            trainer.step(sentences(4, length).numpy(), np.zeros((4, 2, length, 4)))
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    # One tensor of scores for each of these lengths would take 140 MB.
    settled = resident_after([256, 255, 254])
    assert resident_after(range(150, 254)) - settled < 30e6


@pytest.mark.slow
def test_minilm_as_published_at_opset_11():
    bert = MiniLM()
    trainer = Trainer(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), threads=1)
    # The file holds each dense weight transposed, under a number for a name.
    ours = {weight.tobytes(): name for name, weight in trainer.get_parameters().items()}
    dense = {layer.weight for layer in bert.modules() if isinstance(layer, nn.Linear)}
    rng = np.random.RandomState(0)
    for shape in [(2, 7), (3, 10)]:
        mask = (
            np.arange(shape[1]) < rng.randint(3, shape[1], (shape[0], 1), dtype=np.int64)
        ).astype(np.int64)
        X = {
            "input_ids": rng.randint(2000, 2010, shape, dtype=np.int64),
            "attention_mask": mask,
            "token_type_ids": rng.randint(0, 2, shape, dtype=np.int64),
        }
        y = rng.normal(size=(*shape, 384)).astype(np.float32)
        bert.zero_grad()
        output = bert(**{name: torch.from_numpy(x) for name, x in X.items()})
        loss = nn.functional.mse_loss(output, torch.from_numpy(y))
        loss.backward()
        found_loss, grads = trainer.gradients(X, y)
        np.testing.assert_allclose(found_loss, loss.item(), rtol=1e-4)
        for name, weight in bert.named_parameters():
            value, wanted = (x.detach().numpy() for x in (weight, weight.grad))
            value, wanted = (value.T, wanted.T) if weight in dense else (value, wanted)
            # A key's bias has no gradient but for rounding.
            tolerance = 1e-7 if name.endswith("key.bias") else 1e-3 * abs(wanted).max()
            assert abs(grads.pop(ours[value.tobytes()]) - wanted).max() < tolerance, name
        assert not grads
