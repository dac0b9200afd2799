import json
import pickle

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import torch
from torch.nn import functional

from ortdata import OrtDataLoader, Trainer, losses, optim
from ortdata.data import Dataset
from tests.models import assert_same_parameters, blobs, parse

X, LABELS = blobs(24)
LABELS[:7] = -100
Y = {"size": X.sum(axis=1), "kind": LABELS}
RNG = np.random.RandomState(0)
WEIGHTS = {name: RNG.normal(size=(4, n)).astype("f4") for name, n in [("w", 4), ("a", 3), ("b", 1)]}
MODEL = parse(
    """m (float[n, 4] X) => (float[n, 4] code, float[n, 3] kind, float[n, 1] size) {
        p = MatMul(X, w) code = Tanh(p) kind = MatMul(code, a) size = MatMul(code, b) }""",
    **WEIGHTS,
)
LOSS = {"kind": losses.CrossEntropy(ignore_index=-100), "size": ("absolute_error", 0.25)}


def test_the_loss_is_the_weighted_sum():
    w, a, b = leaves = [torch.tensor(x, requires_grad=True) for x in WEIGHTS.values()]
    code = (torch.tensor(X) @ w).tanh()
    wanted = functional.cross_entropy(code @ a, torch.tensor(LABELS)) + 2 * code.square().mean()
    (
        wanted := wanted + 0.25 * functional.l1_loss(code @ b, torch.tensor(Y["size"])[:, None])
    ).backward()
    trainer = Trainer(MODEL, LOSS | {"code": (lambda code: code**2, 2)})
    loss, grads = trainer.gradients(X, Y)
    assert loss == pytest.approx(wanted.item())
    assert trainer.evaluate(OrtDataLoader(X, Y, batch_size=5)) == pytest.approx(loss)
    for found, leaf in zip(grads.values(), leaves, strict=True):
        np.testing.assert_allclose(found, leaf.grad, atol=1e-6)
    assert trainer.predict(X).shape == (24, 3)


def test_loaders_and_datasets_carry_a_dict_of_targets(device):
    def fitted(data):
        (trainer := Trainer(MODEL, LOSS, device=device)).fit(data, 2)
        return trainer

    cuts = [slice(0, 12), slice(12, 24)]
    wanted = fitted([(X[cut], {name: y[cut] for name, y in Y.items()}) for cut in cuts])
    loader = pickle.loads(pickle.dumps(OrtDataLoader(X, Y, batch_size=12, random_iter=False)))
    assert list(next(iter(loader))[1]) == list(loader.y_ort) == ["size", "kind"]
    dataset = Dataset.from_arrays((X, Y)).batch(12)
    for data in (loader, dataset):
        assert_same_parameters(fitted(data), wanted, 1e-6)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("weights", [None, np.linspace(0.5, 3, 24)])
def test_accumulated_batches_count_each_terms_own_labels(device, weights, recompute):
    y = Y | {"code": np.where(np.arange(24) % 5 < 2, -1, np.arange(24) % 4)}
    loss = LOSS | {"code": (losses.CrossEntropy(ignore_index=-1), 2)}
    options = {"device": device, "tf32": False, "recompute": recompute}
    whole, parts = (Trainer(MODEL, loss, optim.SGD(0.1), **options) for _ in range(2))
    # The first step has no label for "kind", and the second few in its first batch.
    for accumulated, size, trainer in [(1, 6, whole), (2, 3, parts)]:
        loader = OrtDataLoader(X, y, weights, size, random_iter=False)
        trainer.fit(loader, accumulate=accumulated)
    assert parts.history["loss"] == pytest.approx(whole.history["loss"])
    assert_same_parameters(parts, whole, 1e-6)


def test_it_resumes_and_exports(tmp_path):
    trainer = Trainer(MODEL, LOSS, optim.SGD(0.1))
    trainer.save(tmp_path / "a.ckpt")
    trainer.export_step(tmp_path)
    protocol = json.loads((tmp_path / "step.json").read_text())
    feed = {protocol["target"]["kind"]: LABELS, protocol["target"]["size"]: Y["size"][:, None]}
    feed |= {"X": X, **safetensors.numpy.load_file(tmp_path / "state.safetensors")}
    (loss,) = onnxruntime.InferenceSession(tmp_path / "step.onnx").run([protocol["loss"]], feed)
    assert Trainer.load(tmp_path / "a.ckpt").step(X, Y) == trainer.step(X, Y) == pytest.approx(loss)


def test_metrics_name_their_output():
    scores = Trainer(MODEL, LOSS).score((X, Y), {"kind": ["accuracy"], "size": "r2"})
    assert list(scores) == ["kind_accuracy", "size_r2"]
    right = Trainer(MODEL, LOSS).predict(X).argmax(axis=1) == LABELS
    assert scores["kind_accuracy"] == pytest.approx(right[7:].mean())


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        (
            LOSS,
            LABELS,
            "y is one array, but must be a dict with an array for each of 'kind', 'size'",
        ),
        (LOSS, {"kind": LABELS}, "y has 'kind', but must be"),
        (LOSS, Y | {"code": X}, "y has 'size', 'kind', 'code'"),
        (LOSS, Y | {"kind": LABELS + 1}, r"y\['kind'\] holds -99 in row 0"),
        (lambda code: code, LABELS, "takes no target"),
        ({"other": "huber"}, Y, "no floating-point output 'other'"),
        ({"size": ("huber", -1)}, Y, "weight of the loss of 'size' is -1"),
    ],
)
def test_what_does_not_fit_is_named(loss, y, message):
    with pytest.raises(ValueError, match=message):
        Trainer(MODEL, loss).step(X, y)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("weights", [None, np.linspace(0.5, 3, 24)])
def test_an_epochs_loss_counts_each_terms_own_labels(device, accumulate, weights):
    w, a, b = map(torch.tensor, WEIGHTS.values())
    code, shares = (torch.tensor(X) @ w).tanh(), np.ones(24) if weights is None else weights
    kinds = functional.cross_entropy(code @ a, torch.tensor(LABELS), reduction="none")
    wanted = np.average(kinds, weights=shares * (LABELS != -100))
    wanted += 0.25 * np.average(abs((code @ b).numpy().ravel() - Y["size"]), weights=shares)
    penalty = losses.L2(0.01, ["a"])
    trainer = Trainer(MODEL, LOSS, optim.SGD(0.0), penalty=penalty, device=device, tf32=False)
    rows = OrtDataLoader(X, Y, weights, batch_size=5, random_iter=False)
    history = trainer.fit(rows, validation=rows, accumulate=accumulate)
    assert history["val_loss"] == pytest.approx([wanted], rel=1e-5)
    assert history["loss"] == pytest.approx([wanted + 0.01 * a.square().sum().item()], rel=1e-5)


def test_a_batch_in_which_no_term_counts_a_label_makes_no_update():
    loss = dict.fromkeys(["kind", "code"], LOSS["kind"])
    trainer, labels = Trainer(MODEL, loss), dict.fromkeys(loss, LABELS)
    trainer.fit(OrtDataLoader(X, labels, batch_size=6, random_iter=False))
    assert trainer.steps == 3
