"""Each way in which files spell attention becomes one kernel, and gives torch's gradients."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from ortdata import Trainer, losses
from ortdata._autodiff import LOWERINGS
from ortdata._backends.native import lowering
from ortdata._passes.compaction import rewriter
from tests.passes.sequence_models import CLASSES, HEADS, WIDTH, WORDS, batch, exported

LOSS = losses.CrossEntropy(ignore_index=-100, axis=-1)
LOWEST, DEPTH = torch.finfo(torch.float32).min, WIDTH // HEADS


def hiding(sees):
    return (1 - sees.float()) * LOWEST


def added(q, k, v, real, causal):
    return (q @ k.transpose(-1, -2) / 2 + hiding(real & causal)).softmax(-1) @ v


def replaced(q, k, v, real, causal):
    return (q / 2 @ k.transpose(-1, -2)).masked_fill(~(real & causal), -1e4).softmax(-1) @ v


def replaced_then_added(q, k, v, real, causal):
    return (torch.where(causal, q @ k.transpose(-1, -2), LOWEST) + hiding(real)).softmax(-1) @ v


def scaled_last(q, k, v, real, causal):
    return ((q @ (k * 3).transpose(-1, -2)).masked_fill(~(real & causal), -1e9) / 4).softmax(-1) @ v


def capped(q, k, v, real, causal):
    return ((q @ k.transpose(-1, -2) / 1.5).tanh() * 1.5 + hiding(real & causal)).softmax(-1) @ v


def folded(q, k, v, real, causal, dropout=0.0):
    rows, _, steps, _ = q.shape
    q, k, v = (x.reshape(rows * HEADS, steps, DEPTH) for x in (q, k, v))
    scores = (q @ k.transpose(-1, -2)).view(rows, HEADS, steps, steps) + hiding(real & causal)
    shares = functional.dropout(scores.view(rows * HEADS, steps, steps).softmax(-1), dropout)
    return (shares @ v).view(rows, HEADS, steps, DEPTH)


def fused(q, k, v, real, causal):
    return functional.scaled_dot_product_attention(q, k, v, real & causal)


def grouped(q, k, v, *masks):
    return added(q, *(x[:, :2].repeat_interleave(2, 1) for x in (k, v)), *masks)


def one_head_of_keys(q, k, v, *masks):
    return added(q, k[:, :1], v[:, :1], *masks)


def dropped(q, k, v, real, causal):
    return (
        functional.dropout((q @ k.transpose(-1, -2) + hiding(real & causal)).softmax(-1), 0.3) @ v
    )


def folded_and_dropped(*inputs):
    return folded(*inputs, dropout=0.3)


class Model(nn.Module):
    def __init__(self, attend):
        super().__init__()
        torch.manual_seed(0)
        self.attend, self.words = attend, nn.Embedding(WORDS, WIDTH)
        self.qkv, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, ids, mask):
        at, parts = torch.arange(ids.shape[1]), self.qkv(self.words(ids)).chunk(3, -1)
        q, k, v = (x.reshape(*ids.shape, HEADS, DEPTH).transpose(1, 2) for x in parts)
        y = self.attend(q, k, v, mask[:, None, None].bool(), at[:, None] >= at)
        return self.head(y.transpose(1, 2).flatten(2))


@pytest.fixture(autouse=True)
def nodes(monkeypatch):
    """Those of the last native step, now that models of any size are compacted."""
    found, fuse = [], lowering.fuse

    def spy(selection):
        fuse(selection)
        found[:] = selection.nodes

    monkeypatch.setattr(rewriter, "WORTH_COMPACTING", 1)
    monkeypatch.setattr(lowering, "fuse", spy)
    return found


def assert_ragged(nodes, groups=HEADS):
    assert [node.inputs[1].shape[1] for node in nodes if node.op == "RaggedAttention"] == [groups]
    assert not {"Softmax", "MatMul"} & {node.op for node in nodes}


def assert_as_torch(module, file, kernels="native"):
    """Some of the queries that count are masked from every key."""
    trainer = Trainer(file, LOSS, kernels=kernels, threads=1)
    for padding in ["right", "left", "holes"]:
        X, y = batch(6, 7, padding)
        module.zero_grad()
        logits = module(*map(torch.tensor, X.values()))
        wanted = functional.cross_entropy(logits.flatten(0, 1), torch.tensor(y).flatten())
        wanted.backward()
        loss, gradients = trainer.gradients(X, y)
        assert loss == pytest.approx(wanted.item(), rel=1e-4)
        np.testing.assert_allclose(gradients["words.weight"], module.words.weight.grad, atol=1e-5)


@pytest.mark.parametrize(
    ("attend", "groups"),
    [
        *((f, HEADS) for f in [added, replaced, replaced_then_added, scaled_last, capped]),
        *((f, HEADS) for f in [folded, fused]),
        (grouped, 2),
        (one_head_of_keys, 1),
    ],
)
def test_a_spelling_of_attention(attend, groups, nodes):
    module = Model(attend).eval()
    file = exported(module)
    assert_as_torch(module, file)
    assert_ragged(nodes, groups)
    assert_as_torch(module, file, "standard")


@pytest.mark.parametrize("attend", [dropped, folded_and_dropped])
def test_dropout_has_the_masks_of_the_separate_nodes_in_rows_that_start_alike(
    attend, nodes, monkeypatch
):
    file, (X, y) = exported(Model(attend)), batch(6, 7, "right")

    def gradients(kernels):
        loss, found = Trainer(file, LOSS, kernels=kernels, seed=0).gradients(X, y)
        return np.append(found["words.weight"], loss)

    native, standard = gradients("native"), gradients("standard")
    assert_ragged(nodes)
    monkeypatch.delitem(LOWERINGS, ("", "MatMul"))
    separate = gradients("native")
    assert "Softmax" in {node.op for node in nodes}
    np.testing.assert_allclose(native, separate, atol=1e-5)
    np.testing.assert_allclose(standard, separate, atol=1e-5)
