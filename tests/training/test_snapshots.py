"""The copy of a large state, which a diverged fit returns to, lies on disk."""

import pickle
import tempfile

import numpy as np
import pytest

from ortdata import DivergenceError, Trainer, callbacks, optim
from ortdata._backends import state
from tests import systems
from tests.models import assert_same_parameters, blobs, mlp


class Derail(callbacks.Callback):
    def on_batch_end(self, run):
        if run.trainer.steps == 4:
            run.trainer.learning_rate = 1e38


@pytest.mark.parametrize("kernels", ["native", "standard"])
@pytest.mark.parametrize("disk", ["free", pytest.param("full", marks=systems.needs_linux)])
def test_a_diverged_fit_returns_to_its_last_epoch(monkeypatch, tmp_path, kernels, disk):
    files = []

    def temporary_file():
        files.append(open("/dev/full" if disk == "full" else tmp_path / "copy", "w+b"))  # noqa: SIM115
        return files[-1]

    trainer, wanted = (Trainer(mlp(), "poisson", optim.Adam(), kernels=kernels) for _ in range(2))
    X, _ = blobs()
    batches = [(X, abs(X[:, :3]))] * 3
    wanted.fit(batches)
    monkeypatch.setattr(state, "_MAX_SNAPSHOT_IN_MEMORY", 0)
    monkeypatch.setattr(tempfile, "TemporaryFile", temporary_file)
    with pytest.raises(DivergenceError, match="before epoch 2"):
        trainer.fit(batches, 2, callbacks=[Derail()])
    assert [file.closed for file in files] == [True, True]
    trainer.learning_rate = wanted.learning_rate
    assert trainer.step(*batches[0]) == wanted.step(*batches[0])
    assert_same_parameters(trainer, wanted, 1e-7)


def test_a_snapshot_in_a_file_restores_the_zeros_that_it_leaves_out(monkeypatch):
    monkeypatch.setattr(state, "_MAX_SNAPSHOT_IN_MEMORY", 0)
    monkeypatch.setattr(state, "_GLANCE", 0)
    trainer = Trainer(mlp(), "cross_entropy", optim.Adam())
    before = trainer._state.read(slots=True)
    with trainer._state.snapshot() as restore:
        trainer.step(*blobs())
        restore()
    np.testing.assert_equal(trainer._state.read(slots=True), before)


@pytest.mark.parametrize("disk", ["free", pytest.param("full", marks=systems.needs_linux)])
def test_the_best_weights_come_back_from_a_file(monkeypatch, tmp_path, disk):
    class Copy(callbacks.Callback):
        def on_epoch_begin(self, run):
            self.stopper = pickle.loads(pickle.dumps(stopper))

    trainer, wanted = (Trainer(mlp(), "cross_entropy", optim.Adam(0.1)) for _ in range(2))
    X, y = blobs()
    wanted.fit([(X, y)])
    monkeypatch.setattr(state, "_MAX_SNAPSHOT_IN_MEMORY", 0)
    if disk == "full":
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "w+b"))  # noqa: SIM115
    # No later epoch improves by so much.
    stopper, copy = callbacks.EarlyStopping(min_delta=100), Copy()
    trainer.fit([(X, y)], 3, callbacks=[stopper, copy, callbacks.Checkpoint(tmp_path)])
    assert_same_parameters(trainer, wanted)
    np.testing.assert_equal(copy.stopper.state_dict()["weights"], wanted.get_parameters())
    assert isinstance(trainer._state.keep(), dict) == (disk == "full")
