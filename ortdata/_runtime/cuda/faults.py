"""Turns the runtime's reports of a device's faults into errors that say what to do."""

import re

from ortdata._runtime.flavour import capi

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
INSTALL = '`pip install --upgrade "onnxruntime-gpu[cuda,cudnn]"`'
FORKED = (
    "This process was forked from one that had used CUDA, and CUDA does not survive a fork. Start "
    "workers with 'spawn' or 'forkserver', or use device='cpu' in them."
)


class DeviceError(RuntimeError):
    """CUDA cannot be used in this process."""


def explain(error: Exception) -> None:
    """Raise an error that says what to do, if this is one of the device's own faults."""
    if any(text in str(error) for text in _OUT_OF_MEMORY):
        raise MemoryError(
            "The device is out of memory. Use a smaller batch_size, with fit(accumulate=...) to "
            "keep the updates' size, or give the loader device='cpu': a CUDA trainer then holds "
            f"just two blocks of the data. {cause(error)}"
        ) from error
    # The runtime loads cuDNN only when a node needs it.
    if "cuDNN is unavailable" in str(error):
        raise DeviceError(
            f"This model needs cuDNN, which cannot be loaded. Run {INSTALL}, or use device='cpu'."
        ) from error
    # What CUDA says where another library had started it before the fork.
    if "CUDA failure 3:" in str(error):
        raise DeviceError(f"{FORKED} {cause(error)}") from error


def cause(error: Exception) -> str:
    """The runtime wraps it in C++ signatures."""
    found = re.search(r"(CUDA failure|Failed to allocate memory)[^;\n]*", str(error))
    return f"ONNX Runtime says: {(found[0] if found else str(error)).strip()}"
