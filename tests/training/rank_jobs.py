"""What the ranks run: ``mpiexec -n 3 python -m tests.training.rank_jobs JOB...``.

Each rank pickles its results. Given `ALONE` for a communicator, a job is one plain process.
"""

import contextlib
import io
import os
import pickle
import signal
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ortdata import OrtDataLoader, Trainer, callbacks, losses, optim
from ortdata._runtime.devices import SIMULATED
from ortdata.callbacks import Checkpoint
from ortdata.data import Dataset
from tests.models import blobs, mlp
from tests.training.fits import KillAt, noisy_trainer, shuffled

ALONE = SimpleNamespace(rank=0, size=1)
# The last batch of 8 has one row, so all shares of it but one are empty.
X, y = blobs(33)
WEIGHTS = np.random.RandomState(0).uniform(0, 3, 33) * (np.arange(33) % 5 > 0)


def trainer_on(comm, hidden=8, rate=0.05, **options):
    optimizer = optim.ClipByGlobalNorm(optim.Adam(optim.Cosine(rate, 40)), 0.3)
    model, comm = mlp(dtype=np.float64, hidden=hidden), None if comm is ALONE else comm
    return Trainer(model, "cross_entropy", optimizer, penalty=losses.L2(0.01), comm=comm, **options)


def share(comm, weights=WEIGHTS, rows=X, **options):
    """Only rank 0's seed counts."""
    settings = {"batch_size": 8, "seed": comm.rank, "shard": (comm.rank, comm.size)} | options
    return OrtDataLoader(rows, y, weights, **settings)


def outcome(trainer):
    return {"weights": trainer.get_parameters(), "steps": trainer.steps, **trainer.history}


def fitted(comm, data, epochs=2, *listeners, **options):
    trainer = trainer_on(comm)
    trainer.fit(data, epochs, callbacks=listeners, **options)
    return outcome(trainer)


class On(callbacks.Callback):
    def __init__(self, **events):
        vars(self).update(events)


def at_step(step, action):
    return On(on_batch_end=lambda run: action(run) if run.trainer.steps == step else None)


def weighted(comm):
    return fitted(comm, share(comm), validation=share(comm, None))


def unweighted(comm):
    return fitted(comm, share(comm, None), validation=(X, y) if comm.rank == 0 else None)


def a_rank_that_never_has_rows(comm):
    return fitted(comm, share(comm, batch_size=2), 1)


def a_batch_with_no_weight(comm):
    return fitted(comm, share(comm, np.arange(33) // 8 != 1, random_iter=False))


def accumulated(comm):
    if comm is ALONE:
        return fitted(comm, share(comm, batch_size=16))
    return fitted(comm, share(comm), accumulate=2)


def on_a_device(comm):
    """The sums go to the other ranks by way of the host."""
    if comm is ALONE:
        return accumulated(comm)
    trainer = trainer_on(comm, device=SIMULATED)
    trainer.fit(share(comm, device=SIMULATED), 2, accumulate=2)
    return outcome(trainer)


def sharded_dataset(comm):
    """Of 25 rows, rank 0 gets a batch more than the others."""
    rows = Dataset.from_arrays({"X": X[:25], "y": y[:25]}).shuffle(comm.rank)
    return fitted(
        comm, rows.shard(comm.rank, comm.size).batch(12 // comm.size).supervised("X", "y")
    )


def own_batches(comm):
    """Rank k has k + 1 batches, so rank 0 runs out first."""
    held = [[np.arange(3) + 9 * rank + 3 * at for at in range(rank + 1)] for rank in range(3)]
    joined = [np.concatenate([own[at] for own in held[at:]]) for at in range(3)]
    return fitted(comm, [(X[i], y[i]) for i in (joined if comm is ALONE else held[comm.rank])])


def single_steps(comm):
    trainer = trainer_on(comm)
    parts = (np.array_split(np.arange(count), comm.size)[comm.rank] for count in (33, 2, 7))
    found = [trainer.step(X[rows], y[rows], WEIGHTS[rows]) for rows in parts]
    return outcome(trainer) | {"loss": found, "val_loss": [trainer.evaluate(share(comm))]}


def decisions_come_from_rank_0(comm):
    def slow_down(run):
        run.trainer.learning_rate /= 2 + run.rank

    trainer, loader = trainer_on(comm), share(comm)
    trainer.set_parameters({"0.bias": np.full(8, comm.rank)})
    stop = at_step(2 if comm.rank else 7, callbacks.Run.stop)
    trainer.fit(loader, 5, callbacks=[at_step(3, slow_down), stop])
    trainer.fit(loader)
    return outcome(trainer)


def early_stopping_on_rank_0(comm):
    watchers = [callbacks.EarlyStopping(2), callbacks.ReduceOnPlateau(1)] * (comm.rank == 0)
    found = fitted(comm, share(comm), 20, *watchers, validation=(X, (y + 1) % 3))
    assert len(found["loss"]) < 20
    return found


def evaluation_between_steps(comm):
    scores = []
    scoring = On(on_batch_end=lambda run: scores.append(run.trainer.evaluate(share(comm))))
    return fitted(comm, share(comm), 1, scoring) | {"val_loss": scores}


EQUAL_TO_ONE_PROCESS = [
    weighted,
    unweighted,
    a_rank_that_never_has_rows,
    a_batch_with_no_weight,
    accumulated,
    on_a_device,
    sharded_dataset,
    own_batches,
    single_steps,
    decisions_come_from_rank_0,
    early_stopping_on_rank_0,
    evaluation_between_steps,
]


def resumed(comm):
    """From the files of a job that was killed. Starting afresh would fail at the first step."""
    return fitted(comm, share(comm), 3, Checkpoint("killed"), KillAt(1))


def loaded(comm):
    trainer = Trainer.load("missing.ckpt" if comm.rank else "middle.ckpt", comm=comm)
    trainer.fit(share(comm), 2)
    return outcome(trainer)


def resumed_exactly(comm):
    """Pairs of an unbroken and a resumed run with dropout: on shards, and on ranks' own data."""

    def shard():
        return shuffled(comm.rank, shard=(comm.rank, comm.size))

    def own():
        rows = (20, 30, 7)[comm.rank]
        return OrtDataLoader(X[:rows], y[:rows], batch_size=8, seed=comm.rank)

    def pair(name, make_data, step, **options):
        saver, results = Checkpoint(name, every_steps=1, keep=99, keep_best=False), []
        for listeners in ([saver], [saver, KillAt(1)]):
            trainer = noisy_trainer(seed=comm.rank, comm=comm)
            trainer.fit(make_data(), 2, callbacks=listeners, **options)
            results.append(outcome(trainer))
            for file in list(Path(name).iterdir()) if comm.rank == 0 else []:
                if file.name > f"step-{step:09}.ckpt":
                    file.unlink()
        return results

    return [
        pair("shard", shard, 4),
        pair("own", own, 7),
        pair("own, at the end of rank 0's", own, 3),
        pair("own, accumulated", own, 2, accumulate=2),
        pair("own, across passes", own, 3, accumulate=2, steps_per_epoch=2),
    ]


def output(comm):
    """Each rank is given a folder of its own, to show which of them write."""
    folder, trainer = Path(f"output-{comm.rank}"), trainer_on(comm)
    with contextlib.redirect_stderr(io.StringIO()) as log:
        trainer.fit(share(comm, None), callbacks=[Checkpoint(folder)], verbose=True)
    trainer.save(folder / "final.ckpt")
    return log.getvalue(), sorted(file.name for file in folder.glob("*"))


def messages(comm):
    """The calls that fits of 5 and of 15 steps make on the communicator."""
    calls = []

    class Counting(type(comm)):
        def __getattribute__(self, name):
            calls.append(name)
            return super().__getattribute__(name)

    trainer, counts = trainer_on(Counting(comm)), []
    for steps in (5, 15):
        calls.clear()
        trainer.fit(share(comm), steps_per_epoch=steps)
        counts.append(Counter(calls))
    return counts[1] - counts[0]


def shared_errors(comm):
    """Each is raised on every rank, which can then go on."""
    diverging = Trainer(mlp(outputs=1), optimizer=optim.SGD(1e6), comm=comm)
    attempts = {
        "model": lambda: trainer_on(comm, hidden=8 + comm.rank),
        "optimizer": lambda: trainer_on(comm, rate=0.1 + comm.rank),
        "epochs": lambda: fitted(comm, share(comm), 1 + comm.rank),
        "shard": lambda: fitted(comm, share(comm, shard=(0, comm.size))),
        "batch_size": lambda: fitted(comm, share(comm, batch_size=8 + comm.rank)),
        "file": lambda: Trainer.load(".", comm=comm),
        "divergence": lambda: diverging.fit(share(comm), 9),
    }
    errors = {}
    for name, attempt in attempts.items():
        try:
            attempt()
        except ValueError as error:
            errors[name] = str(error)
    return errors


def when_rank_1(comm, action, *listeners):
    acting = at_step(8, lambda run: action(run) if run.rank == 1 else None)
    fitted(comm, share(comm), 3, acting, *listeners)


def is_killed(comm):
    saver = Checkpoint("killed", every_steps=1)
    when_rank_1(comm, lambda run: os.kill(os.getpid(), signal.SIGKILL), saver)


def raises_and_catches(comm):
    with contextlib.suppress(ZeroDivisionError):
        when_rank_1(comm, lambda run: 1 / 0)


def evaluates_alone(comm):
    when_rank_1(comm, lambda run: run.trainer.evaluate(share(comm)))


def has_bad_data(comm):
    fitted(comm, share(comm, rows=X * np.nan if comm.rank else X))


def cannot_save(comm):
    Path("taken").touch()
    fitted(comm, share(comm), 1, Checkpoint("taken"))


def raises_before_its_trainer(comm):
    trainer_on(comm, hidden=0 if comm.rank else 8)


def exits_before_its_trainer(comm):
    if comm.rank == 1:
        sys.exit("No data here.")
    trainer_on(comm)


def exits_before_the_fit(comm):
    trainer = trainer_on(comm)
    if comm.rank == 0:
        trainer.fit(share(comm))


if __name__ == "__main__":
    from mpi4py.MPI import COMM_WORLD

    results = {name: globals()[name](COMM_WORLD) for name in sys.argv[1:]}
    Path(f"rank-{COMM_WORLD.rank}.pkl").write_bytes(pickle.dumps(results))
