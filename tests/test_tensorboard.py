import pickle

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from ortdata import OrtDataLoader, Trainer, callbacks, optim
from tests.models import blobs, mlp


class Losses(callbacks.Callback):
    def on_fit_begin(self, run):
        self.by_step = {}

    def on_batch_end(self, run):
        self.by_step[run.trainer.steps] = run.loss


def curves(folder):
    """As TensorBoard's own server reads them, which checks each record's CRC."""
    found = {}
    for path in folder.iterdir():
        for event in EventFileLoader(str(path)).Load():
            for value in event.summary.value:
                assert value.metadata.plugin_data.plugin_name == "scalars"
                found.setdefault(value.tag, {})[event.step] = value.tensor.float_val[0]
    return found


def fit(listener):
    data, rate = blobs(90), optim.LinearDecay(0.1, steps=100)
    trainer, loader = (
        Trainer(mlp(), "cross_entropy", optim.SGD(rate)),
        OrtDataLoader(*data, batch_size=10, seed=0),
    )
    return trainer.fit(loader, 2, validation=data, metrics=["accuracy"], callbacks=[listener])


def test_tensorboard_reads_the_history_and_the_steps(tmp_path):
    board = callbacks.TensorBoard(tmp_path / "new" / "logs", every_steps=4)
    history, _ = fit(board), fit(each := Losses())
    found, steps = curves(board.folder), np.arange(4, 19, 4)
    assert found.pop("step/loss") == pytest.approx({n: each.by_step[n] for n in steps})
    assert found.pop("step/learning_rate") == pytest.approx({n: 0.1 - n / 1000 for n in steps})
    assert found == {f"epoch/{k}": pytest.approx({9: a, 18: b}) for k, (a, b) in history.items()}
    assert pickle.loads(pickle.dumps(board)).folder == board.folder
