"""One model on several ranks, under a real mpiexec. The jobs are in rank_jobs.py."""

import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from ortdata import Trainer
from tests import systems
from tests.models import assert_same_parameters, mlp
from tests.training import rank_jobs
from tests.training.fits import ROOT, run_python
from tests.training.rank_jobs import ALONE, EQUAL_TO_ONE_PROCESS

pytestmark = systems.runs_mpich

# The mpich wheel puts it beside the interpreter.
MPIEXEC = Path(sys.executable).with_name("mpiexec")
# A job that hangs is ended by mpiexec, and all messages go through shared memory.
SETTINGS = {"MPIEXEC_TIMEOUT": "60", "UCX_TLS": "self,sm"}
# Waiting ranks otherwise spin, and there may be more of them than cores.
SETTINGS["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"


def mpiexec(ranks, *arguments, folder):
    done = run_python(*arguments, folder=folder, launcher=[MPIEXEC, "-n", str(ranks)], **SETTINGS)
    assert "TIMED OUT" not in done.stdout + done.stderr
    return done


def run_jobs(ranks, names, folder):
    """Each job's results, by rank."""
    done = mpiexec(ranks, "-m", rank_jobs.__name__, *names, folder=folder)
    assert done.returncode == 0, done.stderr
    found = [pickle.loads((folder / f"rank-{k}.pkl").read_bytes()) for k in range(ranks)]
    return {name: [results[name] for results in found] for name in names}


def assert_close(found, expected, tolerance=1e-12):
    assert found["steps"] == expected["steps"]
    assert_same_parameters(found["weights"], expected["weights"], tolerance)
    for name in ("loss", "val_loss"):
        np.testing.assert_allclose(found.get(name, []), expected.get(name, []), rtol=tolerance)


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """The folder of a job of two ranks, one of which was killed in the second epoch."""
    folder = tmp_path_factory.mktemp("ranks")
    assert mpiexec(2, "-m", rank_jobs.__name__, "is_killed", folder=folder).returncode != 0
    shutil.copy(folder / "killed" / "step-000000007.ckpt", folder / "middle.ckpt")
    return folder


@pytest.fixture(scope="module")
def results(killed, tmp_path_factory):
    folder = shutil.copytree(killed, tmp_path_factory.mktemp("three"), dirs_exist_ok=True)
    names = [job.__name__ for job in EQUAL_TO_ONE_PROCESS]
    names += ["shared_errors", "resumed", "loaded", "resumed_exactly", "output", "messages"]
    return run_jobs(3, names, folder)


def assert_all_close(by_rank, expected):
    assert_close(by_rank[0], expected)
    for other in by_rank[1:]:
        assert_close(other, by_rank[0], tolerance=0)


@pytest.mark.parametrize("job", EQUAL_TO_ONE_PROCESS)
def test_three_ranks_equal_one_process(job, results):
    assert_all_close(results[job.__name__], job(ALONE))


def unbroken():
    return rank_jobs.fitted(ALONE, rank_jobs.share(ALONE), 3)


@pytest.mark.parametrize("how", ["resumed", "loaded"])
def test_a_job_of_two_ranks_goes_on_with_three(how, results):
    assert_all_close(results[how], unbroken())


def test_a_job_of_two_ranks_goes_on_without_mpi(killed, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(killed, tmp_path / "copy"))
    assert_close(rank_jobs.resumed(ALONE), unbroken())


def test_on_as_many_ranks_it_goes_on_to_the_same_bits(results):
    for pairs in results["resumed_exactly"]:
        for whole, resumed in pairs:
            assert_close(resumed, whole, tolerance=0)


def test_rank_0_alone_logs_and_saves(results):
    (log, files), *others = results["output"]
    assert "epoch 1/1" in log
    assert files == ["best.ckpt", "final.ckpt", "step-000000005.ckpt"]
    assert others == [("", [])] * 2


def test_a_step_is_one_all_reduce(results):
    assert results["messages"] == [{"Allreduce": 10}] * 3


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("model", "Rank 1 gives Trainer another `model`"),
        ("optimizer", "Rank 1 gives Trainer another `optimizer`"),
        ("epochs", "all must give the same"),
        ("shard", "do not hold each row once"),
        ("batch_size", "batch_size=8, but this loader has batch_size=9"),
        ("file", "it is a folder"),
        ("divergence", "diverged"),
    ],
)
def test_a_fault_that_all_ranks_see_is_raised_on_each(fault, message, results):
    assert all(message in errors[fault] for errors in results["shared_errors"])


@pytest.mark.stock_only
@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("raises_and_catches", "ZeroDivisionError.*Rank 1 failed in fit"),
        ("has_bad_data", "X holds NaN.*Rank 1 failed in fit"),
        ("cannot_save", "taken.*Rank 0 failed in fit"),
        ("evaluates_alone", "Every rank must make the same calls"),
        ("raises_before_its_trainer", "Rank 1 ended with an exception"),
        ("exits_before_its_trainer", "Rank 1 ended before it made its Trainer"),
        ("exits_before_the_fit", "rank 0 is at fit, rank 1 is at the end of the program"),
    ],
)
def test_a_rank_that_fails_ends_the_job(job, message, tmp_path):
    done = mpiexec(2, "-m", rank_jobs.__name__, job, folder=tmp_path)
    assert done.returncode != 0
    assert re.search(message, done.stderr, re.DOTALL), done.stderr


def test_comm_is_a_communicator():
    with pytest.raises(TypeError, match=r"MPI\.COMM_WORLD"):
        Trainer(mlp(), comm=2)


@pytest.mark.stock_only
def test_the_example_learns_and_resumes(tmp_path):
    example = ROOT / "examples" / "mpi_train.py"
    first = mpiexec(2, example, "--epochs", "10", folder=tmp_path)
    second = mpiexec(1, example, folder=tmp_path)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert re.findall(r"epoch (\d+)", first.stdout + second.stdout) == list(map(str, range(1, 21)))
    assert float(re.search("Test accuracy: (.*)", second.stdout)[1]) >= 0.96
    assert (tmp_path / "digits.onnx").exists()
