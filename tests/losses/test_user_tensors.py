"""What a loss of a user's own may write, against the same formula in torch."""

import numpy as np
import pytest
import torch

from ortdata import Trainer, layers
from tests.losses.test_sequence_losses import RNG, assert_matches
from tests.models import mlp

VALUES, LABELS = RNG.normal(size=(3, 4, 5)), np.array([3, 0, 2])
s_ = np.s_
KEYS = [
    *(s_[:, 1], s_[-1], s_[..., -2], s_[1:, ::2, None], s_[:, ::-1], s_[..., 3:0:-2], s_[:, -9:9]),
    *(s_[:, [2, 0, 2]], s_[[0, 2], :, [-1, 1]], s_[:, [[0], [3]], [1, 2]], s_[0, :, [1, 4]]),
    *(s_[None, ..., 0, 1], s_[:, np.array([True, False, True, True])], s_[VALUES[..., 0] > 0, 1:]),
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_indexing_is_numpys(key):
    places = np.arange(VALUES.size).reshape(VALUES.shape)[key]
    factors = RNG.normal(size=places.shape)

    def ours(p):
        assert p[key].shape == places.shape
        return p[key] * factors

    assert_matches(
        ours, lambda z: (z.flatten()[places.copy()] * torch.tensor(factors)).mean(), VALUES, None
    )


FORMULAS = {
    "T": lambda p, y: p[0].T @ p[1],
    "labels": lambda p, y: p[np.arange(3), y] ** 2,
    "mask": lambda p, y: p[(p > 1) | (p < 0)] ** 2,
    "rows": lambda p, y: p[y != 0][:, 0] ** 3,
    "axis": lambda p, y: p.reshape(3, -1).sum(axis=1) * p.ndim,
    "clip": lambda p, y: p[np.arange(len(p)), y].clip(-0.5, 0.5) * p.clip(None, 0.3)[:, 0],
    "unpacked": lambda p, y: (lambda a, b, c: a * b - c)(*p),
}


@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
def test_a_formula_means_what_it_does_in_torch(formula):
    def theirs(z):
        return formula(z, torch.tensor(LABELS)).mean()

    assert_matches(lambda p, y: formula(p, y[:, 0]), theirs, VALUES, LABELS)


def test_plain_numbers_take_the_type_that_an_operator_needs():
    def ours(p):
        return p.op("Gather", 0).max(axis=1) * [0.5, 1, 2, 4]

    assert_matches(
        ours, lambda z: (z[0].amax(1) * torch.tensor([0.5, 1, 2, 4])).mean(), VALUES, None
    )


def test_indexing_holds_once_the_number_of_rows_is_left_open():
    trainer = Trainer(mlp(), lambda p: (p[1:] - p[:-1]).sum() + p[::-1][0, 1] + p[-2, [0, 2]].sum())
    for rows in range(2, 9):
        p = trainer.predict(X := RNG.normal(size=(rows, 4)))
        wanted = np.diff(p, axis=0).sum() + p[-1, 1] + p[-2, [0, 2]].sum()
        assert trainer.step(X) == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("count", [len, lambda p: p.shape[0]])
def test_a_loss_may_count_its_rows_whatever_their_number(count):
    trainer = Trainer(mlp(), lambda p, y: p.transpose()[y[:, 0], np.arange(count(p))])
    for rows in range(2, 8):
        p, y = trainer.predict(X := RNG.normal(size=(rows, 4))), np.arange(rows) % 3
        assert trainer.step(X, y) == pytest.approx(p[range(rows), y].mean(), abs=1e-5)


@pytest.mark.parametrize("key", [s_[:, 3], s_[0, 0, 0], s_[:, [1.5]], s_[:, [True]]])
def test_a_bad_index_is_refused(key):
    with pytest.raises(IndexError):
        Trainer(mlp(), lambda p: p[key]).step(np.ones((2, 4)))


@pytest.mark.parametrize("key", [s_[:, 3], s_[:, [0, -4]], s_[:, -6::-1], s_[:, 4:0:-2]], ids=str)
def test_indexing_is_numpys_as_lengths_vary(key):
    model = layers.sequential([layers.Linear(2)], [None, 5], seed=0)
    trainer = Trainer(model, lambda p: p[:, 0] + p[key].sum())
    for steps in (7, 5, 4, 9):
        X = RNG.normal(size=(3, steps, 5))
        p = trainer.predict(X)
        assert trainer.gradients(X)[0] == pytest.approx(p[:, 0].mean() + p[key].sum(), abs=1e-4)
