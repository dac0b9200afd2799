"""A fit that is resumed from any of its saves ends on the bits of one that never stopped."""

import copy
import itertools
import pickle
import shutil

import numpy as np
import pytest

from ortdata import OrtDataLoader, Trainer, callbacks, layers
from ortdata.callbacks import Checkpoint
from ortdata.data import Dataset
from tests.models import assert_same_parameters, blobs
from tests.training.fits import (
    KillAt,
    KilledError,
    X,
    assert_same_run,
    noisy_trainer,
    run_python,
    shuffled,
    y,
)


def jitter(batch, rng):
    return {"X": batch["X"] + rng.normal(size=batch["X"].shape), "y": batch["y"]}


def dataset(seed):
    rows = Dataset.from_arrays({"X": X, "y": y}).shuffle(seed)
    return rows.batch(8).random_map(jitter, seed).supervised("X", "y")


def ragged(seed):
    """More shapes than get a graph of their own."""
    return [(X[:rows], y[:rows]) for rows in (4, 9, 5, 7, 6, 9)]


def endless(seed):
    return (blobs(8, index) for index in itertools.count())


def with_a_weightless_batch(seed):
    return OrtDataLoader(X, y, np.arange(len(X)) // 8 != 1, 8, random_iter=False)


FITS = {
    "loader": (shuffled, {}),
    "shuffled batches": (lambda seed: shuffled(seed, random_iter="batches"), {}),
    "epochs across passes": (shuffled, {"epochs": 3, "steps_per_epoch": 2}),
    "accumulation": (shuffled, {"accumulate": 2}),
    "accumulation across passes": (shuffled, {"accumulate": 2, "steps_per_epoch": 2}),
    "a weightless batch": (with_a_weightless_batch, {}),
    "dataset": (lambda seed: dataset(seed).prefetch(), {}),
    "endless dataset": (lambda seed: dataset(seed).repeat(), {"steps_per_epoch": 2}),
    "list": (ragged, {}),
    "generator": (endless, {"steps_per_epoch": 2}),
}


class Archivist(Trainer):
    """Copies the folder after each save, as a kill at that moment would leave it."""

    def save(self, path):
        super().save(path)
        self.folders.append(shutil.copytree(path.parent, f"{path.parent}-{len(self.folders)}"))


def after_each_save(fit, folder):
    archivist = noisy_trainer(kind=Archivist)
    archivist.folders = []
    fit(archivist, 0, Checkpoint(folder, every_steps=1, keep=1))
    assert len(archivist.folders) > archivist.steps
    return archivist.folders


@pytest.mark.parametrize("name", FITS)
def test_from_every_save(name, tmp_path):
    data, options = FITS[name]

    def fit(trainer, seed, *listeners):
        trainer.fit(data(seed), **{"epochs": 2} | options, callbacks=listeners)
        return trainer

    unbroken = fit(noisy_trainer(), 0)
    for folder in after_each_save(fit, tmp_path / "run"):
        # A program with no seeds draws other weights, masks and orders each time that it starts.
        assert_same_run(fit(noisy_trainer(seed=None), 1, Checkpoint(folder)), unbroken)
        assert_same_parameters(
            Trainer.load(f"{folder}/step-{unbroken.steps:09}.ckpt"), unbroken.get_parameters()
        )


class Ledger(callbacks.Callback):
    """Changes its own state, the history and the rate, at each kind of event."""

    def on_fit_begin(self, run):
        self.losses, self.begun = [], np.zeros((), int)

    def on_epoch_begin(self, run):
        self.begun += 1
        run.history.setdefault("begun", []).append(int(self.begun))
        run.trainer.learning_rate *= 0.9

    def on_batch_end(self, run):
        self.losses.append(run.loss)

    def on_epoch_end(self, run):
        run.history.setdefault("median", []).append(np.median(self.losses))

    def state_dict(self):
        return {"losses": self.losses, "begun": self.begun}

    def load_state_dict(self, state):
        self.losses, self.begun = state["losses"], state["begun"]


def test_callbacks_go_on_as_they_were(tmp_path):
    def fit(trainer, seed, *listeners):
        stopper = callbacks.EarlyStopping(3)
        listeners = [*listeners, Ledger(), callbacks.ReduceOnPlateau(1, factor=0.5), stopper]
        # The better it learns, the worse it does on wrong labels.
        trainer.fit(shuffled(seed), 20, validation=(X, (y + 1) % 3), callbacks=listeners)
        return trainer, stopper.best_epoch

    unbroken, best_epoch = fit(noisy_trainer(), 0)
    assert unbroken.epoch == best_epoch + 4 < 20
    for folder in after_each_save(fit, tmp_path / "run"):
        resumed, its_best_epoch = fit(noisy_trainer(seed=None), 1, Checkpoint(folder))
        assert_same_run(resumed, unbroken)
        assert its_best_epoch == best_epoch
        assert_same_parameters(Trainer.load(f"{folder}/best.ckpt"), unbroken)


def fitted(epochs, *listeners, **options):
    trainer = noisy_trainer(**options)
    trainer.fit(shuffled(), epochs, callbacks=listeners)
    return trainer


def test_the_loss_scale_is_resumed(tmp_path):
    with pytest.raises(KilledError):
        fitted(3, Checkpoint(tmp_path, every_steps=1), KillAt(5), precision="float16")
    resumed = fitted(3, Checkpoint(tmp_path), precision="float16")
    assert_same_run(resumed, fitted(3, precision="float16"))


def test_batches_of_many_lengths_meet_the_same_graphs_after_a_load(tmp_path):
    """A convolution rounds differently once its graph is built for any length."""
    stack = [layers.Conv(8, 3), layers.ReLU(), layers.GlobalAveragePool(), layers.Flatten()]
    model = layers.sequential([*stack, layers.Linear(3)], [4, None], seed=0)
    rng, trainer = np.random.RandomState(0), Trainer(model, "cross_entropy", threads=1)
    batches = [(rng.randn(6, 4, length), y[:6]) for length in (25, 9, 7)]
    trainer.fit(batches)
    trainer.save(tmp_path / "run.ckpt")
    loaded = Trainer.load(tmp_path / "run.ckpt")
    for each in (trainer, loaded):
        each.fit(batches, 5)
    assert_same_parameters(loaded, trainer)


def test_a_finished_fit_takes_no_step_unless_it_is_given_more_epochs(tmp_path):
    first = fitted(2, Checkpoint(tmp_path))
    assert_same_run(fitted(2, Checkpoint(tmp_path), KillAt(1), KillAt(7)), first)
    assert_same_run(fitted(4, Checkpoint(tmp_path), KillAt(1)), fitted(4))


@pytest.mark.parametrize("step", [2, 7, 8, 11])
def test_a_program_of_two_fits(step, tmp_path):
    def program(*listeners, folder):
        trainer, loader = noisy_trainer(), shuffled()
        for stage in ("first", "second"):
            saver = Checkpoint(folder / stage, every_steps=1)
            trainer.fit(loader, 3, steps_per_epoch=2, callbacks=[saver, *listeners])
            trainer.learning_rate /= 2
        return trainer

    with pytest.raises(KilledError):
        program(KillAt(step), folder=tmp_path / "broken")
    assert_same_run(program(folder=tmp_path / "broken"), program(folder=tmp_path / "whole"))


@pytest.mark.parametrize(("step", "further_epochs"), [(3, 2), (4, 2), (7, 1)])
def test_a_loaded_fit_goes_on_from_its_batch(step, further_epochs, tmp_path):
    unbroken = fitted(3, Checkpoint(tmp_path, every_steps=1, keep=9))
    loaded = Trainer.load(tmp_path / f"step-{step:09}.ckpt")
    for trainer in (pickle.loads(pickle.dumps(loaded)), loaded):
        trainer.fit(shuffled(seed=5), further_epochs)
        assert_same_run(trainer, unbroken)


def test_other_data_can_follow_an_epoch_but_not_finish_one(tmp_path):
    fitted(2, Checkpoint(tmp_path, every_steps=1))
    other = OrtDataLoader(X[:10], y[:10], batch_size=8)
    with pytest.raises(ValueError, match=r"cannot resume with this data.*rows=22"):
        Trainer.load(tmp_path / "step-000000005.ckpt").fit(other)
    with pytest.raises(ValueError, match="cannot resume with this data"):
        noisy_trainer().fit(dataset(0), 2, callbacks=[Checkpoint(tmp_path)])
    trainer = Trainer.load(tmp_path / "step-000000006.ckpt")
    assert len(trainer.fit(other)["loss"]) == 1
    assert trainer.steps == 8


def stepped(trainer, steps):
    for step in steps:
        trainer.step(*blobs(16, step))
    return trainer


def test_four_steps_and_six_more_in_a_new_process_equal_ten(tmp_path):
    stepped(noisy_trainer(), range(4)).save(tmp_path / "four.ckpt")
    script = """if True:
        from ortdata import Trainer
        from tests.models import blobs
        trainer = Trainer.load("four.ckpt")
        for step in range(4, 10):
            trainer.step(*blobs(16, step))
        trainer.save("ten.ckpt")
    """
    done = run_python("-c", script, folder=tmp_path)
    assert done.returncode == 0, done.stderr
    assert_same_run(Trainer.load(tmp_path / "ten.ckpt"), stepped(noisy_trainer(), range(10)))


def through_read_only_buffers(trainer):
    """As joblib and Ray hand it to a worker."""
    buffers = []
    message = pickle.dumps(trainer, 5, buffer_callback=buffers.append)
    return pickle.loads(message, buffers=[bytes(buffer) for buffer in buffers])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, through_read_only_buffers])
def test_a_copy_goes_on_alike_and_apart(duplicate):
    original = stepped(noisy_trainer(), range(3))
    twin = stepped(duplicate(original), range(3, 6))
    assert original.steps == 3
    assert_same_run(twin, stepped(original, range(3, 6)))
