"""The entry point, and `inspect`."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from ortdata import Trainer
from tests import systems

ROOT = Path(__file__).parents[2]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "ortdata", "train", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--target COLUMN" in done.stdout
    assert "argparse" in done.stderr
    assert not re.search("numpy|onnx|pandas", done.stderr)


def test_misuse(ortdata):
    assert "required: COMMAND" in ortdata.error("")
    assert "required: --target, --out" in ortdata.error("train t.csv")


def test_inspect_a_trained_model(ortdata, trained):
    report = re.sub(" +", " ", ortdata(f"inspect {trained}/size.onnx").out)
    assert "Predicts 'size': classes 'large', 'small'" in report
    assert re.search(r"\n day string \[\w+\] date\n", report)
    assert re.search(r"\n probabilities float32 \[\w+, 2\]\n", report)
    assert "values train (100.0%)" in report
    assert "Nothing would stop training" in report
    chosen = ortdata(f"inspect {trained}/size.onnx --trainable *bias --trainable !*.0.*").out
    assert re.findall(r"(network\S+) .* yes", chosen) == ["network.1.bias", "network.2.bias"]


def test_inspect_names_what_would_stop_training(ortdata):
    text = """<ir_version: 8, opset_import: ["" : 17, "mine" : 1]>
    g (float[N, 2] x) => (float[N, 2] y) <float[2] w = {1, 2}> { z = Mul(x, w) y = mine.Odd(z) }"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    report = ortdata("inspect m.onnx").out
    assert re.search(r"\nw +\[2\] +2 +no", report)
    assert re.search(r"Training would stop: .*mine\.Odd", report)


def save(inputs, body):
    text = f"""<ir_version: 8, opset_import: ["" : 17]>
    g ({inputs}) => (float[N, M] y) <float[1] w = {{2}}> {{ {body} }}"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")


def test_inspect_finds_a_batch_that_the_file_takes(ortdata):
    body = "s = Constant<value_ints = [-1, {}]>() z = Mul(x, w) y = Reshape(z, s)"
    save("float[N, L] x", body.format(64))
    assert "Nothing would stop training" in ortdata("inspect m.onnx").out
    save("float[N, L] x", body.format(13))
    assert "Whether it trains is unknown" in ortdata("inspect m.onnx").out


def test_inspect_gives_an_image_few_channels(ortdata):
    body = "o = Constant<value = float[1, 3, 1, 1] {1, 2, 3}>() c = Conv(x, o) z = Mul(c, w)"
    save("float[N, C, H, W] x", f"{body} y = Flatten(z)")
    assert "Nothing would stop training" in ortdata("inspect m.onnx").out


@pytest.mark.parametrize("op", ["Round", "Sign", "Hardmax"])
def test_inspect_does_not_call_a_file_trainable_whose_gradients_are_0(ortdata, op):
    save("float[N, M] x", f"z = Mul(x, w) y = {op}(z)")
    assert "every gradient was 0" in ortdata("inspect m.onnx").out


def test_inspect_does_not_call_a_file_trainable_whose_step_fails(ortdata, monkeypatch):
    def fail(*_):
        raise RuntimeError("no such kernel")

    save("float[N, M] x", "y = Mul(x, w)")
    monkeypatch.setattr(Trainer, "step", fail)
    assert "Training would stop: no such kernel" in ortdata("inspect m.onnx").out


def test_a_later_format_is_refused(ortdata, trained):
    model = onnx.load(trained / "size.onnx")
    onnx.helper.set_model_props(model, {"ortdata.table": '{"version": 99}'})
    onnx.save(model, "m.onnx")
    assert "Upgrade ortdata" in ortdata.error("inspect m.onnx")


def command(line):
    return [sys.executable, "-m", "ortdata", *line.split()]


@systems.sends_signals
def test_a_closed_terminal_leaves_no_file(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    line = f"train {trained}/orders.csv --target price --batch-size 1 --out {tmp_path}/m.onnx"
    # The tests themselves may run under nohup.
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with subprocess.Popen(command(line), cwd=ROOT, stdout=subprocess.PIPE) as child:
        signal.signal(signal.SIGHUP, previous)
        child.stdout.readline()
        assert list(tmp_path.glob("ortdata-*"))
        child.send_signal(signal.SIGHUP)
        assert child.wait() == 128 + signal.SIGHUP
    assert not [*tmp_path.glob("ortdata-*"), *tmp_path.glob("*m.onnx*")]


@systems.has_special_files
def test_a_log_is_not_replaced_through_dev_stdout(trained, tmp_path):
    line = f"predict {trained}/price.onnx {trained}/orders.csv --out /dev/stdout"
    (tmp_path / "log").write_text("earlier\n")
    with (tmp_path / "log").open("a") as log:
        subprocess.run(command(line), cwd=ROOT, stdout=log, stderr=log, check=False)
    assert (tmp_path / "log").read_text().startswith("earlier\nortdata: error: --out: Cannot")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out m.png --plot m.png", "--out and --plot both need m.png"),
        ("--out run --checkpoint run", "--out and --checkpoint both need run"),
        ("--out run --cache run/cache", "--out and --cache both need run"),
        ("--out m.onnx --cache t.csv", "--cache is t.csv, which is a file"),
    ],
)
def test_outputs_that_collide_are_refused_before_training(ortdata, flags, message):
    Path("t.csv").write_text("a,y\n" + "1,1.5\n2,2.5\n" * 9)
    assert message in ortdata.error(f"train t.csv --target y {flags}")
    assert [path.name for path in Path().iterdir()] == ["t.csv"]


def test_a_comment_column_is_not_left_out_in_silence(ortdata):
    Path("t.csv").write_text("a:age,#rooms,y\n" + "1,3,1.5\n2,4,2.5\n" * 9)
    assert "'#': '#rooms'" in ortdata("train t.csv --target y --out m.onnx --epochs 1").err
    Path("t.csv").write_text("a,#rooms,y\n" + "1,3,1.5\n2,4,2.5\n" * 9)
    assert "from 2 columns" in ortdata("train t.csv --target y --out m.onnx --epochs 1").out
