"""Embeddings whose gradients are a few rows, against PyTorch's dense optimizers."""

import io

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import ortdata._backends.native.backend as native
from ortdata import DivergenceError, Trainer, losses, optim
from ortdata._backends.native import sparse_gradients
from tests.kernels.running import kernels_in

WORDS = 2000


class Bag(nn.Module):
    """The mean of some words' rows. Word 0 is padding."""

    def __init__(self, width=37, kind="plain", sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.kind = nn.Embedding(WORDS, width, sparse=sparse), kind
        self.head = nn.Linear(width, 3)

    def forward(self, ids):
        x = (self.words(ids) * (ids > 0).unsqueeze(-1)).mean(1)
        if self.kind == "twice":
            x = x + self.words(WORDS - 1 - ids[:, 0]) * self.words(ids[:, 1])
        return x @ self.words.weight.T if self.kind == "tied" else self.head(x.tanh())


def exported(module):
    file, axes = io.BytesIO(), {"ids": {0: "rows", 1: "steps"}}
    example = (torch.ones(2, 3, dtype=torch.int64),)
    torch.onnx.export(
        module,
        example,
        file,
        input_names=["ids"],
        dynamic_axes=axes,
        dynamo=False,
        do_constant_folding=False,
    )
    return onnx.load_from_string(file.getvalue())


def batches(count=6, rows=5):
    """Some words repeat within a batch and across them, and the last row is among them."""
    rng = np.random.default_rng(0)
    words = np.append(rng.integers(1, WORDS - 1, 40), WORDS - 1)
    return [(rng.choice(words, (rows, 4)), rng.integers(0, 3, rows)) for _ in range(count)]


def torch_steps(module, optimizers, data, clip=None, penalty=0.0):
    for X, y in data:
        module.zero_grad()
        loss = functional.cross_entropy(module(torch.tensor(X)), torch.tensor(y))
        (loss + penalty * module.words.weight.square().sum() if penalty else loss).backward()
        if clip:
            nn.utils.clip_grad_norm_(module.parameters(), clip)
        for each in optimizers:
            each.step()


def assert_as(module, trainer):
    found = trainer.get_parameters()
    for name, wanted in module.named_parameters():
        if wanted.grad is not None:
            np.testing.assert_allclose(found[name], wanted.detach(), atol=2e-5, err_msg=name)


@pytest.fixture
def kernels(monkeypatch):
    """Those of every program that is compiled, now that a small table counts as large."""
    monkeypatch.setattr(sparse_gradients, "LARGE_TABLE", 2**16)
    found, serialize = set(), native.serialize

    def spy(*args, **settings):
        written = serialize(*args, **settings)
        found.update(kernels_in(written.model))
        return written

    monkeypatch.setattr(native, "serialize", spy)
    return found


DENSE = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("SGD", {"weight_decay": 0.1}),
    ("Adam", {"eps": 1e-4}),
    ("Adam", {"eps": 1e-4, "weight_decay": 0.1}),
    ("AdamW", {"eps": 1e-4, "weight_decay": 0.1}),
    ("RMSprop", {"eps": 1e-3, "centered": True, "momentum": 0.5}),
    ("Adagrad", {"initial_accumulator_value": 0.1}),
]


@pytest.mark.parametrize(("name", "settings"), DENSE)
@pytest.mark.parametrize(("width", "threads"), [(37, 1), (700, 3)])
def test_each_optimizer_gives_the_dense_result(name, settings, width, threads, kernels):
    module, optimizer = Bag(width), getattr(optim, name)(0.01, **settings)
    trainer = Trainer(
        exported(module), "cross_entropy", optimizer=optimizer, kernels="native", threads=threads
    )
    for batch in batches(4):
        trainer.step(*batch)
    theirs = getattr(torch.optim, name)(module.parameters(), 0.01, **settings)
    torch_steps(module, [theirs], batches(4))
    assert_as(module, trainer)
    assert "row_sums" in kernels
    assert "gather_gradient" not in kernels


@pytest.mark.parametrize("kind", ["plain", "twice", "tied"])
@pytest.mark.parametrize(("clip", "penalty"), [(None, 0), (0.05, 0), (None, 0.01), (0.05, 0.01)])
def test_clipping_penalties_and_shared_tables(kind, clip, penalty, kernels):
    module, optimizer = Bag(kind=kind), optim.AdamW(0.01, eps=1e-3)
    trainer = Trainer(
        exported(module),
        "cross_entropy",
        optimizer=optim.ClipByGlobalNorm(optimizer, clip) if clip else optimizer,
        penalty=losses.L2(penalty, parameters=["words.weight"]),
        kernels="native",
    )
    data = [*batches(3), *batches(1, rows=WORDS)]
    for batch in data:
        trainer.step(*batch)
    torch_steps(
        module, [torch.optim.AdamW(module.parameters(), 0.01, eps=1e-3)], data, clip, penalty
    )
    assert_as(module, trainer)
    if kind != "tied" and not (clip and penalty):
        assert "gather_gradient" not in kernels


def test_an_update_that_would_not_be_finite_is_refused_for_unused_rows_too(kernels):
    trainer = Trainer(
        exported(Bag()), "cross_entropy", optimizer=optim.Adam(eps=0), kernels="native"
    )
    before = trainer.get_parameters()
    with pytest.raises(DivergenceError):
        trainer.step(*batches()[0])
    np.testing.assert_equal(trainer.get_parameters(), before)
    assert "row_sums" in kernels


def test_adamw_resumes_to_the_bit(tmp_path):
    """A resumed run knows no bounds, and finds the idle rows anew."""
    first = Trainer(exported(Bag(300)), "cross_entropy", optim.AdamW(), kernels="native")
    first.fit(batches()[:3])
    first.save(tmp_path / "run.ckpt")
    second = Trainer.load(tmp_path / "run.ckpt")
    for trainer in (first, second):
        trainer.fit(batches()[3:])
    np.testing.assert_equal(second.get_parameters(), first.get_parameters())


def test_an_index_out_of_range_is_refused():
    trainer = Trainer(exported(Bag(300)), "cross_entropy", kernels="native")
    with pytest.raises(ValueError, match=str(WORDS)):
        trainer.step(np.full((2, 4), WORDS), [0, 1])
