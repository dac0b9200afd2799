"""The run of `stored/guesses-2.ckpt`, whose release found other parameters in this file."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from ortdata import OrtDataLoader, Trainer, callbacks, optim
from tests.importer.files import normal, parse


def new_trainer():
    """As TorchScript writes a copied layer, a scalar parameter and the bins of a box."""
    body = """V = Identity(W) a = MatMul(X, W) b = MatMul(a, V)
        c = Mul(b, scale) p = Softmax(c) Y = MatMul(p, bins)"""
    weights = {"W": (4, 4), "scale": np.float32(0.5), "bins": np.arange(4, dtype="f")[:, None]}
    model = parse(body, "(float[N, 4] X) => (float[N, 1] Y)", **weights)
    for node, name in zip(model.graph.node, ["Identity_0", "/0/a", "/1/b", "/Mul"], strict=False):
        node.name = name
    model.producer_name = "pytorch"
    return Trainer(model, optimizer=optim.Adam(0.1), seed=0, threads=1)


def rows():
    return OrtDataLoader(normal(8, 4), normal(8, 1, seed=5), batch_size=4, seed=0)


def test_a_stored_fit_resumes_with_the_parameters_that_it_had(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "guesses-2.ckpt"
    shutil.copy(stored, tmp_path / "step-000000004.ckpt")
    loaded, rerun = Trainer.load(stored), new_trainer()
    assert sorted(rerun.trainable) == ["V", "W", "scale"]
    loaded.fit(rows(), 2)
    rerun.fit(rows(), 4, callbacks=[callbacks.Checkpoint(tmp_path)])
    for trainer in (pickle.loads(pickle.dumps(loaded)), rerun):
        assert trainer.trainable == ["W", "bins"]
        # The losses that its release gives for all four epochs. It saved the file after two.
        assert trainer.history["loss"] == pytest.approx(
            [1.21278, 0.53919, 0.394, 0.28768], rel=1e-4
        )
        trainer.trainable = None
        assert trainer.trainable == ["W", "bins"]
