"""One model on three hosts, over TCP and with no folder in common. hosts.sh makes the hosts."""

import json
import pickle
import subprocess
from pathlib import Path

import pytest

from tests.training import rank_jobs
from tests.training.fits import run_python
from tests.training.test_mpi import MPIEXEC, SETTINGS, assert_all_close, unbroken

pytestmark = pytest.mark.slow

UNSHARE = ["unshare", "--map-root-user", "--net", "--mount-proc", "--pid", "--kill-child"]


def on_hosts(job, folder):
    launcher = [*UNSHARE, Path(__file__).with_name("hosts.sh")]
    settings = SETTINGS | {"MPIEXEC": str(MPIEXEC)}
    done = run_python("-m", rank_jobs.__name__, job, folder=folder, launcher=launcher, **settings)
    assert "TIMED OUT" not in done.stdout + done.stderr
    assert (folder / "survivors.txt").read_text() == "", done.stderr
    return done


def test_a_killed_rank_ends_the_job_and_it_resumes(tmp_path):
    if subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("This machine does not let users make namespaces.")

    killed = on_hosts("is_killed", tmp_path)
    assert killed.returncode != 0
    assert "BAD TERMINATION" in killed.stdout + killed.stderr
    first, *others = hosts = sorted((tmp_path / "hosts").iterdir())
    assert (first / "killed" / "step-000000007.ckpt").exists()
    assert [list(host.iterdir()) for host in others] == [[], []]

    resumed = on_hosts("resumed", tmp_path)
    assert resumed.returncode == 0, resumed.stderr
    results = [(host / f"rank-{rank}.pkl").read_bytes() for rank, host in enumerate(hosts)]
    assert_all_close([pickle.loads(result)["resumed"] for result in results], unbroken())
    ports = json.loads((tmp_path / "ports.json").read_text())
    # Each host sends at least the 67 float64 gradients of each of the 7 steps that were left.
    assert [port["stats64"]["rx"]["bytes"] > 7 * 67 * 8 for port in ports] == [True] * 3
