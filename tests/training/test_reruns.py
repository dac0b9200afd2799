"""A Checkpoint resumes the same fit, and refuses any other that would pass for it."""

import itertools

import numpy as np
import pytest
import scipy.sparse

from ortdata import LoRA, OrtDataLoader, Trainer, layers
from ortdata.callbacks import Checkpoint
from ortdata.data import Dataset
from tests.models import assert_same_parameters
from tests.training.fits import WEIGHTS, KillAt, KilledError, X, assert_same_run, y


def network(seed=0):
    return layers.sequential([layers.Linear(5), layers.ReLU(), layers.Linear(3)], 4, seed=seed)


def batches(*arrays):
    return [tuple(x[at : at + 8] for x in arrays) for at in (0, 8, 16)]


def dataset(X, y, weights, seed=None):
    rows = Dataset.from_arrays({"X": X, "y": y, "w": weights}).shuffle(seed).batch(8)
    return rows.map(lambda batch: (batch["X"], batch["y"], batch["w"]))


KINDS = {
    "loader": lambda *arrays: OrtDataLoader(*arrays, 8),
    "sparse": lambda X, *rest: OrtDataLoader(scipy.sparse.csr_array(X), *rest, 8),
    "list": batches,
    "dataset": dataset,
    "iterator": lambda *arrays: itertools.cycle(batches(*arrays)),
}


def fit(folder, data=None, *listeners, trainer=None, **options):
    trainer = trainer or Trainer(network(), "cross_entropy", seed=0, threads=1)
    data, options = data or KINDS["loader"](X, y, WEIGHTS), {"steps_per_epoch": 3} | options
    trainer.fit(data, 2, callbacks=[Checkpoint(folder), *listeners], **options)
    return trainer


def assert_refused(folder, reason, data=None, trainer=None, **options):
    trainer = trainer or Trainer(network(), "cross_entropy", seed=0, threads=1)
    files, weights = {f: f.read_bytes() for f in folder.iterdir()}, trainer.get_parameters()
    with pytest.raises(ValueError, match=f"{reason}.*a folder of its own"):
        fit(folder, data, trainer=trainer, **options)
    assert {file: file.read_bytes() for file in folder.iterdir()} == files
    assert trainer.steps == 0
    assert_same_parameters(trainer, weights)


@pytest.mark.parametrize("kind", KINDS)
def test_one_other_value_in_any_array_is_refused_and_the_same_values_resume(kind, tmp_path):
    first, row = fit(tmp_path, KINDS[kind](X, y, WEIGHTS)), 2 if kind == "iterator" else 21
    for changed in range(3):
        arrays = [X.copy(), y.copy(), WEIGHTS.copy()]
        arrays[changed][row] = (arrays[changed][row] + 1) % 3
        assert_refused(tmp_path, "other data", KINDS[kind](*arrays))
    assert_same_run(fit(tmp_path, KINDS[kind](X.copy(), y.copy(), WEIGHTS), KillAt(1)), first)


def test_sample_weights_that_were_not_there_are_refused(tmp_path):
    fit(tmp_path, OrtDataLoader(X, y, batch_size=8))
    assert_refused(tmp_path, "other data")


def test_targets_that_another_function_makes_are_refused(tmp_path):
    fit(tmp_path, dataset(X, y, WEIGHTS).map(lambda batch: (batch[0], batch[1])))
    other = dataset(X, y, WEIGHTS).map(lambda batch: (batch[0], 2 - batch[1]))
    assert_refused(tmp_path, "other data", other)


def test_inputs_that_are_augmented_with_no_seed_resume_but_not_with_other_targets(tmp_path):
    def noisy(flips):
        def augment(batch):
            return np.random.default_rng().normal(batch[0]), 2 - batch[1] if flips else batch[1]

        return dataset(X, y, WEIGHTS).map(augment)

    with pytest.raises(KilledError):
        fit(tmp_path, noisy(False), KillAt(5))
    assert_refused(tmp_path, "other data", noisy(True))
    assert fit(tmp_path, noisy(False), KillAt(1)).steps == 6


def test_a_shuffled_iterable_resumes_though_its_first_labels_repeat_by_chance(tmp_path):
    class Shuffled:
        """Each pass begins at the next of these rows."""

        def __init__(self, *firsts):
            self.firsts = itertools.cycle(firsts)

        def __iter__(self):
            rows = np.roll(np.arange(6), -next(self.firsts))
            return ((X[[row]], np.array([row // 3])) for row in rows)

    with pytest.raises(KilledError):
        fit(tmp_path, Shuffled(0), KillAt(5))
    assert fit(tmp_path, Shuffled(3, 4, 5, 0), KillAt(1)).steps == 6


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"accumulate": 2}, "accumulate=1, but this fit has accumulate=2"),
        ({"steps_per_epoch": 2}, "steps_per_epoch=3, but this fit has steps_per_epoch=2"),
        ({"validation": (X, 2 - y)}, "other validation data"),
        ({"validation": None}, "other validation data"),
        ({"data": OrtDataLoader(X, y, WEIGHTS, 4)}, "batch_size=8"),
    ],
)
def test_other_options_are_refused(options, reason, tmp_path):
    fit(tmp_path, validation=(X, y))
    assert_refused(tmp_path, reason, **{"validation": (X, y)} | options)


def test_another_start_is_refused(tmp_path):
    def trainer(model):
        return Trainer(model, "cross_entropy", seed=0)

    tuned = fit(tmp_path, trainer=trainer(network(seed=None))).to_onnx()
    (edited := trainer(network(seed=None))).set_parameters({"2.bias": [0, 0, 1]})
    for other in (trainer(network(seed=1)), trainer(tuned), edited):
        assert_refused(tmp_path, "began from other weights", trainer=other)
    (slower := trainer(network(seed=None))).learning_rate /= 2
    assert_refused(
        tmp_path, "learning_rate=0.001, but this fit has learning_rate=0.0005", trainer=slower
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: Trainer(layers.with_head(network(), [layers.Linear(3)]), "cross_entropy"),
        lambda: Trainer(network(), "cross_entropy", adapter=LoRA(2)),
    ],
    ids=["head", "adapter"],
)
def test_weights_that_were_sampled_with_no_seed_come_from_the_file(make, tmp_path):
    first = fit(tmp_path, trainer=make())
    assert_same_run(fit(tmp_path, None, KillAt(1), trainer=make()), first)


def test_two_fits_may_share_an_iterator(tmp_path):
    def program(folder, *listeners):
        stream = ((X[at : at + 5], y[at : at + 5]) for at in range(17))
        first = fit(folder / "first", stream, *listeners)
        return fit(folder / "second", stream, *listeners, trainer=first)

    with pytest.raises(KilledError):
        program(tmp_path / "broken", KillAt(11))
    assert_same_run(program(tmp_path / "broken"), program(tmp_path / "whole"))


@pytest.mark.parametrize("kind", KINDS)
def test_another_loss_function_is_refused(kind, tmp_path):
    def parts(power):
        trainer = Trainer(network(), lambda z, y: abs(z - y) ** power, seed=0)
        return {"data": KINDS[kind](X, X[:, :3], WEIGHTS), "trainer": trainer}

    first = fit(tmp_path, **parts(2))
    assert_refused(tmp_path, "its loss gave", **parts(3))
    assert_same_run(fit(tmp_path, **parts(2)), first)
