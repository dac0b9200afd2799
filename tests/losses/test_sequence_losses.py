"""Padding, CTC, and the losses between representations, against torch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from ortdata import DivergenceError, OrtDataLoader, Trainer, layers, losses, optim
from tests.models import assert_same_parameters, parse

RNG = np.random.RandomState(0)


def assert_matches(loss, theirs, values, y, weight=None, ending="Identity"):
    """The model gives its one weight, so the gradient is the loss's own."""
    shape = ", ".join(["n", *map(str, values.shape[1:])])
    body = f"z = Add(X, w) out = {ending}(z)"
    model = parse(f"m (double[{shape}] X) => (double[{shape}] out) {{ {body} }}", w=values)
    found, grads = Trainer(model, loss).gradients(np.zeros_like(values), y, weight)
    (wanted := theirs(leaf := torch.tensor(values, requires_grad=True))).backward()
    assert found == pytest.approx(wanted.item(), rel=1e-9)
    np.testing.assert_allclose(grads["w"], leaf.grad, atol=1e-9)


def padded(rows, steps, classes=4, padding=-100):
    labels = RNG.randint(1, classes, (rows, steps), dtype=np.int64)
    labels[np.arange(steps) >= RNG.randint(0, steps + 1, (rows, 1), dtype=np.int64)] = padding
    return labels


@pytest.mark.parametrize("ignored", [-100, 0, 255])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_ignore_index_is_torchs(ignored, smoothing):
    y, options = (
        padded(6, 5, padding=ignored),
        {"ignore_index": ignored, "label_smoothing": smoothing},
    )
    assert_matches(
        losses.CrossEntropy(**options),
        lambda z: functional.cross_entropy(z.mT, torch.tensor(y), **options),
        RNG.normal(size=(6, 5, 4)),
        y,
    )


def test_a_sample_weight_weighs_each_token_of_its_row():
    y, weight = padded(6, 5), RNG.uniform(size=6)

    def theirs(z):
        each = functional.cross_entropy(z.mT, torch.tensor(y), reduction="none")
        return (each * torch.tensor(weight)[:, None]).sum() / ((y != -100) * weight[:, None]).sum()

    assert_matches(
        losses.CrossEntropy(ignore_index=-100), theirs, RNG.normal(size=(6, 5, 4)), y, weight
    )


def tagger(rate=0.5, **options):
    model = layers.sequential([layers.Embedding(9, 3), layers.Linear(4)], [None], seed=0)
    return Trainer(
        model, losses.CrossEntropy(ignore_index=-100), optim.SGD(rate), tf32=False, **options
    )


def test_the_mean_is_over_tokens_however_they_are_padded_and_batched(device):
    X, y = RNG.randint(9, size=(12, 5), dtype=np.int64), padded(12, 5)
    y[4:6] = -100
    whole, parts = tagger(device=device), tagger(device=device)
    wanted = whole.step(X, y)
    more = np.pad(X, [(0, 0), (0, 7)]), np.pad(y, [(0, 0), (0, 7)], constant_values=-100)
    pairs = OrtDataLoader(X, y, batch_size=2, random_iter=False)
    assert parts.evaluate(more) == pytest.approx(wanted) == parts.evaluate(pairs)
    assert tagger(0, device=device).fit(pairs)["loss"] == pytest.approx([wanted])
    assert parts.fit(pairs, accumulate=6)["loss"] == pytest.approx([wanted])
    assert_same_parameters(whole, parts, 1e-6)
    whole.step(X[4:6], y[4:6])
    assert whole.steps == 1


def test_padding_needs_ignore_index_and_other_labels_are_still_checked():
    model = layers.sequential([layers.Linear(3)], 1)
    with pytest.raises(ValueError, match="ignore_index=-100"):
        Trainer(model, "cross_entropy").step([[1.0]], [-100])
    with pytest.raises(ValueError, match="holds -1 in row 0"):
        tagger().step([[1, 2]], [[-100, -1]])


def torch_ctc(z, y, blank):
    lengths = torch.tensor((y != -100).sum(1)), torch.full((len(y),), z.shape[1])
    labels = torch.tensor(y).clamp(min=0)
    return functional.ctc_loss(z.log_softmax(2).transpose(0, 1), labels, *lengths[::-1], blank)


@settings(max_examples=8)
@given(
    st.integers(1, 4), st.integers(1, 4), st.booleans(), st.sampled_from(["Identity", "LogSoftmax"])
)
def test_ctc_is_torchs(rows, longest, blank_is_last, ending):
    y, blank = padded(rows, longest, 3), 3 * blank_is_last
    y = np.where(y > 0, y - blank_is_last, y)
    values = RNG.normal(size=(rows, 2 * longest, 4)) * 3
    assert_matches(losses.CTC(blank), lambda z: torch_ctc(z, y, blank), values, y, ending=ending)


def test_ctc_takes_any_lengths_and_names_what_is_wrong():
    trainer = Trainer(layers.sequential([layers.Linear(4)], [None, 2], seed=0), "ctc")
    for steps, longest in [(6, 2), (9, 4), (200, 30)]:
        X, y = RNG.normal(size=(3, steps, 2)), padded(3, longest)
        wanted = torch_ctc(torch.tensor(trainer.predict(X)), y, 0).item()
        assert trainer.step(X, y) == pytest.approx(wanted, rel=1e-5)
    for labels, message in [
        ([1, 0], "the blank"),
        ([-100, 1], "after padding"),
        ([4, 1], "0 to 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer.step(X[:1], [labels])
    with pytest.raises(DivergenceError, match="more labels, and repeats, than it has steps"):
        trainer.step(X[:1, :2], [[1, 1]])


def ranked(anchors, candidates):
    scores = functional.normalize(anchors) @ functional.normalize(candidates).T
    return functional.cross_entropy(scores / 0.3, torch.arange(len(anchors)))


def test_info_nce_takes_its_pairs_in_three_ways():
    loss, (rows, partners) = losses.InfoNCE(0.3), RNG.normal(size=(2, 6, 4))
    assert_matches(loss, lambda z: ranked(z, torch.tensor(partners)), rows, partners)
    assert_matches(loss, lambda z: ranked(z[::2], z[1::2]), rows, None)
    triplets = RNG.normal(size=(5, 3, 4))
    assert_matches(loss, lambda z: ranked(z[:, 0], torch.cat([z[:, 1], z[:, 2]])), triplets, None)
    trainer = Trainer(layers.sequential([layers.Linear(3)], 4), loss)
    for count in range(2, 16, 2):
        X = RNG.normal(size=(count, 4))
        z = torch.tensor(trainer.predict(X))
        assert trainer.step(X) == pytest.approx(ranked(z[::2], z[1::2]).item(), abs=1e-5)
    with pytest.raises(ValueError, match="even number of rows"):
        Trainer(layers.sequential([layers.Linear(3)], 4), loss).step(rows[:5])


@pytest.mark.parametrize("ending", ["Identity", "Softmax"])
def test_kl_divergence_is_torchs_times_the_squared_temperature(ending):
    student, teacher = RNG.normal(size=(2, 5, 3, 4))

    def theirs(z):
        found, wanted = ((x / 2).log_softmax(-1).flatten(0, 1) for x in (z, torch.tensor(teacher)))
        return functional.kl_div(found, wanted, reduction="batchmean", log_target=True) * 4

    assert_matches(losses.KLDivergence(2), theirs, student, teacher, ending=ending)


@pytest.mark.parametrize("never", [-np.inf, np.finfo(np.float32).min])
def test_a_teacher_may_rule_classes_out(never):
    X, teacher = RNG.normal(size=(2, 3)), np.float32([[1, 2, never], [never, 0, never]])
    model = layers.sequential([layers.Linear(3)], 3, seed=0)
    trainer = Trainer(model, losses.KLDivergence(0.5))
    found, wanted = torch.tensor(trainer.predict(X)) * 2, (torch.tensor(teacher) * 2).softmax(1)
    theirs = functional.kl_div(found.log_softmax(1), wanted, reduction="batchmean") / 4
    loss, gradients = trainer.gradients(X, teacher)
    assert loss == pytest.approx(theirs.item(), rel=1e-5)
    slope = (found.softmax(1) - wanted).mean(0) / 2
    np.testing.assert_allclose(gradients["0.bias"], slope, atol=1e-6)
    with pytest.raises(ValueError, match="y holds infinity in row 1"):
        trainer.step(X, [[0, 0, never], [np.inf, 0, 0]])
