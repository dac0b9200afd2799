import json
import signal

import pytest

from ortdata import Trainer
from tests import systems
from tests.training.fits import assert_same_run, run_python


@systems.forks
@pytest.mark.stock_only
def test_twenty_kills_at_random_moments_change_no_bit(tmp_path):
    done = run_python("-m", "tests.training.killed_runs", folder=tmp_path)
    assert done.returncode == 0, done.stderr
    runs = json.loads(done.stdout)
    assert [run["exit"] for run in runs] == [-signal.SIGKILL] * 20
    assert any(run["in_save"] for run in runs)

    # Runs that began afresh would also end on the right weights.
    starts = [run["first_step"] for run in runs]
    assert starts == sorted(starts)
    assert len(set(starts)) > 3

    resumed, unbroken = (Trainer.load(tmp_path / f"{x}.ckpt") for x in ("resumed", "unbroken"))
    assert_same_run(resumed, unbroken)
    files = {file.name for file in (tmp_path / "run").iterdir()}
    assert files == {"best.ckpt", f"step-{unbroken.steps:09}.ckpt"}
