import ctypes
import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np
import pytest

from ortdata.data import Container, Dataset, read_hdf5
from tests import systems


def numbers(n):
    return Dataset.from_arrays(np.arange(n))


def pids(n=4):
    return numbers(n).map(lambda _: os.getpid())


def is_alive(pid):
    if systems.IS_WINDOWS:
        system, synchronize = ctypes.windll.kernel32, 0x100000
        process = system.OpenProcess(synchronize, False, int(pid))
        return bool(process) and system.WaitForSingleObject(process, 0) != 0
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def prefetch_threads():
    # On Windows, pytest-timeout has a thread that is named after the test.
    return [x for x in threading.enumerate() if "prefetch" in x.name and "pytest" not in x.name]


@pytest.mark.parametrize("workers", range(4))
def test_batches_and_draws_do_not_depend_on_the_workers(workers):
    plain = numbers(35).shuffle(1).random_map(lambda x, rng: x + rng.random(), 2).batch(8)
    with plain.prefetch(workers=workers) as ds:
        for _ in range(2):
            batches = [batch.tolist() for batch in ds]
            assert [len(batch) for batch in batches] == [8, 8, 8, 8, 3]
            assert batches == [batch.tolist() for batch in plain]


def test_a_thread_works_ahead_by_the_size_and_ends_with_a_break():
    reached, computed = threading.Event(), []

    def note(x):
        computed.append(x)
        if x == 3:
            reached.set()
        return x

    ds = numbers(50).map(note).prefetch(3)
    for _ in ds:
        assert reached.wait(30)
        break
    assert (computed, ds.position, prefetch_threads()) == ([0, 1, 2, 3], 1, [])


def test_workers_last_from_epoch_to_epoch_and_end_with_close():
    with pids().prefetch(workers=2) as ds:
        used = set(ds)
        assert os.getpid() not in used
        assert len(used | set(ds) | set(ds._peek())) == 2
        unfinished = iter(ds)
        next(unfinished)
    assert not any(map(is_alive, used))
    assert prefetch_threads() == []


def test_a_break_stops_even_a_busy_worker():
    for pid in numbers(3).map(lambda x: time.sleep(x * 999) or os.getpid()).prefetch(workers=1):
        assert is_alive(pid)
        break
    assert not is_alive(pid)


def test_workers_end_with_their_dataset():
    (pid,) = pids(1).prefetch(workers=1)
    gc.collect()
    assert not is_alive(pid)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_reaches_the_caller_in_its_place(workers):
    ds, seen = numbers(5).map(lambda x: 6 // (2 - int(x))).prefetch(workers=workers), []
    with pytest.raises(ZeroDivisionError, match="on element 2"):
        seen.extend(ds)
    assert (seen, ds.position) == ([3, 6], 2)


def test_an_exception_that_does_not_pickle_arrives_as_text():
    def fail(_):
        raise ValueError("no such tile", threading.Lock())

    with pytest.raises(RuntimeError, match="no such tile"):
        list(numbers(2).map(fail).prefetch(workers=1))


@systems.sends_signals
def test_a_workers_death_reaches_the_caller():
    ds = numbers(5).map(lambda x: os.kill(os.getpid(), signal.SIGKILL) if x == 2 else x)
    with pytest.raises(RuntimeError, match=r"worker died \(signal 9.*element 2"):
        list(ds.prefetch(workers=1))


def test_a_worker_that_dies_while_it_sends_an_element():
    def doomed(_):
        def send_half(stream, message):
            stream.write(pickle.dumps(message)[:1000])
            stream.flush()
            os._exit(3)

        sys.modules["ortdata.data._prefetch.workers"]._send = send_half
        return np.ones(1000)

    with pytest.raises(RuntimeError, match=r"worker died \(exit code 3"):
        list(numbers(2).map(doomed).prefetch(workers=2))


def test_a_pipeline_that_does_not_pickle_is_refused():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"lock.*workers=0"):
        list(numbers(2).map(lambda x: lock.locked()).prefetch(workers=1))


def test_workers_open_files_for_themselves(tmp_path):
    Container(y=np.arange(3)).to_hdf5(tmp_path / "a.h5")
    np.save(tmp_path / "a.npy", np.arange(3, 6))
    cached = Dataset.from_arrays({"y": np.arange(6, 5006)}).cache(tmp_path / "cache")
    ds = read_hdf5(tmp_path / "a.h5").concatenate(Dataset.from_arrays({"y": tmp_path / "a.npy"}))
    with ds.concatenate(cached).batch(5006).prefetch(workers=1) as ds:
        for _ in range(2):
            assert [batch.y.tolist() for batch in ds] == [list(range(5006))]
            # Windows lets nobody shorten a mapped file.
            if not systems.IS_WINDOWS:
                next(tmp_path.glob("cache/*/0.values")).write_bytes(b"")


def test_a_script_needs_no_main_guard_and_may_print(tmp_path):
    (tmp_path / "script.py").write_text(
        "from ortdata.data import Dataset\n"
        "ds = Dataset.from_arrays([1, 2]).map(lambda x: print('mapped') or x * 2)\n"
        "running = iter(ds.repeat().prefetch(workers=1))\n"
        "print(next(running), next(running))\n"
    )
    done = subprocess.run(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    # The runtime says so under Wine.
    said = done.stderr.replace("Failed to create DXGI factory.", "")
    assert (done.returncode, done.stdout, set(said.split())) == (0, "2 4\n", {"mapped"})
    assert os.listdir(tmp_path) == ["script.py"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_share_one_copy_of_the_arrays(tmp_path, monkeypatch):
    def private_bytes(batch):
        scratch[:] = batch.x.sum()
        with open("/proc/self/status") as status:
            private = next(line for line in status if line.startswith("RssAnon"))
        return np.array([scratch[0], 1024 * int(private.split()[1])])

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    x, scratch = np.ones((50_000, 2000), np.float32)[:, ::2], np.zeros(1000)
    with Dataset.from_arrays({"x": x}).batch(500).map(private_bytes).prefetch(workers=2) as ds:
        sums, private = np.array(list(ds)).T
        assert len(list(tmp_path.glob("ortdata-*"))) == 1
    assert sums.tolist() == [500_000] * 100
    assert private.max() < x.nbytes / 2
    assert not list(tmp_path.glob("ortdata-*"))
