"""Which files the Checkpoint callback keeps, and which folders it refuses."""

import os
import re
import shutil

import numpy as np
import pytest

from ortdata import OrtDataLoader, Trainer, callbacks, layers, losses, optim
from ortdata.callbacks import Checkpoint
from ortdata.training._checkpoints import rerun as _rerun
from tests.models import assert_same_parameters, linear, parse
from tests.training.fits import KillAt, KilledError, X, shuffled, y

ONES = np.ones((4, 1))


def climb(folder, epochs, *listeners, trainer=None, **options):
    """Each epoch's two steps add 1 to the only weight. It is best at 3."""
    trainer = trainer or Trainer(linear([[0.0]]), "absolute_error", optim.SGD(0.5))
    rows, saver = OrtDataLoader(ONES, 100 * ONES, batch_size=2), Checkpoint(folder, **options)
    trainer.fit(rows, epochs, validation=(ONES, 3 * ONES), callbacks=[saver, *listeners])
    return trainer


def weights_in(folder):
    files = sorted(folder.glob("*.ckpt"))
    return {file.stem: Trainer.load(file).get_parameters()["w"].item() for file in files}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [10, 12, 14]),
        ({"keep": 1}, [14]),
        ({"every_epochs": 3}, [6, 12, 14]),
        ({"every_epochs": None}, [14]),
        ({"every_epochs": None, "every_steps": 3, "keep": 9}, [3, 6, 9, 12, 14]),
    ],
)
def test_the_last_few_and_the_best_are_kept(options, steps, tmp_path):
    climb(folder := tmp_path / "new" / "données [1]", 7, **options)
    assert weights_in(folder) == {"best": 3} | {f"step-{step:09}": step / 2 for step in steps}


def test_only_its_own_files_are_removed(tmp_path):
    for name in ("notes.txt", "step-1.ckpt.bak", ".step-000000002.ckpt.0123abcd.partial"):
        (tmp_path / name).write_text("text")
    climb(tmp_path, 2, keep=1, keep_best=False)
    assert sorted(os.listdir(tmp_path)) == ["notes.txt", "step-000000004.ckpt", "step-1.ckpt.bak"]


def test_a_best_file_alone_is_resumed_and_not_overwritten(tmp_path):
    climb(tmp_path, 4, keep=1)
    (tmp_path / "step-000000008.ckpt").unlink()
    climb(tmp_path, 5, KillAt(1), keep=1)
    assert weights_in(tmp_path) == {"best": 3, "step-000000010": 5}


def test_a_trainer_may_go_on_in_its_own_folder_or_in_a_new_one(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    climb(old, 1, trainer=climb(old, 3), keep=1)
    climb(old, 1, trainer=Trainer.load(old / "step-000000008.ckpt"), keep=1)
    assert weights_in(old) == {"best": 4, "step-000000010": 5}
    climb(new, 2, trainer=Trainer.load(old / "step-000000010.ckpt"), keep=1)
    assert weights_in(new) == {"best": 6, "step-000000014": 7}


def test_weights_that_have_diverged_are_never_saved(tmp_path):
    trainer = Trainer(linear(np.float32([[0]])), optimizer=optim.SGD(1e6))
    with pytest.raises(ValueError, match="diverged"):
        climb(tmp_path, 50, trainer=trainer, every_steps=1, keep=99)
    assert np.isfinite(list(weights_in(tmp_path).values())).all()
    assert len(weights_in(tmp_path)) > 2


@pytest.mark.parametrize("option", ["keep", "every_steps", "every_epochs"])
def test_counts_are_positive(option):
    with pytest.raises(ValueError, match=f"{option} is 0"):
        Checkpoint("folder", **{option: 0})


def network(width=4, slope=0.1, ratio=0.5, seed=0):
    stack = [layers.Linear(width), layers.LeakyReLU(slope), layers.Dropout(ratio)]
    return layers.sequential([*stack, layers.Linear(3)], 4, seed=seed)


def fit(folder, *listeners, model=None, steps_before=0, **options):
    settings = {"loss": "cross_entropy", "trainable": ["3.*"], "seed": 0} | options
    trainer = Trainer(model or network(), **settings)
    for _ in range(steps_before):
        trainer.step(X, y)
    trainer.fit(shuffled(), 2, callbacks=[Checkpoint(folder), *listeners])
    return trainer


def assert_refused(folder, reason, **options):
    before = contents(folder)
    with pytest.raises(ValueError, match=rf"{re.escape(str(folder))}.*\.ckpt'.*{reason}"):
        fit(folder, **options)
    assert contents(folder) == before


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    fit(folder := tmp_path_factory.mktemp("finished"))
    return folder


@pytest.mark.parametrize("steps_before", [0, 3, 9])
@pytest.mark.parametrize("change", [{"width": 5}, {"slope": 0.2}, {"ratio": 0.4}, {"seed": 1}])
def test_another_model_is_refused(change, steps_before, finished):
    assert_refused(finished, "another model", model=network(**change), steps_before=steps_before)


@pytest.mark.parametrize("name", ["best.ckpt", "step-000000001.ckpt", "step-000000099.ckpt"])
@pytest.mark.parametrize("is_alone", [True, False])
def test_one_file_of_another_model_is_refused(name, is_alone, finished, tmp_path):
    if not is_alone:
        shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    Trainer(network(slope=0.2)).save(tmp_path / name)
    assert_refused(tmp_path, "another model")


def test_wiring_tells_models_apart_and_inner_names_do_not(tmp_path):
    def model(body):
        ports = "g (float[n, 4] X) => (float[n, 4] out)"
        return parse(f"{ports} {{ {body} }}", w=np.eye(4, dtype=np.float32))

    first = fit(tmp_path, model=model("a = MatMul(X, w) out = Sub(a, X)"), trainable=None)
    renamed = fit(tmp_path, model=model("b = MatMul(X, w) out = Sub(b, X)"), trainable=None)
    assert_same_parameters(first, renamed)
    swapped = model("a = MatMul(X, w) out = Sub(X, a)")
    assert_refused(tmp_path, "another model", model=swapped, trainable=None)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"optimizer": optim.SGD()}, "optimizer=Adam.*optimizer=SGD"),
        ({"optimizer": optim.Adam(0.5)}, "learning_rate=0.001.*learning_rate=0.5"),
        ({"loss": losses.Hinge()}, "loss=CrossEntropy"),
        ({"penalty": losses.L1(0.1)}, "penalty="),
        ({"seed": 1}, "seed=0.*seed=1"),
        ({"trainable": None}, "trains other parameters"),
        ({"steps_before": 3}, "another fit"),
        ({"steps_before": 9}, "another fit"),
    ],
)
def test_another_fit_of_the_same_model_is_refused(change, reason, finished):
    assert_refused(finished, reason, **change)


def test_a_damaged_file_is_refused_and_an_older_one_serves_once_it_is_gone(finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    newest = tmp_path / "step-000000006.ckpt"
    os.truncate(newest, 1000)
    assert_refused(tmp_path, "damaged")
    newest.unlink()
    (tmp_path / "best.ckpt").unlink()
    assert_same_parameters(fit(tmp_path, KillAt(1)), Trainer.load(finished / newest.name))


def test_a_second_fit_that_starts_in_the_same_empty_folder_is_noticed(tmp_path):
    class Rival(callbacks.Callback):
        def on_epoch_begin(self, run):
            fit(tmp_path, model=network(width=5))
            self.left = contents(tmp_path)

    with pytest.raises(ValueError, match="another is saving there too"):
        fit(tmp_path, rival := Rival())
    assert contents(tmp_path) == rival.left


def test_a_release_with_other_fingerprints_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(_rerun, "fingerprint", lambda objective: "older")
    with pytest.raises(KilledError):
        fit(tmp_path, KillAt(5))
    monkeypatch.undo()
    assert fit(tmp_path, KillAt(1)).steps == 6


def test_a_model_with_weights_in_attributes_resumes(tmp_path):
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    def run(folder, *listeners):
        labels = np.array(["oak", "elm", "ash"])[y]
        pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, labels)
        return fit(tmp_path / folder, *listeners, model=to_onnx(pipeline, X), trainable=None)

    with pytest.raises(KilledError):
        run("broken", KillAt(5))
    assert_same_parameters(run("broken", KillAt(1)), run("whole"))
