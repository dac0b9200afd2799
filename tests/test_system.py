"""What differs by system, through what users see of it."""

import gzip
import os
import pickle
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ortdata import Trainer, callbacks
from ortdata._disk import stamps
from ortdata._system import memory_bytes
from ortdata.data import Dataset, read_csv
from tests import systems
from tests.folders.samples import write_folder
from tests.models import assert_same_parameters, mlp


def test_the_memory_is_that_of_a_machine():
    assert 2**28 < memory_bytes() < 2**46


def test_a_write_that_puts_the_time_back_changes_the_stamp(tmp_path):
    (path := tmp_path / "a").write_bytes(b"old")
    before, status = stamps([path]), path.stat()
    assert stamps([path]) == before
    time.sleep(0.03)
    path.write_bytes(b"new")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert stamps([path]) != before


@pytest.fixture
def long_folder(tmp_path):
    """A short name in it is just within Windows' limit of 260 characters."""
    (folder := tmp_path / ("é" * 5 + "x" * (240 - len(str(tmp_path))))).mkdir()
    return folder


def test_a_long_folder_takes_a_checkpoint(long_folder):
    (trainer := Trainer(mlp())).save(long_folder / "a.ckpt")
    assert_same_parameters(Trainer.load(long_folder / "a.ckpt"), trainer)


@pytest.mark.skipif(systems.IS_WINE, reason="Wine cannot resolve a path of over 260 characters")
def test_a_long_folder_takes_a_cache(long_folder):
    assert Dataset.from_arrays(np.arange(3)).cache(long_folder)[2] == 2
    assert Dataset.from_cache(long_folder)[2] == 2


def test_a_message_gives_a_path_as_it_is_typed(tmp_path):
    (path := tmp_path / "a\\b.ckpt").parent.mkdir(exist_ok=True)
    shutil.copy(__file__, path)
    with pytest.raises(ValueError, match="Cannot load") as refusal:
        Trainer.load(path)
    assert f"'{path}'" in str(refusal.value)


def test_a_pickled_callback_names_no_systems_class_of_path():
    message = pickle.dumps(callbacks.Checkpoint(Path("runs", "a")))
    assert b"runs/a" in message
    assert type(Path()).__name__.encode() not in message
    assert pickle.loads(message).folder == Path("runs", "a")


def test_a_patterns_files_come_in_one_order_on_every_system(tmp_path):
    for number in (1, 10):
        (folder := tmp_path / f"part{number}").mkdir()
        (folder / "t.csv").write_text(f"x\n{number}\n")
    assert read_csv(tmp_path / "*" / "t.csv")[:].x.tolist() == [1, 10]


@pytest.fixture
def few_open_files():
    """As a process starts on macOS."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@systems.limits_open_files
@pytest.mark.parametrize("kind", ["cache", "npy", "gz"])
def test_more_files_are_mapped_than_macos_lets_be_open_at_first(kind, tmp_path, few_open_files):
    np.save(tmp_path / "a.npy", [7])
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"x\n7\n8\n"))
    if kind == "gz":
        rows = read_csv([tmp_path / "a.csv.gz"] * 300)[::2].x
    elif kind == "npy":
        rows = Dataset.from_arrays((tmp_path / "a.npy",) * 300)[0]
    else:
        rows = Dataset.from_arrays((np.array([7]),) * 300).cache(tmp_path / "cache")[0]
    assert list(rows) == [7] * 300


def test_a_cache_does_without_what_macos_left_beside_its_files(tmp_path):
    def littering(x):
        for draft in tmp_path.glob("*.partial"):
            (draft / "._0.values").touch()
        return x

    Dataset.from_arrays(np.arange(3)).map(littering).cache(tmp_path)[0]
    (twin,) = tmp_path.glob("*/._0.values")
    twin.unlink()
    assert Dataset.from_cache(tmp_path)[2] == 2


def test_on_macos_a_base_model_is_known_in_other_capitals(tmp_path, monkeypatch):
    Trainer(write_folder(tmp_path / "first")).save_folder(tmp_path / "base")
    if sys.platform == "linux":
        monkeypatch.setattr("ortdata._system.sys", SimpleNamespace(platform="darwin"))
    with pytest.raises(ValueError, match="holds the base model"):
        Trainer(tmp_path / "base").save_folder(tmp_path / "Base")
