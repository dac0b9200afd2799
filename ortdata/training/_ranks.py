"""The processes that train one model together, over an mpi4py communicator."""

import atexit
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

import numpy as np

from ortdata._runtime import default_threads, usable_cores

T = TypeVar("T")

_LEAVING = "the end of the program"
# Published by a rank of COMM_WORLD that ends before it has used any communicator here.
_HAS_LEFT = "ortdata-rank-{}-has-left"
_PATIENCE_SECONDS = 1.0
# The communicators that trainers have used, each once.
_joined: list[Any] = []


class SharedError(ValueError):
    """An error that every rank meets at the same point, so that each can raise it as usual."""


class Ranks:
    """Without a communicator this is the only rank, and nothing is sent."""

    def __init__(self, comm: Any = None) -> None:
        if comm is not None and not hasattr(comm, "Allreduce"):
            raise TypeError(f"comm is {comm!r}, but must be a communicator, as MPI.COMM_WORLD is.")
        self.comm = comm
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        self._call = ""
        # The buffer of the last sum, and whether the other ranks may be waiting in the next.
        self._last_summed, self._is_between_sums = np.zeros(1), False
        if self.size > 1 and comm not in _joined:
            _await_arrivals(comm)
            _joined.append(comm)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        return _roll_call(self.comm, self._call, value) if self.size > 1 else [value]

    def from_leader(self, value: Any) -> Any:
        if self.size == 1:
            return value
        from mpi4py.util import pkl5

        self.gather(None)
        # This sends arrays from their own memory, and has no limit of 2 GB.
        return pkl5.Intracomm(self.comm).bcast(value, root=0)

    def read_on_leader(self, call: str, read: Callable[[], T]) -> T:
        """What rank 0 reads. If the file is bad, every rank raises its error."""
        with self.together(call):
            try:
                outcome: Any = read() if self.is_leader else None
            except (OSError, ValueError) as error:
                outcome = error
            outcome = self.from_leader(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def sum_in_place(self, buffer: np.ndarray) -> None:
        """The one all-reduce of a step. The buffer's last element counts the ranks in it."""
        self._last_summed, buffer[-1] = buffer, 1
        if self.size > 1:
            self.comm.Allreduce(_mpi().IN_PLACE, buffer)
        if buffer[-1] != self.size:
            _abort(self.comm, "Every rank must make the same calls, but some callbacks do not.")

    @contextmanager
    def between_sums(self) -> Iterator[None]:
        """Runs code that may call `together` while other ranks wait in `sum_in_place`."""
        self._is_between_sums = True
        try:
            yield
        finally:
            self._is_between_sums = False

    def threads_each(self) -> int | None:
        """The default number of threads, where ranks share their cores."""
        if self.size == 1:
            return None
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        place = _mpi().Get_processor_name(), cores
        return max(1, min(default_threads(), usable_cores() // self.gather(place).count(place)))

    @contextmanager
    def together(self, call: str) -> Iterator[None]:
        """A call that every rank makes. If one does not, or fails in it, the job ends."""
        outer, self._call = self._call, call
        try:
            if self._is_between_sums and self.size > 1:
                # Any rank that has gone on to the next step meets this sum, and finds one missing.
                self.comm.Allreduce(_mpi().IN_PLACE, np.zeros_like(self._last_summed))
            self.gather(None)
            yield
        except SharedError:
            raise
        except BaseException:
            if self.size > 1:
                _abort(self.comm, f"{traceback.format_exc()}Rank {self.rank} failed in {call}.")
            raise
        finally:
            self._call = outer


def _mpi() -> Any:
    return sys.modules.get("mpi4py.MPI")


def _roll_call(comm: Any, call: str, value: Any = None) -> list[Any]:
    """Every rank's value. Each also says which call it is in, so that none waits in vain."""
    calls, values = zip(*comm.allgather((call, value)), strict=True)
    if len(set(calls)) > 1:
        places = ", ".join(f"rank {rank} is at {place}" for rank, place in enumerate(calls))
        _abort(comm, f"Every rank must make the same calls, but {places}.")
    return list(values)


def _await_arrivals(comm: Any) -> None:
    """A rank that ends first answers no message, so each watches for the next one's notice."""
    mpi, following = _mpi(), (comm.Get_rank() + 1) % comm.Get_size()
    (watched,) = comm.Get_group().Translate_ranks([following], mpi.COMM_WORLD.Get_group())
    arrival, checked = comm.Ibarrier(), time.monotonic()
    while not arrival.Test():
        time.sleep(0.001)
        if time.monotonic() - checked > _PATIENCE_SECONDS:
            checked = time.monotonic()
            with suppress(mpi.Exception):
                mpi.Lookup_name(_HAS_LEFT.format(watched))
                _abort(comm, f"Rank {following} ended before it made its Trainer.")


def _abort(comm: Any, message: str) -> NoReturn:
    sys.stdout.flush()
    print(f"{message} Ending the job.", file=sys.stderr, flush=True)
    # The launcher drops output that it has not yet passed on when a rank aborts.
    time.sleep(0.1)
    comm.Abort(1)
    raise SystemExit(1)


@atexit.register
def _leave() -> None:
    """MPI's own exit waits for the other ranks, which may be waiting for this one."""
    mpi = _mpi()
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized() or mpi.COMM_WORLD.size == 1:
        return
    world = mpi.COMM_WORLD
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        _abort(world, f"Rank {world.rank} ended with an exception.")
    if not _joined:
        with suppress(mpi.Exception):
            mpi.Publish_name(_HAS_LEFT.format(world.rank), "none")
    for comm in _joined:
        if comm != mpi.COMM_NULL:
            _roll_call(comm, _LEAVING)
