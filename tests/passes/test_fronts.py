"""Keeping a frozen front's results changes none: against torch, and a fit that keeps nothing."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from ortdata import LoRA, OrtDataLoader, Trainer, callbacks, losses, optim
from ortdata._backends.native import row_cache
from ortdata._backends.native.front import FrontRunner
from ortdata._passes.compaction import rewriter
from ortdata._passes.fronts import cuts
from ortdata._step import signature
from ortdata.data import Dataset
from tests.exported.torch_oracle import export
from tests.models import assert_same_parameters
from tests.passes.sequence_models import CLASSES, Model, batch, exported

LOSS = losses.CrossEntropy(ignore_index=-100, axis=-1)
LAST, HEAD = ["blocks.2.*", "head.*"], ["head.*"]
ROWS = 20


@pytest.fixture(autouse=True)
def computed(monkeypatch):
    """What each run of a front gave for each row, now that small models count as large."""
    found, compute = [], FrontRunner._computed

    def counting(*arguments):
        found.extend(entries := compute(*arguments))
        return entries

    monkeypatch.setattr(FrontRunner, "_computed", counting)
    monkeypatch.setattr(cuts, "WORTH_KEEPING", 1)
    monkeypatch.setattr(rewriter, "WORTH_COMPACTING", 1)
    monkeypatch.setattr(signature, "MANY_NODES", 0)
    monkeypatch.setattr(signature, "MANY_WEIGHTS", 0)
    monkeypatch.setattr(row_cache, "_caches", type(row_cache._caches)())
    return found


def trainer_of(file, trainable=LAST, **options):
    options = {"kernels": "native", "threads": 1} | options
    return Trainer(file, LOSS, optim.SGD(0.02), trainable=trainable, seed=0, **options)


def texts(module, padding="right", steps=7, seed=0):
    """Rows that differ in their first two tokens, and in which some label counts."""
    X, labels = batch(ROWS, steps, padding, seed)
    X["ids"][:, :2] = np.transpose(np.divmod(np.arange(ROWS), 5))
    if padding != "left":
        X["mask"][:, :2] = 1
    labels[:, 1] = np.arange(ROWS) % CLASSES
    labels = np.where(X["mask"], labels, -100) if padding == "right" else labels
    return X, labels if module.ending == "tokens" else np.arange(ROWS) % CLASSES


def loader(*arrays):
    return OrtDataLoader(*arrays, batch_size=6, seed=0)


def kept_bytes():
    return sum(each.size for each in row_cache._caches)


def assert_as_if_nothing_were_kept(fit, monkeypatch):
    """To the bit where every row is a miss, and up to rounding where there is no cut."""
    kept = fit()
    monkeypatch.setattr(row_cache, "MEMORY_SHARE", 0)
    missing = fit()
    monkeypatch.setattr(cuts, "WORTH_KEEPING", 2**60)
    whole = fit()
    assert kept.history == missing.history
    assert_same_parameters(kept, missing)
    assert_same_parameters(kept, whole, 1e-5)
    for name, values in whole.history.items():
        assert kept.history[name] == pytest.approx(values, rel=1e-4)


def torch_step(module, trained, X, y):
    inputs = map(torch.tensor, X.values() if isinstance(X, dict) else [X])
    loss = functional.cross_entropy(module(*inputs).flatten(0, -2), torch.tensor(y).flatten())
    weights = [w for name, w in module.named_parameters() if name.startswith(trained)]
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.data -= 0.02 * gradient
    return loss.item()


@pytest.mark.parametrize(
    ("ending", "sight", "mixer", "padding", "trainable"),
    [
        ("mean", "all", None, "right", LAST),
        ("mean", "all", "torch's", "holes", HEAD),
        ("first", "all", None, "left", HEAD),
        ("max", "all", "conv", "right", LAST),
        ("unmasked", "all", None, "right", LAST),
        ("tokens", "causal", None, "right", LAST),
        ("tokens", "causal", None, "empty rows", HEAD),
        ("tokens", "window", None, "holes", LAST),
    ],
)
def test_each_row_is_computed_once(ending, sight, mixer, padding, trainable, computed, monkeypatch):
    module = Model(ending, sight, mixer).train(mixer == "torch's")
    file, data, counts = exported(module), texts(module, padding), []

    def fit():
        trainer = trainer_of(file, trainable)
        trainer.fit(loader(*data), 3)
        counts.append(len(computed))
        return trainer

    assert_as_if_nothing_were_kept(fit, monkeypatch)
    assert counts[0] >= ROWS
    # Under a window, whether every position is needed depends on the batch.
    assert counts[0] == ROWS or sight == "window"


@pytest.mark.parametrize(
    ("model", "options", "settings"),
    [
        ({}, {"recompute": True, "threads": 2}, {"accumulate": 2}),
        ({}, {"adapter": LoRA(2, targets=["blocks.2.*"], dropout=0.2), "trainable": None}, {}),
        ({"dropout": 0.3}, {}, {}),
        ({"mixer": "batch norm"}, {}, {"metrics": ["accuracy"]}),
    ],
)
def test_with_weights_validation_and_chance(model, options, settings, computed, monkeypatch):
    module = Model("tokens", "causal", **model).train()
    file, weights = exported(module), np.arange(ROWS) % 3.0

    def fit():
        trainer, validation = trainer_of(file, **options), loader(*texts(module, seed=1))
        trainer.fit(loader(*texts(module), weights), 3, validation=validation, **settings)
        return trainer

    assert_as_if_nothing_were_kept(fit, monkeypatch)
    assert computed


def test_validation_rows_are_kept_too(computed):
    module = Model("mean").eval()
    data, validation = loader(*texts(module)), loader(*texts(module, steps=8, seed=1))
    trainer_of(exported(module)).fit(data, 4, validation=validation)
    assert len(computed) == 2 * ROWS


def test_only_the_needed_positions_of_the_cut_are_kept(computed):
    X, y = texts(module := Model("mean").eval())
    trainer_of(exported(module)).fit([(X, y)], 2)
    assert [x.shape for (x,) in computed] == [(n, 16) for n in X["mask"].sum(1)]
    computed.clear()
    trainer_of(exported(module), HEAD).fit([(X, y)], 2)
    assert [x.shape for (x,) in computed] == [(1, 16)] * ROWS


@pytest.mark.parametrize(
    ("ending", "sight", "mixer", "trainable", "is_found"),
    [
        ("mean", "all", None, LAST, True),
        ("mean", "all", None, HEAD, True),
        ("first", "all", None, HEAD, True),
        ("tokens", "causal", None, LAST, True),
        ("mean", "all", "mean", LAST, False),
        ("mean", "all", "conv", LAST, False),
        ("unmasked", "all", None, HEAD, False),
    ],
)
def test_a_row_that_is_padded_to_another_length(
    ending, sight, mixer, trainable, is_found, computed
):
    module = Model(ending, sight, mixer).eval()
    trainer, (X, y) = trainer_of(exported(module), trainable), texts(module)
    trained = tuple(each.rstrip("*") for each in trainable)
    for extra in (0, 0, 3, 3, 1, 1, 0, 5):
        padded = {name: np.pad(x, [(0, 0), (0, extra)]) for name, x in X.items()}
        labels = y if y.ndim == 1 else np.pad(y, [(0, 0), (0, extra)], constant_values=-100)
        wanted = torch_step(module, trained, padded, labels)
        assert trainer.step(padded, labels) == pytest.approx(wanted, rel=1e-4)
    assert (len(computed) == 2 * ROWS) == is_found


def test_positions_that_depend_on_the_padded_length_are_told_apart(computed):
    class Stretched(Model):
        def forward(self, ids, mask):
            x = self.words(ids) + torch.arange(ids.shape[1])[:, None] / ids.shape[1] * torch.arange(
                16
            )
            for block in self.blocks:
                x = block(
                    functional.softplus(x), (1 - mask[:, None, None].float()) * -1e9, torch.zeros(4)
                )
            return self._ended(x, mask)

    X, y = texts(module := Stretched("mean").eval())
    trainer = trainer_of(exported(module))
    for extra in (0, 0, 0, 9):
        padded = {name: np.pad(x, [(0, 0), (0, extra)]) for name, x in X.items()}
        wanted = torch_step(module, ("blocks.2", "head"), padded, y)
        assert trainer.step(padded, y) == pytest.approx(wanted, rel=1e-5)
    assert len(computed) == 3 * ROWS


def test_a_dataset_whose_batches_have_their_own_lengths(computed, monkeypatch):
    X, y = texts(module := Model("mean").eval(), steps=40)
    file, counts = exported(module), []

    def trimmed(rows):
        X, y = rows
        return {name: x[:, : X["mask"].sum(1).max()] for name, x in X.items()}, y

    def fit():
        trainer = trainer_of(file)
        trainer.fit(Dataset.from_arrays((X, y)).shuffle(seed=0).batch(3).map(trimmed), 4)
        counts.append(len(computed))
        return trainer

    assert_as_if_nothing_were_kept(fit, monkeypatch)
    assert counts[0] == ROWS


def test_rows_labels_and_frozen_weights_that_change_are_torchs(computed):
    module = Model("tokens", "causal").eval()
    trainer, (X, y) = trainer_of(exported(module)), texts(module, "none")

    def misses():
        computed.clear()
        wanted = [torch_step(module, ("blocks.2", "head"), X, y) for _ in range(2)]
        assert trainer.fit([(X, y)], 2)["loss"] == pytest.approx(wanted, rel=1e-4)
        return len(computed)

    y[:2, 3:] = -100
    assert [misses(), misses()] == [ROWS, 0]
    X["ids"][3, 0] = 10
    assert misses() == 1
    y[:2, -1] = 2
    assert misses() == 2
    module.blocks[0].down.bias.data += torch.linspace(-1, 1, 16)
    trainer.set_parameters({"blocks.0.down.bias": module.blocks[0].down.bias.detach().numpy()})
    assert misses() == ROWS


def test_a_fit_resumes_to_the_bit_in_mid_epoch(tmp_path):
    class Interrupt(callbacks.Callback):
        def on_batch_end(self, run):
            if (run.epoch, run.batch) == (1, 2):
                raise KeyboardInterrupt

    module = Model("tokens", "causal").eval()
    file, data = exported(module), texts(module)
    whole, resumed = trainer_of(file), trainer_of(file)
    whole.fit(loader(*data), 3)
    saving = callbacks.Checkpoint(tmp_path, every_steps=1)
    with pytest.raises(KeyboardInterrupt):
        trainer_of(file).fit(loader(*data), 3, callbacks=[saving, Interrupt()])
    resumed.fit(loader(*data), 3, callbacks=[saving])
    assert resumed.history == whole.history
    assert_same_parameters(resumed, whole)


def test_a_share_of_memory_that_runs_out(computed, monkeypatch):
    module = Model("mean").eval()
    file, data, counts = exported(module), texts(module), []
    monkeypatch.setattr(row_cache, "memory_bytes", lambda: 8 * 6000)

    def fit():
        trainer = trainer_of(file)
        trainer.fit(loader(*data), 3)
        counts.append((len(computed), kept_bytes()))
        return trainer

    assert_as_if_nothing_were_kept(fit, monkeypatch)
    assert ROWS < counts[0][0] < 3 * ROWS
    assert 5000 < counts[0][1] <= 6000


def test_nothing_is_kept_of_rows_that_do_not_come_again():
    class Sizes(callbacks.Callback):
        def on_epoch_end(self, run):
            sizes.append(kept_bytes())

    class Augmented:
        def __iter__(self):
            yield texts(module, "none", seed=len(sizes))

    module, sizes = Model("mean").eval(), []
    trainer = trainer_of(exported(module))
    trainer.fit(Augmented(), callbacks=[Sizes()])
    trainer.fit(Augmented(), 5, callbacks=[Sizes()])
    assert [size > 0 for size in sizes] == [False, True, True, False, False, False]


class Convolutional(nn.Module):
    """With sizes at which Winograd's kernel pays for six images, but not for two.

    Its head reads two of the frozen layers.
    """

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, 1, 1))
        self.body = nn.Sequential(nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, 1, 1))
        self.head = nn.Conv2d(64, CLASSES, 1)

    def forward(self, images):
        low = self.stem(images)
        return self.head(torch.cat([low, self.body(low)], 1)).mean((2, 3))


@pytest.mark.parametrize(("is_training", "tensors"), [(False, 2), (True, 1)])
def test_images_up_to_a_batch_norm_that_trains(is_training, tensors, computed, monkeypatch):
    module = Convolutional().train(is_training)
    X, y = torch.randn(ROWS, 3, 16, 16).numpy(), np.arange(ROWS) % CLASSES
    file = export(module, torch.tensor(X), "torchscript", fold=False)
    trainer = trainer_of(file, HEAD)
    for rows in (slice(6), slice(6), slice(4, 9), slice(2, 7)):
        wanted = torch_step(module, "head", X[rows], y[rows])
        assert trainer.step(X[rows], y[rows]) == pytest.approx(wanted, rel=1e-4)
    assert len(computed) == 6 + 6 + 3 + 1
    assert sum(x.size for x in computed[0]) == tensors * 32 * 8 * 8

    def fit():
        trainer = trainer_of(file, HEAD)
        trainer.fit(loader(X, y), 3)
        return trainer

    assert_as_if_nothing_were_kept(fit, monkeypatch)
