"""Exporters fold each use of a parameter into a copy, and these must still train as one."""

import pytest
import torch
from torch import nn

from ortdata import Trainer
from tests.exported.torch_oracle import (
    EXPORTERS,
    assert_gradients_match,
    export,
    with_distinct_weights,
)
from tests.importer.files import assert_trains


class Shared(nn.Module):
    """The layers are too large for the dynamo exporter to merge their copies by itself."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(11, 36), nn.Linear(36, 11, bias=False)
        self.head.weight = self.tokens.weight
        self.dense, self.recurrent = nn.Linear(36, 36), nn.LSTM(36, 36, batch_first=True)

    def forward(self, ids):
        x = self.dense(self.dense(self.tokens(ids)).tanh())
        return self.head(self.recurrent(x)[0] * self.recurrent(x.flip(1))[0])


@pytest.mark.parametrize(
    ("exporter", "training"), [("torchscript", True), ("torchscript", False), ("dynamo", False)]
)
def test_a_tied_embedding_and_layers_that_are_applied_twice(exporter, training):
    torch.manual_seed(0)
    module, ids = with_distinct_weights(Shared()).train(training), torch.randint(11, (3, 4))
    model = export(module, ids, exporter)
    assert_gradients_match(module, model, [ids])
    trained = assert_trains(model, ids.numpy()).get_parameters().values()
    assert sum(x.size for x in trained) == sum(x.numel() for x in module.parameters())


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_layers_that_only_start_equal_are_not_joined(exporter):
    module = nn.Sequential(*(nn.Linear(36, 36, bias=False) for _ in range(2)))
    module[1].load_state_dict(module[0].state_dict())
    assert len(Trainer(export(module, torch.randn(3, 4, 36), exporter)).trainable) == 2


class SingleNumbers(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.gain = nn.Linear(1, 1), nn.Parameter(torch.ones(1))

    def forward(self, x):
        x = self.dense(self.dense(x).tanh()) * self.gain
        return x + (x @ self.gain).unsqueeze(-1).tanh()


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_weight_of_one_number_that_is_used_twice_stays_one(exporter):
    module, x = with_distinct_weights(SingleNumbers()), torch.randn(3, 4, 1)
    model = export(module, x, exporter)
    assert_gradients_match(module, model, [x])
    assert len(Trainer(model).trainable) == 3


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("slope", [0.25, 2**-0.5])
def test_single_numbers_that_only_start_equal_are_not_joined(exporter, slope):
    module = nn.Sequential(nn.PReLU(init=slope), nn.Linear(3, 3), nn.PReLU(init=slope))
    assert len(Trainer(export(module, torch.randn(2, 3), exporter)).trainable) == 4


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.RNN(3, 4, batch_first=True)

    def forward(self, x):
        return self.recurrent(x)[0]


def test_the_first_step_of_an_unrolled_rnn_has_the_bias_of_the_others():
    module, x = with_distinct_weights(Unrolled()), torch.randn(2, 5, 3)
    model = export(module, x, "dynamo", free=())
    assert_gradients_match(module, model, [x, torch.randn(3, 5, 3)])
    trained = Trainer(model).get_parameters().values()
    assert sum(x.size for x in trained) == sum(x.numel() for x in module.parameters())
