"""The wheel's library, which zig compiles, against this checkout's, by CPU time on one thread.

Run with ``python -m benchmarks.compilers``. It builds the wheel, and downloads MiniLM.
"""

import time
import zipfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from benchmarks.cores import Case, minilm, mlp, resnet
from benchmarks.harness import OURS, race, report
from benchmarks.steps import our_steps
from ortdata import Trainer
from ortdata._backends.native import library
from ortdata._backends.native.build import this_platform
from tasks import wheels
from tasks.environments import ROOT

WITHIN = 1.03
# The rows of each case that are kept, and the steps in a round.
CASES = [(mlp, 128, 200), (resnet, 4, 1), (minilm, 4, 1)]


def on_library(case: Case, chosen: library.Library) -> Trainer:
    with patch.object(library, "usable_builds", lambda: {"": chosen}):
        return case.trainer(threads=1)


def main() -> None:
    folder = ROOT / "build" / "compilers"
    with zipfile.ZipFile(wheels.wheel(this_platform())) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if "libortdata" in name])
    # The two fastest instruction sets.
    builds = [*library.usable_builds().items()][-2:]
    for make, rows, steps in CASES:
        case = make()
        X = {k: x[:rows] for k, x in case.X.items()} if isinstance(case.X, dict) else case.X[:rows]
        for name, local in builds:
            (path,) = folder.rglob(Path(local.path).name)
            libraries = {OURS: replace(local, path=str(path)), "this machine's compiler": local}
            contenders = {
                title: our_steps(on_library(case, each), X, case.y[:rows], steps)
                for title, each in libraries.items()
            }
            results = race(contenders, rounds=15, clock=time.thread_time, typical=min)
            title = f"{make.__name__}, {rows} rows, {name}"
            report(title, results, {"this machine's compiler": round(1 / WITHIN, 3)})


if __name__ == "__main__":
    main()
