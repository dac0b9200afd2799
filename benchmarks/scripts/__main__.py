"""Whole fine-tuning scripts, each side at its own defaults, from the imports to the saved folder.

Each script runs once, in a process of its own. It takes a folder of data and one to save into, and
prints its score on held-out rows last. The models are already on the disk.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import job_inputs
from benchmarks.harness import OURS, verdict
from benchmarks.transformers import in_new_process


class Job(NamedTuple):
    title: str
    write: Callable[[Path], None]
    peer: str
    score: str


class Run(NamedTuple):
    seconds: float
    megabytes: float
    score: float


JOBS = {
    "classify": Job(
        "MiniLM classifies 1,000 film reviews", job_inputs.write_reviews, "transformers", "accuracy"
    ),
    "embed": Job(
        "MiniLM finds 700 words' definitions",
        job_inputs.write_definitions,
        "sentence-transformers",
        "recall@10",
    ),
    "chat": Job(
        "LoRA on SmolLM2, 40 chats", job_inputs.write_chats, "transformers, peft", "minus loss"
    ),
    "images": Job(
        "ResNet-50 classifies 400 images", job_inputs.write_images, "transformers", "accuracy"
    ),
}


def run(script: str, data: Path) -> Run:
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        command = [sys.executable, "-m", f"{__package__}.{script}", data, Path(out, "tuned")]
        child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        printed = child.stdout.read()
        _, child.returncode, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        if child.returncode:
            log.seek(0)
            raise SystemExit(f"{script} failed:\n{log.read()}")
    # Linux counts kilobytes, and macOS bytes.
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Run(seconds, megabytes, float(printed.split()[-1]))


def compare(name: str, is_alone: bool) -> None:
    job, runs = JOBS[name], []
    # A child's peak memory is at least this process's, so that must not build a model.
    data = in_new_process(partial(job_inputs.cached, f"script-{name}", job.write))
    print(f"\n{job.title}")
    for title, side in [(OURS, "ortdata"), (job.peer, "peer")][: 1 if is_alone else 2]:
        runs.append(each := run(f"{name}_{side}", data))
        costs = f"{each.seconds:>7.1f} s{each.megabytes:>7.0f} MB"
        print(f"  {title:<24}{costs}   {job.score} {each.score:.3f}", flush=True)
    if is_alone:
        return
    ours, theirs = runs
    for cost, at in (("time", 0), ("memory", 1)):
        ratio = ours[at] / theirs[at]
        print(f"  {cost} {ratio:.2f}x, target at most 0.5x {verdict(ratio <= 0.5)}")
    gain = ours.score - theirs.score
    print(f"  {job.score} {gain:+.3f}, target at least -0.01 {verdict(gain >= -0.01)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scripts", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"by default all: {', '.join(JOBS)}")
    parser.add_argument("--ours", action="store_true", help="leave out the peers")
    options = parser.parse_args()
    if unknown := [name for name in options.jobs if name not in JOBS]:
        parser.error(f"there is no job {unknown[0]!r}")
    for name in options.jobs or JOBS:
        compare(name, options.ours)


if __name__ == "__main__":
    main()
