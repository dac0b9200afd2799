"""What differs by system, through what users see of it."""

import os
import pickle
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from ortdata import Trainer, callbacks
from ortdata._disk import stamps
from ortdata._system import memory_bytes
from ortdata.data import Dataset
from tests import systems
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
