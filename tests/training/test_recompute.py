import numpy as np
import pytest
import torch
from torch import nn

from ortdata import LoRA, Trainer, layers
from ortdata._ir import computing, reads
from ortdata._step import LOSS, Field, gradient_graph
from tests.exported.torch_oracle import export
from tests.models import assert_same_parameters, blobs

X, y = blobs()


def deep(blocks=16):
    block = [layers.Linear(16), layers.BatchNorm(), layers.Tanh(), layers.Dropout(0.2)]
    return layers.sequential([*block * blocks, layers.Linear(3)], 4, dtype=np.float64, seed=0)


def test_the_steps_are_the_same_with_dropout_and_running_statistics(device):
    plain, frugal = (
        Trainer(deep(4), "cross_entropy", seed=0, device=device, recompute=each)
        for each in (False, True)
    )
    for _ in range(3):
        assert frugal.step(X, y) == pytest.approx(plain.step(X, y), rel=1e-6)
    assert frugal.evaluate((X, y)) == pytest.approx(plain.evaluate((X, y)), rel=1e-6)
    assert_same_parameters(plain, frugal, 1e-6)


def kept_elements(trainer):
    """Of what the backward pass reads from the forward pass."""
    fields = Field("X", X.dtype, X.shape), Field("ortdata:target", y.dtype, (len(y), 1))
    outputs = gradient_graph(trainer._recipe, fields).outputs
    forward = set(computing([outputs[LOSS]]))
    backward = set(computing(outputs.values())) - forward
    return sum(x.size for x in {x for node in backward for x in reads(node) if x.node in forward})


def test_the_backward_pass_reads_few_activations():
    plain, frugal = (
        kept_elements(Trainer(deep(), "cross_entropy", recompute=r)) for r in (False, True)
    )
    assert frugal < 0.35 * plain


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, ids):
        x = self.embed(ids)
        return (self.encoder(x, src_key_padding_mask=ids == 6) + x) @ self.embed.weight.T


@pytest.mark.stock_only
@pytest.mark.parametrize("adapter", [None, LoRA(2)])
def test_a_transformer_with_a_tied_head_has_the_same_gradients(adapter):
    ids = np.random.RandomState(0).randint(6, size=(9, 5), dtype=np.int64)
    model = export(Tied(), torch.tensor(ids[:2]), "torchscript")
    plain, frugal = (
        Trainer(model, "cross_entropy", seed=0, adapter=adapter, recompute=r) for r in (False, True)
    )
    for trainer in (plain, frugal):
        start = trainer.get_parameters()
        trainer.set_parameters(
            {n: x + 0.1 * np.cos(np.arange(x.size)).reshape(x.shape) for n, x in start.items()}
        )
        # So many batch sizes have been seen that the next graph leaves the rows open.
        shapes = [
            [["X", "int64", [n, 5]], ["ortdata:target", "int64", [n, 5]]] for n in range(1, 5)
        ]
        trainer._model.backend.programs.recall_shapes(
            [["gradient_graph", each] for each in shapes] * bool(adapter)
        )
    wanted = plain.gradients(ids, ids[::-1])[1]
    for name, grad in frugal.gradients(ids, ids[::-1])[1].items():
        np.testing.assert_allclose(grad, wanted[name], atol=1e-5, err_msg=name)
