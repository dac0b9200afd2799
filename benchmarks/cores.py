"""How a step scales: on simulated cores, on two real ones, and with more threads than cores.

Run with ``python -m benchmarks.cores [--cores 16] [--simulate-only] [minilm] [lora] [resnet]``. It
downloads MiniLM from Hugging Face.
"""

import argparse
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any, NamedTuple

import numpy as np

from benchmarks import zoo
from benchmarks.fine_tuning import sentences
from benchmarks.harness import race, verdict
from benchmarks.simulator import Machine, record, simulate
from benchmarks.transformers import onnx_minilm
from ortdata import LoRA, Trainer, layers, optim

FLOOR_ON_16, MOST_OVERSUBSCRIBED = 11, 1.3


class Case(NamedTuple):
    title: str
    trainer: Callable[..., Trainer]
    X: Any
    y: np.ndarray


def _trainer(model: Any, **options: Any) -> Callable[..., Trainer]:
    return partial(Trainer, model, "cross_entropy", optim.Adam(1e-4), kernels="native", **options)


def minilm() -> Case:
    return Case("MiniLM, 32 x 64 tokens", _trainer(onnx_minilm()), *sentences((32, 64)))


def lora() -> Case:
    work = zoo.load("decoder")
    X, y = {"x": np.tile(work.X["x"], (2, 1))}, np.tile(work.y, (2, 1))
    return Case(
        "LoRA on 2 Llama layers, 4 x 512 tokens", _trainer(work.model, adapter=LoRA()), X, y
    )


def resnet() -> Case:
    X = np.random.default_rng(0).standard_normal((32, 3, 128, 128), np.float32)
    trainer = _trainer(zoo.load("resnet").model)
    return Case("ResNet-18, 32 images of 128 x 128", trainer, X, np.arange(32))


def mlp() -> Case:
    model = layers.sequential([layers.Linear(256), layers.ReLU(), layers.Linear(10)], 784, seed=0)
    X = np.random.default_rng(0).standard_normal((128, 784), np.float32)
    return Case("784-256-10, 128 rows", _trainer(model), X, np.arange(128) % 10)


CASES = {case.__name__: case for case in (minilm, lora, resnet, mlp)}


def report_simulated(case: Case, machine: Machine, cores: int, has_floor: bool) -> float:
    """Prints the gain and what holds it back. Gives the gain on two simulated cores."""
    two, many = (record(case.trainer(threads=n), case.X, case.y) for n in (2, cores))
    alone = record(trainer := case.trainer(threads=1), case.X, case.y)
    serial, work = Counter[str](), Counter[str]()
    for timed in many:
        serial[timed.kernel] += timed.serial
        work[timed.kernel] += timed.work
    unlimited = replace(machine, bandwidth=inf)
    # A cut never speeds one core up. Where it seems to, the longer uncut call was interrupted.
    one, shared = simulate(alone, unlimited) & work, simulate(many, machine)
    step = {"": partial(trainer.step, case.X, case.y)}
    plain = min(one.total(), race(step, clock=time.thread_time, typical=min)[""].seconds)
    gain = plain / shared.total()
    target = f", target {FLOOR_ON_16}x {verdict(gain >= FLOOR_ON_16)}" * (has_floor and cores == 16)
    print(f"  one core {plain * 1e3:.2f} ms; {cores} simulated cores {gain:.1f}x{target}")
    print(f"  with no limit on bandwidth {plain / simulate(many, unlimited).total():.1f}x")
    lost = Counter({name: seconds - one[name] / cores for name, seconds in shared.items()})
    titles = "one core", "once cut", "serial", f"{cores} cores", "lost"
    print(f"    {'ms':<30}", *(f"{title:>9}" for title in titles))
    for name, _ in lost.most_common(6):
        times = (column[name] * 1e3 for column in (one, work, serial, shared, lost))
        print(f"    {name:<30}", *(f"{each:>9.3f}" for each in times))
    return plain / simulate(two, machine).total()


def report_real(case: Case, predicted: float) -> None:
    def steps(trainer: Trainer) -> None:
        for _ in range(count):
            trainer.step(case.X, case.y)

    contenders = {str(n): partial(steps, case.trainer(threads=n)) for n in (1, 2, 8)}
    count = 2
    race(contenders, 1)
    count = max(1, round(0.5 / race({"1": contenders["1"]}, 1)["1"].seconds))
    one, two, eight = (result.seconds for result in race(contenders, 5).values())
    print(f"  two cores: simulated {predicted:.2f}x, real {one / two:.2f}x")
    print(
        f"  eight threads on two cores take {eight / two:.2f}x the time of two, "
        f"target at most {MOST_OVERSUBSCRIBED}x {verdict(eight / two <= MOST_OVERSUBSCRIBED)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cores", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--cores", type=int, default=16)
    parser.add_argument("--simulate-only", action="store_true")
    parser.add_argument("--barrier", type=float, help="µs, in place of what is measured")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    machine = Machine.measured()
    if options.barrier is not None:
        machine = replace(machine, barrier=options.barrier * 1e-6)
    print(
        f"\nA barrier takes {machine.barrier * 1e6:.2f} µs for each doubling of the threads, and "
        f"waking {machine.waking * 1e6:.0f} µs. The simulated memory moves "
        f"{machine.bandwidth / 1e9:.0f} GB/s behind {machine.cache >> 20} MB of cache."
    )
    for name in options.names or CASES:
        case = CASES[name]()
        print(f"\n{case.title}", flush=True)
        predicted = report_simulated(case, machine, options.cores, has_floor=name != "mlp")
        if not options.simulate_only:
            report_real(case, predicted)


if __name__ == "__main__":
    main()
