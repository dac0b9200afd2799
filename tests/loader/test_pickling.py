import copy
import os
import pickle
import pickletools

import joblib
import numpy as np
import pytest
from numpy.testing import assert_equal
from scipy import sparse

from ortdata import OrtDataLoader
from tests import systems
from tests.loader.probes import ITERATORS, ROOT, epoch, ids, joined

X = np.arange(40_000, dtype=np.float32).reshape(-1, 4)


class Named(OrtDataLoader):
    def __init__(self, name):
        super().__init__(X)
        self.name = name


def copied(loader):
    return pickle.loads(pickle.dumps(loader))


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "X.npy", X)
    return tmp_path / "X.npy"


def test_a_pickle_keeps_the_data_settings_seed_and_epoch(device):
    data = {"dense": X[:9], "sparse": sparse.csr_matrix(X[:9])}
    loader = OrtDataLoader(data, X[:9, 0], X[:9, 1], 4, device, last_batch="overlap", shard=(1, 2))
    loader.set_epoch(3)
    twin = copied(loader)
    assert repr(twin) == repr(loader)
    assert isinstance(twin.X_np["sparse"], sparse.csr_matrix)
    assert_equal(epoch(twin), epoch(loader))


def test_a_pickle_keeps_a_loaded_position():
    loader = OrtDataLoader(np.arange(4), batch_size=2, random_iter=False)
    next(iter(loader))
    assert ids(copied(loader)) == [[0, 1], [2, 3]]
    loader.load_state_dict(loader.state_dict())
    assert ids(copied(loader)) == [[2, 3]]


def test_a_subclass_keeps_its_attributes():
    twin = copy.deepcopy(Named("train"))
    assert (type(twin), twin.name, len(twin)) == (Named, "train", len(X))


def test_a_pickle_names_no_private_class_and_no_runtime_object(device):
    loader = OrtDataLoader({"a": X, "b": sparse.csr_array(X)}, X, X[:, 0], device=device)
    next(loader.iter_ortvalue())
    operations = pickletools.genops(pickle.dumps(loader, 3))
    names = {argument for code, argument, _ in operations if code.name == "GLOBAL"}
    assert {name for name in names if not name.startswith("numpy")} == {"ortdata OrtDataLoader"}


def test_arrays_go_once_and_out_of_band():
    buffers = []
    message = pickle.dumps(OrtDataLoader(X, X), 5, buffer_callback=buffers.append)
    assert len(message) < 1000
    assert [buffer.raw().nbytes for buffer in buffers] == [X.nbytes]
    twin = pickle.loads(message, buffers=[buffer.raw().toreadonly() for buffer in buffers])
    assert twin.X_ort.data_ptr() == X.ctypes.data


@pytest.mark.parametrize("iterator", ITERATORS)
@pytest.mark.parametrize("view", [np.asarray, lambda array: array[700:900]])
def test_a_mapped_file_pickles_as_its_path(path, view, iterator, monkeypatch):
    monkeypatch.chdir(path.parent)
    mapped = np.load(path.name, mmap_mode="r")
    loader = OrtDataLoader(view(mapped), batch_size=150, random_iter=False)
    assert np.shares_memory(loader.X_np, mapped)
    monkeypatch.chdir(ROOT)
    message = pickle.dumps(copied(loader))
    assert len(message) < 1000
    assert_equal(joined(epoch(pickle.loads(message), iterator)), [view(X)])


def test_a_file_that_has_gone_is_noticed(path):
    message = pickle.dumps(OrtDataLoader(np.load(path, mmap_mode="r")))
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"X\.npy, which is gone"):
        pickle.loads(message)


@pytest.mark.parametrize("change", ["one value", "shorter", "within one tick of the clock"])
def test_a_file_that_has_changed_is_noticed(path, change):
    os.utime(path, ns=(0, 0))
    message = pickle.dumps(OrtDataLoader(np.load(path, mmap_mode="r")))
    np.save(path, {"one value": np.where(X == 5555, -X, X), "shorter": X[:5]}.get(change, -X))
    if change != "one value":
        os.utime(path, ns=(0, 0))
    with pytest.raises(ValueError, match=r"X\.npy, which has changed"):
        pickle.loads(message)


@systems.changes_mapped_files
@pytest.mark.parametrize("use", [iter, pickle.dumps, OrtDataLoader.share])
def test_a_file_cut_short_under_its_map_is_an_error_and_no_crash(path, use):
    loader = OrtDataLoader(np.load(path, mmap_mode="r"))
    np.save(path, X[:5])
    with pytest.raises(ValueError, match=r"X\.npy has changed since it was mapped"):
        use(loader)


@systems.changes_mapped_files
def test_data_that_its_file_does_not_hold_is_pickled_whole(path):
    edited = np.load(path, mmap_mode="c")
    edited[777] = -1
    assert_equal(copied(OrtDataLoader(edited)).X_np, edited)

    loader = OrtDataLoader(np.load(path, mmap_mode="r"))
    path.unlink()
    assert_equal(copied(loader).X_np, X)
    np.save(path, -X)
    assert_equal(copied(loader).X_np, X)


def test_a_loader_over_joblibs_own_file_does_not_depend_on_it(tmp_path):
    joblib.dump(OrtDataLoader(X), tmp_path / "loader.pkl")
    message = pickle.dumps(joblib.load(tmp_path / "loader.pkl", mmap_mode="r"))
    (tmp_path / "loader.pkl").unlink()
    assert_equal(pickle.loads(message).X_np, X)


def test_a_newer_pickle_is_refused():
    stored = OrtDataLoader(X).__getstate__() | {"version": 2}
    with pytest.raises(ValueError, match=r"format 2.*Upgrade ortdata"):
        object.__new__(OrtDataLoader).__setstate__(stored)


def test_the_stored_pickle_of_format_1_opens():
    """The file is never written again: it stands for those that users keep."""
    loader = pickle.loads((ROOT / "tests" / "stored" / "loader-1.pkl").read_bytes())
    assert (loader.batch_size, loader.device, loader.random_iter) == (4, "cpu", True)
    pixels, words, target, weights = joined(epoch(loader))
    rows = np.array([9, 8, 2, 3, 7, 0])
    np.testing.assert_array_equal(
        pixels, np.arange(20, dtype=np.uint8).reshape(10, 2)[rows], strict=True
    )
    np.testing.assert_array_equal(words, np.eye(10, dtype=np.float32)[rows], strict=True)
    np.testing.assert_array_equal(target, rows[:, None], strict=True)
    np.testing.assert_array_equal(weights, rows / 2, strict=True)
