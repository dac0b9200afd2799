"""Starts CUDA, or says why it cannot start."""

import io
import os
from contextlib import redirect_stdout

import numpy as np

from ortdata._runtime.cuda.faults import INSTALL, RUNTIME_ERRORS, DeviceError, cause
from ortdata._runtime.cuda.gate import refuse_fork, started, using
from ortdata._runtime.flavour import ort

CUDA_PROVIDER = "CUDAExecutionProvider"

# Older releases may free the host memory that a captured Split or Concat reads on each replay.
_OLDEST = (1, 32)


def start(index: int) -> None:
    """Make sure that the GPU can be used. The runtime lists its provider even where it cannot."""
    if CUDA_PROVIDER not in ort.get_available_providers():
        raise DeviceError(
            "CUDA needs onnxruntime-gpu, but the installed ONNX Runtime has no CUDA provider. Run "
            f"`pip uninstall onnxruntime` and {INSTALL}, or use device='cpu'."
        )
    if tuple(map(int, ort.__version__.split(".")[:2])) < _OLDEST:
        raise DeviceError(
            f"CUDA needs onnxruntime-gpu {_OLDEST[0]}.{_OLDEST[1]} or later, but this is "
            f"{ort.__version__}. Run {INSTALL}, or use device='cpu'."
        )
    refuse_fork()
    if index not in started:
        _probe(index)
        started[index] = os.getpid()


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
                f"CUDA_VISIBLE_DEVICES hides, or use device='cpu'. {cause(error)}"
            ) from error
        if lacking := printed.getvalue().partition("\n")[0]:
            raise DeviceError(
                f"onnxruntime-gpu cannot load its CUDA libraries. Run {INSTALL}, or use "
                f"device='cpu'. {lacking}"
            ) from error
        raise DeviceError(
            "onnxruntime-gpu finds its CUDA libraries, but cannot load. Install NVIDIA's driver, "
            "and check it with `nvidia-smi`, or use device='cpu'."
        ) from error
