"""A compacted fit of ``model.onnx`` on ``rows.npz``, which each rank of an mpiexec runs."""

import pickle
from pathlib import Path

import numpy as np

from ortdata import OrtDataLoader, Trainer, losses, optim
from ortdata._passes.compaction import rewriter


def fitted(folder, comm=None, kernels="native"):
    with np.load(folder / "rows.npz") as arrays:
        X, y, weights = {name: arrays[name] for name in ("ids", "mask")}, arrays["y"], arrays["w"]
    shard = (comm.rank, comm.size) if comm else None
    loss = losses.CrossEntropy(ignore_index=-100, axis=-1)
    options = {"comm": comm, "kernels": kernels, "threads": 1}
    trainer = Trainer(folder / "model.onnx", loss, optim.SGD(0.01), **options)
    train, held = (OrtDataLoader(X, y, weights, batch_size=4, seed=0, shard=shard) for _ in "ab")
    trainer.fit(train, 2, validation=held)
    return {"weights": trainer.get_parameters(), "steps": trainer.steps, **trainer.history}


if __name__ == "__main__":
    from mpi4py.MPI import COMM_WORLD

    rewriter.WORTH_COMPACTING = 1
    Path(f"rank-{COMM_WORLD.rank}.pkl").write_bytes(pickle.dumps(fitted(Path(), COMM_WORLD)))
