"""The simulator of many cores, and the trace that it reads."""

import pytest

from benchmarks.simulator import Job, Machine, Timed, record, simulate
from ortdata import Trainer
from tests.models import assert_same_parameters, blobs, mlp


def test_a_thread_that_is_free_takes_the_last_task_of_another():
    # The second thread takes 3 at the time 3, while the first is still on its first task.
    assert Job(2, [5, 2, 3, 1, 1, 1]).seconds() == 7


def test_serial_time_barriers_waking_and_bandwidth_all_count():
    machine = Machine(barrier=0.25, waking=0.5, bandwidth=2**18, cache=2**20)
    step = [
        Timed("serial", 3),
        Timed("woken", 0, [Job(4, [1] * 8)]),
        Timed("awake", 0, [Job(2, [1] * 2)]),
        Timed("streamed", 0, [Job(2, [1] * 2)], [(0, 2**21)]),
        Timed("cached", 0, [Job(2, [1] * 2)], [(2**20, 2**20)]),
    ]
    wanted = {"serial": 3, "woken": 3, "awake": 1.25, "streamed": 4, "cached": 1.25}
    assert simulate(step, machine) == pytest.approx(wanted)


def test_a_recorded_step_is_a_real_one_whose_update_is_two_jobs():
    recorded, plain = (
        Trainer(mlp(hidden=30_000), "cross_entropy", threads=4, kernels="native") for _ in "ab"
    )
    step = record(recorded, *blobs(), repeats=1)
    for _ in range(2):
        plain.step(*blobs())
    assert_same_parameters(recorded, plain)
    (update,) = (timed for timed in step if timed.kernel == "commit")
    assert [job.threads for job in update.jobs] == [4, 4]
    assert 4 * 30_000 * 4 in {length for _, length in update.views}
