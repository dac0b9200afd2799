"""Times contenders in turn, so that a slow spell of the machine hits them all."""

import argparse
import gc
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from ortdata._runtime import default_threads

OURS = "ortdata"


@dataclass(frozen=True)
class Result:
    seconds: float
    note: str


def race(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 3,
    clock: Callable[[], float] = time.perf_counter,
    typical: Callable[[list[float]], float] = statistics.median,
) -> dict[str, Result]:
    """Each contender's median time, with what it last returned as a note."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    notes = {}
    for _ in range(rounds):
        for name, contender in contenders.items():
            gc.collect()
            start = clock()
            note = contender()
            times[name].append(clock() - start)
            notes[name] = "" if note is None else str(note)
    return {name: Result(typical(times[name]), notes[name]) for name in contenders}


def model_parser(description: str | None, models: Iterable[str]) -> argparse.ArgumentParser:
    """For a benchmark of several models, on one thread and on all, or else on those given."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="*", help=f"by default all: {', '.join(models)}")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, default_threads()}))
    return parser


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def report(
    title: str, results: Mapping[str, Result], targets: Mapping[str, float] | None = None
) -> None:
    """Print each time as a multiple of ours: above 1, ortdata is the faster."""
    print(f"\n{title}")
    for name, result in results.items():
        ratio = result.seconds / results[OURS].seconds
        target = ""
        if targets and name in targets:
            target = f"target {targets[name]:g}x {verdict(ratio >= targets[name])}"
        row = f"  {name:<34}{result.seconds * 1e3:>11.2f} ms{ratio:>8.2f}x  {target:<19}"
        print(f"{row}{result.note}".rstrip(), flush=True)
