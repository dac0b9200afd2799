"""A fit of format 2 resumes, though its release freed the batch axis with other nodes."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from ortdata import OrtDataLoader, Trainer, optim
from ortdata.callbacks import Checkpoint

TEXT = """<ir_version: 10, opset_import: ["": 21]>
g (float[2, 1, 2] X) => (float[2, 2, 1] y)
<float[2, 1, 2] token = {0.31234, -0.72345, 0.31234, -0.72345}, float[2, 1] W = {0.53456, 0.24567}>
{
    joined = Concat <axis = 1> (token, X)
    half = Constant <value_float = 0.5> ()
    scaled = Mul(joined, half)
    hidden = Tanh(scaled)
    y = MatMul(hidden, W)
}"""


def fit(folder, epochs, text=TEXT):
    X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(4, 1, 2)
    trainer = Trainer(onnx.parser.parse_model(text), optimizer=optim.SGD(0.3), seed=0)
    rows = OrtDataLoader(X, X.reshape(4, 2, 1), batch_size=2, seed=0)
    return trainer.fit(rows, epochs, callbacks=[Checkpoint(folder)])["loss"]


@pytest.fixture
def folder(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "stored/token-2.ckpt", tmp_path / "step-000000002.ckpt")
    return tmp_path


def test_it_resumes_to_the_losses_of_its_release(folder):
    assert fit(folder, 3) == pytest.approx([0.3048, 0.28359, 0.27696], rel=1e-4)


@pytest.mark.parametrize(
    "edit", [("Tanh", "Sin"), ("= 0.5>", "= 0.25>"), ("(token, X)", "(X, token)")], ids=str
)
def test_another_model_is_still_refused(folder, edit):
    with pytest.raises(ValueError, match="another model"):
        fit(folder, 3, TEXT.replace(*edit))
