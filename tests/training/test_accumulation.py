"""Several batches in one update equal the larger batch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortdata import OrtDataLoader, Trainer, callbacks, layers, losses, optim
from tests.models import assert_same_parameters, blobs, linear, mlp

X, y = blobs(50)
WEIGHTS = np.random.RandomState(0).uniform(0, 3, 50) * (np.arange(50) // 4 != 2)


def trainer():
    """Clipping and the penalty come out differently if they are applied to each part."""
    adam = optim.ClipByGlobalNorm(optim.Adam(optim.Cosine(0.05, 20)), 0.3)
    return Trainer(mlp(dtype=np.float64), "cross_entropy", adam, penalty=losses.L2(0.01))


def assert_equal_fits(parts, whole):
    assert parts.steps == whole.steps
    assert_same_parameters(parts, whole, 1e-12)
    np.testing.assert_allclose(parts.history["loss"], whole.history["loss"], rtol=1e-12)


@pytest.mark.parametrize(
    ("weights", "shuffles", "options"),
    [(None, True, {}), (WEIGHTS, False, {}), (WEIGHTS, True, {"steps_per_epoch": 2})],
)
def test_a_loader(weights, shuffles, options):
    def loader(size):
        return OrtDataLoader(X, y, weights, size, random_iter=shuffles, seed=0)

    parts, whole = trainer(), trainer()
    parts.fit(loader(4), 2, accumulate=3, **options)
    whole.fit(loader(12), 2, **options)
    assert_equal_fits(parts, whole)


@settings(max_examples=12)
@given(sizes=st.lists(st.integers(0, 6), max_size=8).filter(any), count=st.integers(2, 4))
def test_parts_of_any_sizes(sizes, count):
    def batches(groups):
        return [(X[rows], y[rows], WEIGHTS[rows]) for rows in groups]

    groups = np.split(np.arange(50), np.cumsum(sizes))[:-1]
    joined = [np.concatenate(groups[at : at + count]) for at in range(0, len(groups), count)]
    parts, whole = trainer(), trainer()
    parts.fit(batches(groups), accumulate=count)
    whole.fit(batches(joined))
    assert_equal_fits(parts, whole)


def test_one_update_against_the_formula():
    rows, target = X.astype(np.float64), y[:, None].astype(np.float64)
    model = Trainer(linear(np.zeros((4, 1))), optimizer=optim.SGD(0.1))
    model.fit(OrtDataLoader(rows, target, WEIGHTS, 7), accumulate=100)
    expected = 0.1 * 2 * rows.T @ (WEIGHTS[:, None] * target) / WEIGHTS.sum()
    assert_same_parameters(model, {"w": expected}, 1e-14)


def test_callbacks_hear_of_updates_and_the_short_one_at_the_end():
    heard = []

    class Log(callbacks.Callback):
        def on_batch_end(self, run):
            heard.append((run.batch, run.trainer.steps))

    trainer().fit(OrtDataLoader(X, y, batch_size=10), accumulate=2, callbacks=[Log()])
    assert heard == [(2, 1), (4, 2), (5, 3)]


def test_the_parts_of_an_update_get_their_own_dropout_masks():
    model = layers.sequential([layers.Dropout(0.5), layers.Linear(1)], 64, seed=0)
    dropped = Trainer(model, lambda z, target: z - target, optim.SGD(1.0), seed=0)
    before = dropped.get_parameters()["1.weight"]
    dropped.fit([(np.ones((1, 64)), [0.0])] * 2, accumulate=2)
    # A gradient of 1 comes of an input that only one of the two masks kept.
    gradients = before - dropped.get_parameters()["1.weight"]
    assert set(gradients.round(4).ravel()) == {0, 1, 2}


def test_running_statistics_move_once_towards_the_mean_of_all_parts():
    def mean_after(size, count):
        normed = Trainer(layers.sequential([layers.BatchNorm()], 4, dtype=np.float64))
        normed.fit(OrtDataLoader(X, X, batch_size=size), accumulate=count)
        (mean,) = (x for x in normed.to_onnx().graph.initializer if "mean" in x.name)
        return np.frombuffer(mean.raw_data)

    np.testing.assert_allclose(mean_after(20, 3), 0.1 * X.mean(axis=0), rtol=1e-5)


def test_an_error_inside_an_update_leaves_no_sums_behind():
    parts, whole = trainer(), trainer()
    with pytest.raises(ValueError, match="NaN"):
        parts.fit(iter([(X, y), (X * np.nan, y)]), accumulate=2)
    parts.fit([(X[:9], y[:9]), (X[9:20], y[9:20])], accumulate=2)
    whole.fit([(X[:20], y[:20])])
    assert_equal_fits(parts, whole)


@pytest.mark.parametrize("count", [0, 1.5, True])
def test_the_count_is_a_positive_integer(count):
    with pytest.raises(ValueError, match="accumulate is"):
        trainer().fit([(X, y)], accumulate=count)
