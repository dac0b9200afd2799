"""Runs both Ray examples and a probe on one local Ray, and pickles what they give."""

import contextlib
import io
import os
import pickle
import sys
from pathlib import Path

import numpy as np

from ortdata import OrtDataLoader
from ortdata._runtime.threads import default_threads
from tests.models import blobs
from tests.training.fits import ROOT, noisy_trainer


def printed(main):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main()
    return output.getvalue()


def probe():
    import ray

    @ray.remote
    def task(loader, trainer, references):
        again = ray.get(references[0])
        trainer.fit(loader)
        is_shared = all(map(np.shares_memory, loader.data_np, again.data_np))
        return {"trainer": trainer, "is_shared": is_shared, "threads": default_threads()}

    loader, trainer = OrtDataLoader(*blobs(20_000), batch_size=500), noisy_trainer()
    stored = ray.put(loader)
    found = ray.get([task.remote(stored, ray.put(trainer), [stored]) for _ in range(2)])
    trainer.fit(loader)
    return {"tasks": found, "local": trainer, "address": ray.util.get_node_ip_address()}


if __name__ == "__main__":
    # For this process, and for Ray's workers.
    sys.path.insert(0, examples := str(ROOT / "examples"))
    os.environ["PYTHONPATH"] += os.pathsep + examples
    import ray_grid_search
    import ray_tasks
    from local_ray import local_ray

    with local_ray():
        results = {"tasks": printed(ray_tasks.main), "probe": probe()}
        results["search"] = printed(ray_grid_search.main)
    Path("results.pkl").write_bytes(pickle.dumps(results))
