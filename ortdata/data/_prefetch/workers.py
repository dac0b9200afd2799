"""Worker processes that compute a stage's elements.

They are plain subprocesses that talk over their standard streams. Forking would copy the
runtime's threads in a broken state, and multiprocessing's spawn would run the user's script again.
An executor, loky's too, shares one pipe between its workers, and so hangs if one is killed while
it sends a batch.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import traceback
import weakref
from contextlib import suppress
from typing import IO, Any

import cloudpickle

from ortdata.data import _pickling
from ortdata.data._prefetch import shared_pickle
from ortdata.data._stage import Stage
from ortdata.data._trees import Tree
from ortdata.loader import TemporaryFolder

# Ctrl-C reaches the whole process group, and it is for the caller to handle.
_PROGRAM = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from ortdata.data._prefetch.workers import serve; serve()"
)


class Workers:
    """`get` may be called from as many threads as there are workers."""

    def __init__(self, stage: Stage, count: int) -> None:
        folder = TemporaryFolder()
        self.stage, self.pass_number, self._owner = stage, 0, os.getpid()
        self._all: list[_Worker] = []
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self.close = weakref.finalize(self, _stop, self._all, self._owner, folder)
        try:
            payload = _pickled(stage, folder)
        except BaseException:
            self.close()
            raise
        for _ in range(count):
            self._all.append(_Worker(payload))
            self._idle.put(self._all[-1])

    def can_serve(self, stage: Stage) -> bool:
        return stage is self.stage and self._owner == os.getpid()

    def get(self, index: int, epoch: int) -> Tree:
        worker = self._idle.get()
        try:
            return worker.ask((self.pass_number, index, epoch))
        finally:
            self._idle.put(worker)


class _Worker:
    def __init__(self, payload: bytes) -> None:
        self._unsent = [payload]
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )

    def ask(self, request: tuple[int, int, int]) -> Tree:
        try:
            while self._unsent:
                _send(self.process.stdin, self._unsent.pop())
            _send(self.process.stdin, request)
            reply = pickle.load(self.process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise RuntimeError(
                f"A prefetch worker died ({_cause(self.process.wait())}) while element "
                f"{request[1]} was due. With workers=0 the pipeline runs in this process."
            ) from None
        element, error = pickle.loads(reply)
        if error is not None:
            raise error
        return element


def _cause(code: int) -> str:
    return f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"


def _pickled(stage: Stage, folder: TemporaryFolder) -> bytes:
    try:
        return shared_pickle.dumps(_pickling.store(stage), folder.path / "arrays")
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"The pipeline cannot be sent to worker processes: {error}. Make that object inside "
            "the mapped function, or use workers=0."
        ) from error


def _stop(workers: list[_Worker], owner: int, folder: TemporaryFolder) -> None:
    # A forked child inherits the finalizer, but not the workers.
    for worker in workers if owner == os.getpid() else ():
        worker.process.kill()
        worker.process.wait()
        for stream in (worker.process.stdin, worker.process.stdout):
            with suppress(OSError):
                stream.close()
    folder.close()


def _send(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream)
    stream.flush()


def serve() -> None:
    """Answer requests until the caller closes the pipe, or dies."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Whatever a mapped function prints or reads must stay out of the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        payload, stage, prepared_for = pickle.load(requests), None, None
        while True:
            pass_number, index, epoch = pickle.load(requests)
            try:
                if stage is None:
                    stage, payload = _pickling.restore(pickle.loads(payload)), b""
                if prepared_for != pass_number:
                    stage.prepare()
                    prepared_for = pass_number
                reply = cloudpickle.dumps((stage.get(index, epoch), None))
            except Exception as error:
                reply = _error_reply(error)
            _send(replies, reply)


def _error_reply(error: Exception) -> bytes:
    trace = "In a prefetch worker:\n" + "".join(traceback.format_exception(error))
    error.add_note(trace)
    try:
        reply = cloudpickle.dumps((None, error))
        pickle.loads(reply)
    except Exception:
        # Not every exception survives a pickle.
        return pickle.dumps((None, RuntimeError(trace)))
    return reply
