"""`ortdata train --checkpoint`."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pandas as pd
import pytest

from ortdata import layers
from ortdata.tabular import _examples
from tests import systems
from tests.cli.tables import orders

ROOT = Path(__file__).parents[2]
TRAIN = "train t.csv --target price --ignore size "


def saved_steps():
    return max((int(path.stem[5:]) for path in Path("run").glob("step-*.ckpt")), default=0)


def kill_after(steps, line, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    with subprocess.Popen([sys.executable, "-m", "ortdata", *line.split()]) as child:
        while child.poll() is None and saved_steps() < steps:
            time.sleep(0.002)
        child.kill()
    assert child.returncode == (1 if systems.IS_WINDOWS else -signal.SIGKILL)


def test_a_killed_run_ends_with_the_unbroken_runs_bits(ortdata, monkeypatch):
    # An epoch has 1,300 steps, so the first kill falls inside one.
    orders(1300).to_csv("t.csv", index=False)
    line = TRAIN + "--batch-size 1 --epochs 4 --checkpoint run --out m.onnx"
    for steps in (1000, 2600):
        kill_after(steps, line, monkeypatch)
    assert sorted(path.name for path in Path().iterdir()) == ["run", "t.csv"]
    resumed = ortdata(line)
    unbroken = ortdata(TRAIN + "--batch-size 1 --epochs 4 --out whole.onnx")
    assert Path("m.onnx").read_bytes() == Path("whole.onnx").read_bytes()
    assert "epoch 2" not in resumed.err
    assert resumed.err.splitlines()[-1] == unbroken.err.splitlines()[-1]


def test_more_epochs_continue_to_the_same_early_stop(ortdata, monkeypatch):
    monkeypatch.setattr(_examples, "_SMALL_BYTES", 0)
    orders(100).to_csv("t.csv", index=False)
    line = TRAIN + "--batch-size 2 --learning-rate 0.03 "
    epochs = ortdata(line + "--out whole.onnx").err.count("val_loss")
    assert 10 < epochs < 200
    # By then the rate has been lowered, and the best weights are an earlier epoch's.
    ortdata(line + f"--out m.onnx --checkpoint run --epochs {epochs - 2}")
    for trained in (2, 0):
        printed = ortdata(line + "--out m.onnx --checkpoint run --plot curves.svg")
        assert printed.err.count("val_loss") == trained
        assert f"Trained for {epochs} epochs" in printed.out
        assert Path("m.onnx").read_bytes() == Path("whole.onnx").read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--seed 1", "differs in --seed"),
        ("--validation 0.1 --learning-rate 1", "differs in --learning-rate and --validation"),
        (lambda: orders(50, seed=1).to_csv("t.csv", index=False), "differs in DATA"),
        (lambda: Path("run/run.json").write_text("{"), "no whole run.json"),
        (lambda: max(Path("run").glob("*.ckpt")).write_bytes(b"PK"), "damaged"),
        ("--checkpoint t.csv", "which is a file"),
    ],
)
def test_another_run_is_refused(ortdata, change, message):
    orders(50).to_csv("t.csv", index=False)
    line = TRAIN + "--out m.onnx --checkpoint run --epochs "
    ortdata(line + "1")
    flags = change if isinstance(change, str) else ""
    if callable(change):
        change()
    before = {path: path.read_bytes() for path in [Path("m.onnx"), *Path("run").iterdir()]}
    assert message in ortdata.error(f"{line} 2 {flags}")
    assert before == {path: path.read_bytes() for path in before}


def test_another_starting_model_is_refused(ortdata):
    Path("t.csv").write_text("a,y\n" + "".join(f"{n},{n / 3}\n" for n in range(30)))
    line = "train t.csv --target y --model start.onnx --out m.onnx --checkpoint run --epochs 1"
    onnx.save(layers.sequential([layers.Linear(1)], 1, seed=0), "start.onnx")
    ortdata(line)
    onnx.save(layers.sequential([layers.Linear(1)], 1, seed=1), "start.onnx")
    assert "differs in --model" in ortdata.error(line)


def test_a_run_in_format_1_resumes_with_its_own_network(ortdata):
    shutil.copytree(ROOT / "tests/stored/table-run-1", ".", dirs_exist_ok=True)
    line = TRAIN + "--out m.onnx --checkpoint run --epochs "
    assert "differs in --seed" in ortdata.error(line + "6 --seed 1")
    ortdata(line + "3")
    assert ortdata(line + "6").err.count("val_loss") == 3
    ortdata("predict m.onnx t.csv --out p.csv")
    # What the release that wrote the folder gives, when it goes on.
    expected = [5204.3276, 5208.3402, 5205.7845]
    assert pd.read_csv("p.csv").prediction[:3].tolist() == pytest.approx(expected, abs=0.01)


# The expected values are those of the release that wrote the folders.
@pytest.mark.parametrize(
    ("data", "flags", "epochs", "expected"),
    [
        (
            "t.csv.gz",
            "--target price --checkpoint run --epochs 2",
            1,
            [5257.5661, 5056.5918, 5320.4704, 5133.1838],
        ),
        (
            "u.csv",
            "--target y --model start.onnx --checkpoint tuning --epochs 5",
            3,
            [0.3129024, 0.4020491, 0.4789433, 0.6500533],
        ),
    ],
)
def test_a_run_in_format_2_resumes(ortdata, data, flags, epochs, expected):
    shutil.copytree(ROOT / "tests/stored/table-run-2", ".", dirs_exist_ok=True)
    assert ortdata(f"train {data} {flags} --out m.onnx").err.count("val_loss") == epochs
    ortdata(f"predict m.onnx {data} --out p.csv")
    assert pd.read_csv("p.csv").prediction[:4].tolist() == pytest.approx(expected, rel=1e-5)
