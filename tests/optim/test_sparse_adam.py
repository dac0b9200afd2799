"""SparseAdam, against PyTorch's."""

import pickle

import numpy as np
import pytest
import torch

from ortdata import Trainer, layers, optim
from ortdata._backends.native import sparse_gradients
from ortdata._passes.compaction import rewriter
from tests.kernels.test_sparse_gradients import (
    Bag,
    assert_as,
    batches,
    exported,
    kernels,  # noqa: F401
    torch_steps,
)
from tests.passes import sequence_models
from tests.training.test_exported_step import Client


def sparse_adam(module, **settings):
    groups = optim.Groups({"words.weight": optim.SparseAdam(0.01, eps=1e-4), "*": optim.SGD(0.1)})
    return Trainer(exported(module), "cross_entropy", optimizer=groups, **settings)


def torch_sparse_adam(module, data):
    table = torch.optim.SparseAdam(list(module.words.parameters()), 0.01, eps=1e-4)
    torch_steps(module, [table, torch.optim.SGD(module.head.parameters(), 0.1)], data)


@pytest.mark.parametrize("choice", ["native", "standard"])
@pytest.mark.parametrize(("width", "kind"), [(2, "plain"), (37, "twice"), (700, "plain")])
def test_sparse_adam_is_torchs(choice, width, kind, kernels):  # noqa: F811
    module = Bag(width, kind, sparse=True)
    trainer = sparse_adam(module, kernels=choice)
    for batch in batches():
        trainer.step(*batch)
    torch_sparse_adam(module, batches())
    assert_as(module, trainer)
    assert width == 2 or "gather_gradient" not in kernels


@pytest.mark.parametrize("choice", ["native", "standard"])
def test_sparse_adam_leaves_a_row_that_has_no_gradient(choice):
    """The word is used in the first batch, and then only in a row of no weight."""
    trainer = sparse_adam(Bag(), kernels=choice)
    X, y = np.array([[5, 6], [7, 8]]), np.array([0, 1])
    trainer.step(X, y)
    before = trainer.get_parameters()["words.weight"]
    trainer.step(X, y, sample_weight=[0.0, 1.0])
    moved = (trainer.get_parameters()["words.weight"] != before).any(1)
    assert np.flatnonzero(moved).tolist() == [7, 8]


def test_sparse_adam_on_a_table_of_one_column(monkeypatch):
    monkeypatch.setattr(sparse_gradients, "LARGE_TABLE", 1)
    module = Bag(1, sparse=True)
    trainer = sparse_adam(module, kernels="native")
    trainer.fit(batches())
    torch_sparse_adam(module, batches())
    assert_as(module, trainer)


def test_sparse_adam_with_accumulation():
    module = Bag(sparse=True)
    trainer = sparse_adam(module)
    halves = [(X[at : at + 3], y[at : at + 3]) for X, y in batches(rows=6) for at in (0, 3)]
    trainer.fit(halves, accumulate=2)
    torch_sparse_adam(module, batches(rows=6))
    assert_as(module, trainer)


def test_sparse_adam_resumes_to_the_bit(tmp_path):
    first = sparse_adam(Bag(300))
    for batch in batches()[:3]:
        first.step(*batch)
    first.save(tmp_path / "run.ckpt")
    second = Trainer.load(tmp_path / "run.ckpt")
    third = pickle.loads(pickle.dumps(first))
    for trainer in (first, second, third):
        for batch in batches()[3:]:
            trainer.step(*batch)
        np.testing.assert_equal(trainer.get_parameters(), first.get_parameters())


def test_sparse_adam_takes_no_decay_and_needs_an_eps():
    with pytest.raises(TypeError, match="weight_decay"):
        optim.SparseAdam(weight_decay=0.1)
    with pytest.raises(ValueError, match="eps"):
        optim.SparseAdam(eps=0)


def test_sparse_adam_in_an_exported_step(tmp_path):
    module = Bag(sparse=True)
    trainer = sparse_adam(module)
    trainer.step(*batches()[0])
    trainer.export_step(tmp_path)
    client = Client(tmp_path)
    for batch in batches()[1:]:
        client.step(*batch)
    trainer.load_state(client.state)
    torch_sparse_adam(module, batches())
    assert_as(module, trainer)


@pytest.mark.parametrize("choice", ["native", "standard"])
def test_with_every_row_used_and_clipping_it_is_adam_but_for_eps(choice):
    X, y = np.random.default_rng(0).normal(size=(9, 5)), np.arange(9) % 3
    trainers = [
        Trainer(
            layers.sequential([layers.Linear(4), layers.Tanh(), layers.Linear(3)], 5, seed=0),
            "cross_entropy",
            optim.ClipByGlobalNorm(kind(0.01, eps=1e-12), 0.1),
            kernels=choice,
        )
        for kind in (optim.SparseAdam, optim.Adam)
    ]
    sparse, dense = ([trainer.step(X, y) for _ in range(5)] for trainer in trainers)
    assert sparse == pytest.approx(dense, rel=1e-5)


def test_the_same_rows_move_with_and_without_compaction(monkeypatch):
    """Word 1 is a real token at first, and then only stands where the mask hides it."""
    model, found = sequence_models.exported(sequence_models.Model("mean", "all").eval()), []
    for worth in (1, 2**90):
        monkeypatch.setattr(rewriter, "WORTH_COMPACTING", worth)
        trainer = Trainer(model, "cross_entropy", optim.SparseAdam(), kernels="native")
        X, _ = sequence_models.batch(6, 7, "right", 0)
        ids, mask = X.values()
        trainer.step(X | {"ids": ids * 0 + 1}, np.arange(6) % 2)
        before = trainer.get_parameters()["words.weight"]
        trainer.step(X | {"ids": np.where(mask, 2 + ids % 3, 1)}, np.arange(6) % 2)
        found.append(np.flatnonzero((trainer.get_parameters()["words.weight"] != before).any(1)))
    assert [each.tolist() for each in found] == [[2, 3, 4]] * 2
