"""Kills a fit 20 times and then lets it finish. Each run is a fork, which saves its imports."""

import json
import multiprocessing
import random
import time
from pathlib import Path

from ortdata import Trainer, callbacks
from tests.training.fits import X, noisy_trainer, shuffled, y

FOLDER = Path("run")


class Announce(callbacks.Callback):
    """Sends the first step, once the step is compiled: a busy machine takes long over that."""

    def __init__(self, pipe):
        self.pipe, self.first_step = pipe, None

    def on_epoch_begin(self, run):
        self.first_step = run.trainer.steps

    def on_block_end(self, run):
        if self.pipe:
            self.pipe.send(self.first_step)
            self.pipe = None


def fit(epochs, *listeners):
    trainer, reduce = noisy_trainer(), callbacks.ReduceOnPlateau(3, factor=0.9, min_rate=1e-3)
    trainer.fit(shuffled(), epochs, validation=(X, y), callbacks=[reduce, *listeners])
    return trainer


def resumable_fit(epochs, *listeners):
    return fit(epochs, callbacks.Checkpoint(FOLDER, every_steps=2, keep=1), *listeners)


def drafts():
    return list(FOLDER.glob(".*.partial"))


def killed_run(delay, waits_for_a_save):
    """The step that it resumed from, and whether it died in a save."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=resumable_fit, args=(10**6, Announce(sender)))
    child.start()
    sender.close()
    first_step = receiver.recv()
    time.sleep(delay)
    while waits_for_a_save and child.is_alive() and not drafts():
        pass
    child.kill()
    child.join()
    return {"first_step": first_step, "exit": child.exitcode, "in_save": bool(drafts())}


def main():
    fit(1)
    rng = random.Random(0)
    runs = [killed_run(rng.uniform(0, 0.15), index % 2) for index in range(20)]
    epochs = max(Trainer.load(file).epoch for file in FOLDER.glob("*.ckpt")) + 2
    resumable_fit(epochs).save("resumed.ckpt")
    fit(epochs).save("unbroken.ckpt")
    print(json.dumps(runs))


if __name__ == "__main__":
    main()
