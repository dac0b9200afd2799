"""Many jobs on a real Ray, which listens on the loopback address alone."""

import pickle
import re
import tempfile

import pytest

from tests import systems
from tests.training.fits import assert_same_run, run_python

pytestmark = [pytest.mark.stock_only, systems.runs_ray]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        # At Ray's own low priority, its workers would starve beside other tests.
        settings = {"RAY_TMPDIR": short, "RAY_worker_niceness": "0"}
        done = run_python("-m", "tests.training.ray_jobs", folder=folder, **settings)
    assert done.returncode == 0, done.stderr
    return pickle.loads((folder / "results.pkl").read_bytes())


def test_the_grid_search_example(results):
    assert results["search"].count("hidden_layer_sizes") == 4
    assert float(re.search("Test accuracy: (.*)", results["search"])[1]) >= 0.96


def test_the_tasks_example(results):
    slowest, *others = map(float, re.findall("accuracy (.*)", results["tasks"]))
    assert len(others) == 2
    assert slowest < 0.95 < min(others)


def test_tasks_train_from_the_store_with_no_copy_and_one_thread(results):
    probe = results["probe"]
    assert probe["address"] == "127.0.0.1"
    for task in probe["tasks"]:
        assert task["is_shared"]
        assert task["threads"] == 1
        assert_same_run(task["trainer"], probe["local"])
