import numpy as np
import pytest

from ortdata import OrtDataLoader, Trainer, callbacks, optim
from ortdata.training._stepper import Stepper
from tests.models import linear

ONES = np.ones((4, 1))


def climbing():
    """Each epoch adds 1 to the only weight, which is also the prediction."""
    return Trainer(linear([[0.0]]), lambda z, y: abs(z - y), optim.SGD(0.5))


def rows():
    return OrtDataLoader(ONES, 100 * ONES, batch_size=2)


class Log(callbacks.Callback):
    def __init__(self):
        self.events = []

    def on_fit_begin(self, run):
        self.events.append("fit")

    def on_epoch_begin(self, run):
        self.events.append(f"epoch {run.epoch} of {run.epochs}")

    def on_batch_end(self, run):
        self.events.append((run.batch, run.batches, run.loss))

    def on_epoch_end(self, run):
        self.events.append(run.history["loss"][run.epoch])

    def on_fit_end(self, run):
        self.events.append("end")


def test_events_come_in_order():
    climbing().fit(rows(), 2, callbacks=[log := Log()])
    first, second = [(1, 2, 100), (2, 2, 99.5), 99.75], [(1, 2, 99), (2, 2, 98.5), 98.75]
    assert log.events == ["fit", "epoch 0 of 2", *first, "epoch 1 of 2", *second, "end"]


def test_batches_run_in_blocks_unless_a_callback_listens(monkeypatch):
    sizes, run = [], Stepper.run

    def counting(self, batches):
        sizes.append(len(batches.block.starts))
        run(self, batches)

    monkeypatch.setattr(Stepper, "run", counting)
    climbing().fit(rows(), callbacks=[callbacks.EarlyStopping()], verbose=True)
    climbing().fit(rows(), callbacks=[Log()])
    assert sizes == [2, 1, 1]


def test_a_callback_can_stop_inside_an_epoch():
    class Stop(callbacks.Callback):
        def on_batch_end(self, run):
            run.stop()

    assert climbing().fit(rows(), 5, callbacks=[Stop()])["loss"] == [100]


@pytest.mark.parametrize(("restore_best", "weight"), [(True, 3), (False, 5)])
def test_early_stopping(restore_best, weight):
    trainer, stopper = climbing(), callbacks.EarlyStopping(2, restore_best=restore_best)
    history = trainer.fit(rows(), 50, validation=(ONES, 3 * ONES), callbacks=[stopper])
    assert history["val_loss"] == [2, 1, 0, 1, 2]
    assert stopper.best_epoch == 2
    assert trainer.predict([[1.0]]).item() == weight


def test_the_best_weights_are_restored_when_the_epochs_run_out():
    trainer = climbing()
    trainer.fit(rows(), 4, validation=(ONES, 3 * ONES), callbacks=[callbacks.EarlyStopping(9)])
    assert trainer.predict([[1.0]]).item() == 3


@pytest.mark.parametrize("options", [{"min_delta": 10}, {"mode": "max"}])
def test_what_counts_as_an_improvement(options):
    history = climbing().fit(rows(), 50, callbacks=[callbacks.EarlyStopping(2, **options)])
    assert len(history["loss"]) == 3


def test_an_unknown_quantity_cannot_be_monitored():
    with pytest.raises(ValueError, match="give `validation`"):
        climbing().fit(rows(), callbacks=[callbacks.EarlyStopping(monitor="val_loss")])


def test_reduce_on_plateau():
    trainer, reduce = climbing(), callbacks.ReduceOnPlateau(2, factor=0.5, min_rate=0.2)
    history = trainer.fit(rows(), 8, validation=(ONES, ONES), callbacks=[reduce])
    assert history["learning_rate"] == [0.5, 0.5, 0.5, 0.25, 0.25, 0.2, 0.2, 0.2]
    assert trainer.predict([[1.0]]).item() == pytest.approx(2 * sum(history["learning_rate"]))


def test_the_progress_bar(capsys):
    climbing().fit(rows(), 3, validation=(ONES, ONES), verbose=True)
    last = capsys.readouterr().err.strip().split("\r")[-1]
    assert all(part in last for part in ["epoch 3/3", "6/6", "loss=97.75", "val_loss=2"])


def test_history_plots_the_losses():
    history = climbing().fit(rows(), 3, validation=(ONES, ONES))
    curves = {line.get_label(): list(line.get_ydata()) for line in history.plot().lines}
    assert curves == {"loss": history["loss"], "val_loss": [0, 1, 2]}
