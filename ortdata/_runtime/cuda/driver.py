"""Loads compiled kernels through NVIDIA's driver."""

from collections.abc import Sequence
from ctypes import CDLL, byref, c_int, c_void_p, cast
from typing import Any

from ortdata._runtime.cuda.faults import DeviceError
from ortdata._runtime.cuda.gate import using
from ortdata._runtime.cuda.nvrtc import cubin

_DRIVER = "libcuda.so.1"
# CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_CAPABILITY = (75, 76)
# The driver may load a kernel from its image only when it first runs.
_images: list[bytes] = []


def load_kernels(source: str, names: Sequence[str], index: int) -> tuple[Any, list[Any]]:
    """The address of cuLaunchKernel, and a handle for each kernel on that GPU. They stay loaded."""
    driver = CDLL(_DRIVER)

    def given_by(function: str, kind: Any, *arguments: Any) -> Any:
        result = kind()
        with using():
            if status := getattr(driver, function)(byref(result), *arguments):
                raise DeviceError(
                    f"The driver cannot load ortdata's kernels: {function} gives status {status}. "
                    "Update it, or use kernels='standard'."
                )
        return result

    device = given_by("cuDeviceGet", c_int, index)
    major, minor = (given_by("cuDeviceGetAttribute", c_int, n, device).value for n in _CAPABILITY)
    _images.append(image := cubin(source, f"sm_{major}{minor}"))
    # Unlike a module, a library belongs to no context, and its kernels run in their stream's.
    library = given_by("cuLibraryLoadData", c_void_p, image, None, None, 0, None, None, 0)
    kernels = [given_by("cuLibraryGetKernel", c_void_p, library, name.encode()) for name in names]
    return cast(driver.cuLaunchKernel, c_void_p), kernels
