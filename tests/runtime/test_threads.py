import multiprocessing
import os
from functools import cache

import joblib
import onnx
import pytest
from joblib.externals.loky import get_reusable_executor

from ortdata import Trainer
from ortdata._runtime import session
from ortdata._runtime import threads as module
from ortdata._runtime.threads import check_threads, default_threads
from tests.models import blobs, mlp


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 2, 5}, raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(module, "_cores", cache(module._cores.__wrapped__))


def test_the_default_is_every_core_that_the_process_may_use():
    assert default_threads() == 3


@pytest.mark.parametrize(("quota", "threads"), [("150000", 2), ("max", 3), ("800000", 3)])
def test_a_containers_quota_is_obeyed(quota, threads, monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")

    def redirected(function):
        moved = {"/sys/fs/cgroup/cpu.max": tmp_path / "cpu.max"}
        return lambda path, *rest, **named: function(moved.get(path, path), *rest, **named)

    monkeypatch.setattr("builtins.open", redirected(open))
    monkeypatch.setattr(os.path, "exists", redirected(os.path.exists))
    assert default_threads() == threads


@pytest.mark.parametrize("kernels", ["native", "standard"])
@pytest.mark.parametrize(
    ("hidden", "asked", "taken"), [(8, None, 1), (8, 2, 2), (4096, None, 3), (4096, 1, 1)]
)
def test_a_small_step_takes_one_thread_unless_asked(hidden, asked, taken, kernels, monkeypatch):
    loaded, load = [], session.ort.InferenceSession

    def spy(model, options, *rest, **named):
        nodes = onnx.load_from_string(model).graph.node
        ours = [int(node.attribute[0].s.split()[1]) for node in nodes if node.op_type == "Region"]
        loaded.append((options.intra_op_num_threads, ours))
        return load(model, options, *rest, **named)

    trainer = Trainer(mlp(hidden=hidden), "cross_entropy", threads=asked, kernels=kernels)
    monkeypatch.setattr(session.ort, "InferenceSession", spy)
    trainer.step(*blobs())
    # A step that is one region starts no pool of the runtime's.
    assert loaded == [(1, [taken]) if kernels == "native" else (taken, [])]


@pytest.mark.parametrize(("limit", "threads"), [("2", 2), ("0", 3), ("", 3), ("many", 3)])
def test_omp_num_threads_is_obeyed(limit, threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert default_threads() == threads


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_a_joblib_worker_takes_one_thread(backend, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    jobs = [joblib.delayed(default_threads)()] * 2
    threads = joblib.Parallel(2, backend=backend)(jobs)
    # joblib keeps its workers, and later tests must not get ones with this environment.
    get_reusable_executor(reuse=True).shutdown()
    assert threads == [1, 1]


def test_a_pool_worker_takes_one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(default_threads).get(timeout=120) == 1


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True])
def test_a_bad_count_is_refused(threads):
    with pytest.raises(ValueError, match="positive integer or None"):
        check_threads(threads)
