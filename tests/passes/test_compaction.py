"""Leaving out positions changes no result: against torch, and the same step with none left out."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from ortdata import LoRA, OrtDataLoader, Trainer, losses, optim
from ortdata._passes.compaction import packing, rewriter
from tests.models import assert_same_parameters
from tests.passes.sequence_models import CLASSES, Model, batch, exported

PADDINGS = ["right", "left", "holes", "empty rows", "none"]
LOSS = losses.CrossEntropy(ignore_index=-100, axis=-1)


@pytest.fixture(autouse=True)
def packings(monkeypatch):
    """Every packing that is built, now that models of any size are compacted."""
    built, build = [], packing.Packing.of
    monkeypatch.setattr(rewriter, "WORTH_COMPACTING", 1)
    monkeypatch.setattr(packing.Packing, "of", lambda *a: built.append(build(*a)) or built[-1])
    return built


def labelled(module, rows, steps, padding, seed=0):
    X, labels = batch(rows, steps, padding, seed)
    by_ending = {"tokens": labels, "shifted": labels[:, :-1]}
    return X, by_ending.get(module.ending, X["ids"][:, 0] % CLASSES)


def assert_as_torch(module, trainer, X, y):
    module.zero_grad()
    logits = module(*map(torch.tensor, X.values()))
    wanted = functional.cross_entropy(logits.flatten(0, -2), torch.tensor(y).flatten())
    wanted.backward()
    loss, gradients = trainer.gradients(X, y)
    assert loss == pytest.approx(wanted.item(), rel=1e-4)
    parameters = dict(module.named_parameters())
    for name in ["words.weight", "head.bias", "blocks.0.qkv.bias", "blocks.2.down.bias"]:
        np.testing.assert_allclose(gradients[name], parameters[name].grad, atol=2e-5, err_msg=name)
    return logits.detach()


@pytest.mark.parametrize(
    ("ending", "sight", "mixer"),
    [
        *((ending, "all", None) for ending in ["mean", "max", "first", "tokens"]),
        *((ending, "causal", None) for ending in ["tokens", "shifted", "last", "mean"]),
        ("tokens", "window", None),
        *(("mean", "all", mixer) for mixer in ["conv", "mean", "torch's", "learned bias"]),
        *(("tokens", "causal", mixer) for mixer in ["conv", "mean", "cross", "learned bias"]),
    ],
)
def test_gradients_scores_and_predictions_are_torchs(ending, sight, mixer, packings):
    module = Model(ending, sight, mixer).train(mixer == "torch's")
    trainer = Trainer(exported(module), LOSS, kernels="native", threads=1)
    for seed, padding in enumerate(PADDINGS):
        X, y = labelled(module, 6, 7, padding, seed)
        logits = assert_as_torch(module, trainer, X, y)
        wanted = functional.cross_entropy(logits.flatten(0, -2), torch.tensor(y).flatten())
        assert trainer.evaluate((X, y)) == pytest.approx(wanted.item(), rel=1e-4)
        np.testing.assert_allclose(trainer.predict(X), logits, atol=1e-4)
    assert any(each.rows.size == X["ids"].size for each in packings)


@pytest.mark.stock_only
@pytest.mark.parametrize(("ending", "sight"), [("mean", "all"), ("tokens", "causal")])
def test_a_file_from_dynamo(ending, sight, packings):
    module = Model(ending, sight).eval()
    trainer = Trainer(exported(module, dynamo=True), LOSS, kernels="native", threads=1)
    for padding in PADDINGS:
        assert_as_torch(module, trainer, *labelled(module, 6, 7, padding))
    assert packings


@pytest.mark.parametrize(("ending", "sight"), [("first", "all"), ("tokens", "causal")])
def test_batches_of_any_shape(ending, sight):
    module = Model(ending, sight).eval()
    trainer = Trainer(exported(module), LOSS, kernels="native", threads=1)
    for seed, shape in enumerate([(1, 5), (4, 4), (3, 1), (2, 9), (5, 2), (1, 1), (6, 8)]):
        assert_as_torch(module, trainer, *labelled(module, *shape, PADDINGS[seed % 5], seed))


def test_a_mean_over_padding_too_needs_every_position(packings):
    module = Model("unmasked").eval()
    trainer = Trainer(exported(module), "cross_entropy", kernels="native", threads=1)
    assert_as_torch(module, trainer, *labelled(module, 6, 7, "right"))
    assert not packings


@pytest.mark.parametrize(
    ("model", "options", "accumulate"),
    [
        ({"dropout": 0.3}, {}, 1),
        ({"mixer": "batch norm"}, {}, 1),
        ({"lowest": -1e4}, {"recompute": True}, 2),
        ({"dropout": 0.3}, {"adapter": LoRA(2), "recompute": True}, 1),
    ],
)
def test_a_fit_is_that_of_the_dense_step(model, options, accumulate, packings):
    module = Model("tokens", "causal", **model).train()
    file, (X, y) = exported(module), batch(24, 7, "holes")
    weights = np.arange(24.0) % 3

    def fitted(kernels):
        trainer = Trainer(file, LOSS, optim.SGD(0.01), seed=0, kernels=kernels, **options)
        trainer.fit(OrtDataLoader(X, y, weights, batch_size=5, seed=0), 2, accumulate=accumulate)
        return trainer

    compacted, dense = fitted("native"), fitted("standard")
    assert packings
    assert compacted.history["loss"] == pytest.approx(dense.history["loss"], rel=1e-4)
    assert_same_parameters(compacted, dense, 1e-5)


def test_only_counted_tokens_their_past_and_one_copy_of_a_shared_start_are_computed(packings):
    from ortdata._backends import serialize
    from ortdata._runtime import Session

    ids = np.array([[1, 2, 3, 4, 5], [1, 2, 3, 6, 7], [1, 8, 3, 4, 5]])
    labels = np.full_like(ids, -100)
    labels[0, 3], labels[1, 4], labels[2, 2] = 1, 2, 3
    X = {"ids": ids, "mask": np.ones_like(ids)}
    Trainer(exported(Model("tokens", "causal").eval()), LOSS, kernels="native").step(X, labels)
    model = serialize({f"index{at}": each.index for at, each in enumerate(packings)}).model
    feeds = X | {"ortdata:target": labels}
    given = {port.name: feeds[port.name] for port in model.graph.input}
    found = sorted(x.tolist() for x in Session(model.SerializeToString(), threads=1).run(given))
    keys, computed = [0, 1, 2, 3, 5, 6, 7, 8, 9, 10, 11, 12], [0, 1, 2, 3, 8, 9, 11, 12]
    assert found == [keys, computed, [3, 9, 12]]
