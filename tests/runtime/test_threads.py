import multiprocessing
import os

import joblib
import pytest
from joblib.externals.loky import get_reusable_executor

from ortdata._runtime.threads import check_threads, default_threads


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 2, 5}, raising=False)


def test_the_default_is_every_core_that_the_process_may_use():
    assert default_threads() == 3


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
