"""`kernels=`, ORTDATA_KERNELS, and what happens where the library was not built."""

import pickle
import shutil
import warnings
from pathlib import Path

import pytest

from ortdata import OrtDataLoader, Trainer
from ortdata._backends.native import library
from tests.models import assert_same_parameters, blobs, mlp


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    monkeypatch.delenv("ORTDATA_KERNELS", raising=False)
    monkeypatch.setattr(library, "_FOLDER", tmp_path)
    monkeypatch.setattr(library, "usable_builds", library.usable_builds.__wrapped__)
    library._warn_once.cache_clear()


@pytest.mark.parametrize(
    ("variable", "given", "runs"),
    [
        ("", "auto", "native"),
        ("standard", "auto", "standard"),
        ("standard", "native", "native"),
        ("native", "standard", "standard"),
    ],
)
def test_the_variable_says_what_auto_means(monkeypatch, variable, given, runs):
    monkeypatch.setenv("ORTDATA_KERNELS", variable)
    assert Trainer(mlp(), kernels=given).kernels == runs


def test_an_unknown_choice_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="kernels is 'fast', but must be"):
        Trainer(mlp(), kernels="fast")
    monkeypatch.setenv("ORTDATA_KERNELS", "1")
    with pytest.raises(ValueError, match="ORTDATA_KERNELS is '1'"):
        Trainer(mlp())


def test_without_the_library_auto_warns_once_and_native_raises(unbuilt):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainers = [Trainer(mlp(), "cross_entropy") for _ in range(2)]
    assert ["Install ortdata again" in str(each.message) for each in caught] == [True]
    assert trainers[0].kernels == "standard"
    assert trainers[0].step(*blobs()) > trainers[0].step(*blobs())
    with pytest.raises(RuntimeError, match="cannot be loaded"):
        Trainer(mlp(), kernels="native")


def test_a_platform_may_have_the_baseline_alone(unbuilt, tmp_path):
    name = library.library_name("baseline")
    shutil.copy(Path(library.__file__).with_name(name), tmp_path)
    assert library.choose_library("native").path == str(tmp_path / name)


@pytest.mark.parametrize(("saved", "opened"), [("native", "standard"), ("standard", "native")])
def test_a_checkpoint_opens_under_either_target(tmp_path, saved, opened):
    trainer, loader = Trainer(mlp(), "cross_entropy", kernels=saved), OrtDataLoader(*blobs())
    trainer.fit(loader, 3)
    trainer.save(tmp_path / "checkpoint")
    assert Trainer.load(tmp_path / "checkpoint").kernels == saved
    other = Trainer.load(tmp_path / "checkpoint", kernels=opened)
    assert other.kernels == opened
    for each in (trainer, other):
        each.step(*blobs())
    assert_same_parameters(trainer, other, 1e-6)


def test_a_native_trainer_opens_where_the_library_is_missing(request):
    stored = pickle.dumps(Trainer(mlp(), kernels="native"))
    request.getfixturevalue("unbuilt")
    with pytest.warns(RuntimeWarning, match="standard graph"):
        assert pickle.loads(stored).kernels == "standard"
