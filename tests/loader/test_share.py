import copy
import multiprocessing
import os
import pickle
import tempfile
from pathlib import Path

import joblib
import numpy as np
import pytest
from joblib.externals.loky import get_reusable_executor
from numpy.testing import assert_equal
from scipy import sparse

from ortdata import OrtDataLoader, Trainer, callbacks, layers
from ortdata.loader import TemporaryFolder
from tests import systems
from tests.loader.probes import python, read_everything

X = np.arange(40_000, dtype=np.float32).reshape(-1, 4)


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The folder in which temporary files are made."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")


@pytest.mark.parametrize("named", [False, True])
def test_a_shared_loader_gives_the_same_batches_and_pickles_small(named, tmp_path):
    data = {"a": X > 9, "b": sparse.csr_array(X), "none": sparse.csr_array(X * 0)}
    loader = OrtDataLoader(data, X[:, 0], X[:, 1], 3000, shard=(1, 2))
    loader.set_epoch(2)
    with loader.share(tmp_path if named else None) as shared:
        message = pickle.dumps(shared)
        assert len(message) < 3000
        expected = list(loader)
        assert_equal(list(shared), expected)
        twin = pickle.loads(message)
        assert_equal(list(twin), expected)
        assert len(pickle.dumps(twin)) < 3000


def test_temporary_files_go_with_close_and_never_with_a_copy(temporary):
    with OrtDataLoader(X).share() as shared:
        message = pickle.dumps(shared)
        for twin in pickle.loads(message), copy.copy(shared), copy.deepcopy(shared):
            twin.close()
        assert len(files(temporary)) == 1
    shared.close()
    assert_equal(shared.X_np, X)
    if systems.IS_WINDOWS:
        # They stay while they are mapped, and the next folder's sweep takes them.
        del shared, twin
        TemporaryFolder().close()
    assert not list(temporary.iterdir())
    with pytest.raises(FileNotFoundError, match=r"last until close\(\)"):
        pickle.loads(message)


def test_a_second_share_does_not_depend_on_the_first():
    with OrtDataLoader(X).share() as first, first.share() as second:
        message = pickle.dumps(second)
        first.close()
        assert_equal(pickle.loads(message).X_np, X)


def test_a_users_own_file_is_neither_copied_nor_removed(tmp_path, temporary):
    np.save(tmp_path / "X.npy", X)
    with OrtDataLoader(np.load(tmp_path / "X.npy", mmap_mode="r")).share() as shared:
        assert files(temporary) == []
        message = pickle.dumps(shared)
    assert_equal(pickle.loads(message).X_np, X)


def test_a_named_folder_is_kept_and_sharing_again_disturbs_nothing(tmp_path):
    folder = tmp_path / "new" / "folder"
    with OrtDataLoader(X).share(folder) as shared:
        message = pickle.dumps(shared)
    OrtDataLoader(X).share(str(folder))
    assert_equal(OrtDataLoader(-X).share(folder).X_np, -X)
    assert len(files(folder)) == 2
    assert_equal(pickle.loads(message).X_np, X)


@pytest.mark.parametrize("kept", [0, 50, 1000])
def test_a_damaged_file_in_a_named_folder_is_written_again(tmp_path, kept):
    OrtDataLoader(X).share(tmp_path)
    os.truncate(files(tmp_path)[0], kept)
    assert_equal(OrtDataLoader(X).share(tmp_path).X_np, X)


@pytest.mark.parametrize("named", [False, True])
def test_a_full_disk_leaves_nothing_behind(named, temporary, monkeypatch):
    def save_half(file, array):
        Path(file.name if named else file).write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "save", save_half)
    with pytest.raises(OSError, match="No space"):
        OrtDataLoader(X).share(temporary if named else None)
    assert not list(temporary.iterdir())


EXITS = """
import gc, multiprocessing, os, pickle, sys
from ortdata import OrtDataLoader

message = pickle.dumps(OrtDataLoader([1, 2, 3]).share())
gc.collect()
if os.fork() == 0:
    sys.exit()
os.wait()
worker = multiprocessing.get_context("fork").Process(target=OrtDataLoader([4]).share)
worker.start()
worker.join()
print(pickle.loads(message).X_np, worker.exitcode, len(os.listdir(os.environ["TMPDIR"])))
"""


@systems.forks
def test_temporary_files_go_with_their_creators_exit_and_no_other(temporary):
    result = python(EXITS, env=os.environ | {"TMPDIR": str(temporary)})
    assert result.stdout.strip() == "[1 2 3] 0 1", result.stderr
    assert not list(temporary.iterdir())


def test_the_next_share_sweeps_a_killed_creators_files_and_no_others(temporary):
    program = "import os; from ortdata import OrtDataLoader\n"
    program += "OrtDataLoader([1]).share(); os.kill(os.getpid(), 9)"
    with OrtDataLoader(X).share() as living:
        python(program, env=os.environ | {"TMPDIR": str(temporary)})
        assert len(list(temporary.iterdir())) == 2
        TemporaryFolder().close()
        assert len(list(temporary.iterdir())) == 1
        assert_equal(pickle.loads(pickle.dumps(living)).X_np, X)


@systems.changes_mapped_files
@pytest.mark.parametrize("order", [True, False, "batches"])
def test_a_file_cut_short_in_mid_epoch(order, tmp_path):
    class Cut(callbacks.Callback):
        def on_batch_end(self, run):
            os.truncate(next(tmp_path.glob("*.npy")), 200)

    def shared():
        return OrtDataLoader(X / 1e5, X / 1e5, batch_size=500, random_iter=order).share(tmp_path)

    batches = iter(shared())
    next(batches)
    Cut().on_batch_end(None)
    with pytest.raises(ValueError, match="holds 200 bytes"):
        next(batches)
    with pytest.raises(ValueError, match="holds 200 bytes"):
        Trainer(layers.sequential([layers.Linear(4)], 4)).fit(shared(), callbacks=[Cut()])


def in_four_jobs(engine, loader):
    if engine == "joblib":
        return joblib.Parallel(4)(joblib.delayed(read_everything)(loader) for _ in range(4))
    with multiprocessing.get_context(engine).Pool(4) as pool:
        return pool.map_async(read_everything, [loader] * 4).get(timeout=120)


@pytest.fixture(scope="module")
def large():
    yield OrtDataLoader(np.ones((50_000, 1000), np.float32), batch_size=500)
    get_reusable_executor(reuse=True).shutdown()


@systems.needs_linux
@pytest.mark.parametrize(
    ("engine", "shares"), [("joblib", True), ("joblib", False), ("spawn", True), ("fork", True)]
)
def test_four_jobs_read_one_copy_of_200_mb(large, engine, shares, temporary):
    with large.share() if shares else large as loader:
        sums, peaks, permissions, paths = zip(*in_four_jobs(engine, loader), strict=True)
    assert sums == (50_000_000,) * 4
    assert max(peaks) < 10e6
    # A shared mapping of one file is one set of pages, however many processes read it.
    assert [flags[-1] for flags in permissions] == ["s"] * 4
    assert len(set(paths)) == 1
    assert files(temporary) == []
