"""`ortdata train --model`: its rate, and what it never does to the model that it was given."""

import re
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from onnx import numpy_helper
from PIL import Image

from ortdata import layers
from tests.cli.test_train import run_alone, score

TUNE = "train t.csv --target y --model start.onnx --out m.onnx "
X = np.random.default_rng(0).standard_normal((400, 8)).astype(np.float32)


def start(gain):
    """A perceptron whose small weights a large gain follows, as after folding BatchNorm."""
    model = layers.sequential([layers.Linear(32), layers.ReLU(), layers.Linear(1)], 8, seed=0)
    for tensor in model.graph.initializer:
        weight = numpy_helper.to_array(tensor) * (1 / gain if tensor.name[0] == "0" else gain)
        if tensor.name != "2.bias":
            tensor.CopyFrom(numpy_helper.from_array(weight.astype(np.float32), tensor.name))
    onnx.save(model, "start.onnx")
    return run_alone("start.onnx", {"X": X})[0].ravel()


def save(y):
    pd.DataFrame(X, columns=[*"abcdefgh"]).assign(y=y).to_csv("t.csv", index=False)


def rate(printed):
    return float(re.search(r"The learning rate is (\S+),", printed.err)[1])


def test_a_delicate_model_gets_a_lower_rate_and_resumes_with_it(ortdata):
    save(start(300) + 0.1 * X[:, 0])
    chosen = ortdata(TUNE + "--epochs 4")
    assert rate(chosen) < 1e-3
    whole = Path("m.onnx").read_bytes()
    assert score(chosen) > max(0.95, score(ortdata(TUNE + "--epochs 4 --learning-rate 0.001")))
    ortdata(TUNE + "--epochs 2 --checkpoint run")
    assert "trial" not in ortdata(TUNE + "--epochs 4 --checkpoint run").err
    assert Path("m.onnx").read_bytes() == whole


def test_a_fresh_model_gets_the_highest_rate(ortdata):
    start(1)
    save(X[:, 0] - X[:, 1])
    printed = ortdata(TUNE + "--epochs 20")
    assert rate(printed) == 1e-3
    assert score(printed) > 0.9


@pytest.mark.parametrize("flags", ["", "--validation 0", "--lora-rank 1"])
def test_the_file_is_never_worse_than_the_one_it_began_from(ortdata, flags):
    save(expected := start(1))
    printed = ortdata(TUNE + f"--epochs 2 --learning-rate 0.5 {flags}")
    assert "keeps the weights that it began with" in printed.err
    assert score(printed) == 1
    np.testing.assert_array_equal(run_alone("m.onnx", {"X": X})[0].ravel(), expected)


@pytest.mark.parametrize("victim", ["start.onnx", "weights.data", "link.onnx", "run/run.json"])
def test_out_never_replaces_an_input(ortdata, victim):
    save(start(1))
    external = {"save_as_external_data": True, "location": "weights.data", "size_threshold": 0}
    onnx.save(onnx.load("start.onnx"), "start.onnx", **external)
    Path("link.onnx").symlink_to("start.onnx")
    ortdata(TUNE + "--epochs 1 --checkpoint run")
    before = Path(victim).read_bytes()
    assert "--out" in ortdata.error(TUNE + f"--epochs 1 --checkpoint run --out {victim}")
    assert Path(victim).read_bytes() == before


def test_no_output_replaces_an_image_that_the_table_names(ortdata):
    for n in range(4):
        Image.new("L", (3, 2), 50 * n).save(f"{n}.png")
    Path("t.csv").write_text("x,y\n" + "".join(f"{n}.png,{n % 2}\n" for n in range(4)))
    assert "--plot" in ortdata.error("train t.csv --target y --out m.onnx --plot 3.png")
    assert Image.open("3.png").size == (3, 2)
