"""Starts CUDA, explains its faults, and keeps other threads off it while a graph is captured."""

import io
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import numpy as np

from ortdata._runtime.flavour import capi, ort

CUDA_PROVIDER = "CUDAExecutionProvider"

# The runtime's exception classes share no base but Exception.
RUNTIME_ERRORS = (
    capi.EPFail,
    capi.Fail,
    capi.InvalidArgument,
    capi.InvalidGraph,
    capi.NotImplemented,
    capi.RuntimeException,
    RuntimeError,
)

_OUT_OF_MEMORY = ("out of memory", "Failed to allocate memory", "ALLOC_FAILED")
# Older releases may free the host memory that a captured Split or Concat reads on each replay.
_OLDEST = (1, 32)
_INSTALL = '`pip install --upgrade "onnxruntime-gpu[cuda,cudnn]"`'
_FORKED = (
    "This process was forked from one that had used CUDA, and CUDA does not survive a fork. Start "
    "workers with 'spawn' or 'forkserver', or use device='cpu' in them."
)

# The process in which each GPU was started.
_started: dict[int, int] = {}
_gate = threading.Condition()
_users: set[object] = set()


class DeviceError(RuntimeError):
    """CUDA cannot be used in this process."""


def start(index: int) -> None:
    """Make sure that the GPU can be used. The runtime lists its provider even where it cannot."""
    if CUDA_PROVIDER not in ort.get_available_providers():
        raise DeviceError(
            "CUDA needs onnxruntime-gpu, but the installed ONNX Runtime has no CUDA provider. Run "
            f"`pip uninstall onnxruntime` and {_INSTALL}, or use device='cpu'."
        )
    if tuple(map(int, ort.__version__.split(".")[:2])) < _OLDEST:
        raise DeviceError(
            f"CUDA needs onnxruntime-gpu {_OLDEST[0]}.{_OLDEST[1]} or later, but this is "
            f"{ort.__version__}. Run {_INSTALL}, or use device='cpu'."
        )
    _refuse_fork()
    if index not in _started:
        _probe(index)
        _started[index] = os.getpid()


def _probe(index: int) -> None:
    # This finds the libraries that pip installed, and prints the names of those that it lacks.
    with redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()
    try:
        with using():
            ort.OrtValue.ortvalue_from_shape_and_type([1], np.uint8, "cuda", index)
    except DeviceError:
        raise
    except RUNTIME_ERRORS as error:
        if "Provider not available" not in str(error):
            raise DeviceError(
                f"There is no usable GPU number {index}. See what `nvidia-smi` lists and what "
                f"CUDA_VISIBLE_DEVICES hides, or use device='cpu'. {_cause(error)}"
            ) from error
        if lacking := printed.getvalue().partition("\n")[0]:
            raise DeviceError(
                f"onnxruntime-gpu cannot load its CUDA libraries. Run {_INSTALL}, or use "
                f"device='cpu'. {lacking}"
            ) from error
        raise DeviceError(
            "onnxruntime-gpu finds its CUDA libraries, but cannot load. Install NVIDIA's driver, "
            "and check it with `nvidia-smi`, or use device='cpu'."
        ) from error


def _refuse_fork() -> None:
    if any(pid != os.getpid() for pid in _started.values()):
        raise DeviceError(_FORKED)


def _explain(error: Exception) -> None:
    """Raise an error that says what to do, if this is one of the device's own faults."""
    if any(text in str(error) for text in _OUT_OF_MEMORY):
        raise MemoryError(
            "The device is out of memory. Use a smaller batch_size, with fit(accumulate=...) to "
            "keep the updates' size, or give the loader device='cpu': a CUDA trainer then holds "
            f"just two blocks of the data. {_cause(error)}"
        ) from error
    # The runtime loads cuDNN only when a node needs it.
    if "cuDNN is unavailable" in str(error):
        raise DeviceError(
            f"This model needs cuDNN, which cannot be loaded. Run {_INSTALL}, or use device='cpu'."
        ) from error
    # What CUDA says where another library had started it before the fork.
    if "CUDA failure 3:" in str(error):
        raise DeviceError(f"{_FORKED} {_cause(error)}") from error


def _cause(error: Exception) -> str:
    """The runtime wraps it in C++ signatures."""
    found = re.search(r"(CUDA failure|Failed to allocate memory)[^;\n]*", str(error))
    return f"ONNX Runtime says: {(found[0] if found else str(error)).strip()}"


@contextmanager
def using() -> Iterator[None]:
    """Around any call that reaches the device. Many threads may be inside at once."""
    _refuse_fork()
    user = object()
    try:
        with _gate:
            _users.add(user)
        yield
    except RUNTIME_ERRORS as error:
        _explain(error)
        raise
    finally:
        with _gate:
            _users.discard(user)
            _gate.notify_all()


@contextmanager
def alone() -> Iterator[None]:
    """Like `using`, for a capture: an allocation or a copy in any other thread would spoil it."""
    _refuse_fork()
    with _gate:
        _gate.wait_for(lambda: not _users)
        with using():
            yield
