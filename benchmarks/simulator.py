"""Predicts a step's time on many cores, from the time of each of its tasks on one.

It replays the pool's own policy, adds a measured cost for each barrier, and holds each instruction
to the memory's bandwidth. All else stays serial: what a kernel does outside its jobs, the nodes
that ONNX Runtime runs, and Python. It leaves out the cost of moving data between cores' caches, and
any fall in their clock.
"""

import heapq
import statistics
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import log2
from typing import Any

from ortdata import Trainer
from ortdata._backends import Profiler, choose_library
from ortdata._backends.native.trace import Event, Tracing, barrier, traced

OUTSIDE = "Python and the runtime"
_PAGE = 2**14
# As in pool.cpp.
_SLEEP_AFTER = 200e-6
# Bytes a second. No core moves more, so a view that would need more is not read whole, as a
# table of embeddings is not.
_MOST_OF_ONE_CORE = 60e9


@dataclass(frozen=True)
class Machine:
    # The seconds of an empty job on two threads, and what it takes more if the other is asleep.
    barrier: float
    waking: float
    # A desktop of 16 cores with two channels of DDR5-6400.
    bandwidth: float = 100e9
    cache: int = 64 * 2**20

    @classmethod
    def measured(cls) -> "Machine":
        library = choose_library("native")

        def after(pause: float) -> float:
            end = time.perf_counter() + pause
            while time.perf_counter() < end:
                pass
            return barrier(library)

        # The lowest decile, since another process may hold the second core for a whole time slice.
        awake, asleep = (
            statistics.quantiles([after(pause) for _ in range(300)], n=10)[0]
            for pause in (0, 5 * _SLEEP_AFTER)
        )
        return cls(awake, max(asleep - awake, 0))


@dataclass
class Job:
    threads: int
    tasks: list[float]

    def seconds(self) -> float:
        """Each thread works through its own range, and then takes from the ends of the others'."""
        ends = [len(self.tasks) * thread // self.threads for thread in range(self.threads + 1)]
        queues = [deque(self.tasks[first:last]) for first, last in pairwise(ends)]
        free = [(0.0, thread) for thread in range(self.threads)]
        for _ in self.tasks:
            now, thread = heapq.heappop(free)
            queue = next(filter(None, queues[thread:] + queues[:thread]))
            task = queue.popleft() if queue is queues[thread] else queue.pop()
            heapq.heappush(free, (now + task, thread))
        return max(free)[0]


@dataclass
class Timed:
    """An instruction, or what comes between two regions."""

    kernel: str
    serial: float = 0
    jobs: list[Job] = field(default_factory=list)
    # Addresses and bytes.
    views: list[tuple[int, int]] = field(default_factory=list)

    @property
    def work(self) -> float:
        return self.serial + sum(sum(job.tasks) for job in self.jobs)

    def take_least(self, again: "Timed") -> None:
        self.serial = min(self.serial, again.serial)
        for job, other in zip(self.jobs, again.jobs, strict=True):
            job.tasks = [*map(min, job.tasks, other.tasks)]


def record(trainer: Trainer, X: Any, y: Any, repeats: int = 4) -> list[Timed]:
    """The least times of a new trainer's step, cut for its threads but run on this one."""
    backend = trainer._model.backend
    backend.profiler, load = Profiler(""), backend.session
    backend.session = lambda *model, **options: load(*model, **options | {"threads": 1})
    # The first step plans, and tries its update out.
    _, least, *others = (_step(backend, lambda: trainer.step(X, y)) for _ in range(repeats + 1))
    for other in others:
        for timed, again in zip(least, other, strict=True):
            timed.take_least(again)
    return least


def _step(backend: Any, step: Callable[[], object]) -> list[Timed]:
    with traced(backend.library, Tracing.TASKS) as events:
        start = time.perf_counter()
        step()
        seconds = time.perf_counter() - start
    found, since = [Timed(OUTSIDE)], None
    for event, values in events:
        if event is Event.MARK:
            now, index, *_ = values
            found[-1].serial += 0 if since is None else (now - since) * 1e-9
            found.append(
                Timed(backend.profiler.instructions[index].kernel if index >= 0 else OUTSIDE)
            )
            since = now
        elif event is Event.TASKS:
            found[-1].jobs.append(job := Job(values[0], [task * 1e-9 for task in values[1:]]))
            found[-1].serial -= sum(job.tasks)
        else:
            found[-1].views += zip(values[::2], values[1::2], strict=True)
    found[0].serial = seconds - sum(timed.work for timed in found)
    return found


def simulate(step: Sequence[Timed], machine: Machine) -> Counter[str]:
    """The seconds of each kernel."""
    seconds: Counter[str] = Counter()
    idle = 0.0
    for timed, missed in zip(step, _cache_misses(step, machine.cache), strict=True):
        idle += timed.serial
        parallel = sum(job.seconds() + machine.barrier * log2(job.threads) for job in timed.jobs)
        if timed.jobs:
            parallel, idle = parallel + machine.waking * (idle > _SLEEP_AFTER), 0
        moving = min(missed, timed.work * _MOST_OF_ONE_CORE) / machine.bandwidth
        seconds[timed.kernel] += max(timed.serial + parallel, moving)
    return seconds


def _cache_misses(step: Sequence[Timed], size: int) -> list[int]:
    """Each instruction's bytes from memory in a second step, under a least-recently-used cache.

    A view that an instruction has twice is read and written back, and counts twice.
    """
    cache: OrderedDict[int, None] = OrderedDict()
    misses = []
    for timed in [*step, *step]:
        pages = [
            page
            for address, length in timed.views
            for page in range(address // _PAGE, (address + length - 1) // _PAGE + 1)
        ]
        misses.append(_PAGE * sum(page not in cache for page in pages))
        for page in pages:
            cache[page] = cache.pop(page, None)
        while len(cache) * _PAGE > size:
            cache.popitem(last=False)
    return misses[len(step) :]
