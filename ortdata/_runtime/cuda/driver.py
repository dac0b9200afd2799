"""What is asked of NVIDIA's driver directly: about a GPU, and to load compiled kernels."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from ctypes import CDLL, byref, c_int, c_void_p, cast
from functools import cache
from typing import Any

from ortdata._runtime.cuda.faults import DeviceError
from ortdata._runtime.cuda.gate import using
from ortdata._runtime.cuda.nvrtc import cubin, library_names
from ortdata._runtime.threads import default_threads

# CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_CAPABILITY = (75, 76)
# The driver may load a kernel from its image only when it first runs.
_images: list[bytes] = []


def capability(index: int) -> int:
    """That GPU's generation: 90 for compute capability 9.0."""
    device = _given_by("cuDeviceGet", c_int, index)
    major, minor = (_given_by("cuDeviceGetAttribute", c_int, n, device).value for n in _CAPABILITY)
    return major * 10 + minor


def make_current(index: int) -> None:
    """Have this thread's calls that name no GPU mean that one."""
    _call("cuCtxSetCurrent", _context(index))


def load_kernels(header: str, sources: Mapping[str, str], index: int) -> tuple[Any, list[Any]]:
    """The address of cuLaunchKernel, and a handle for each kernel on that GPU. They stay loaded."""
    architecture, kernels = f"sm_{capability(index)}", []
    with ThreadPoolExecutor(default_threads()) as pool:
        images = list(pool.map(lambda text: cubin(header + text, architecture), sources.values()))
    _images.extend(images)
    for name, image in zip(sources, images, strict=True):
        # Unlike a module, a library belongs to no context, and its kernels run in their stream's.
        library = _given_by("cuLibraryLoadData", c_void_p, image, None, None, 0, None, None, 0)
        kernels.append(_given_by("cuLibraryGetKernel", c_void_p, library, name.encode()))
    return cast(_driver().cuLaunchKernel, c_void_p), kernels


@cache
def _driver() -> CDLL:
    return CDLL(library_names()[0])


@cache
def _context(index: int) -> c_void_p:
    """The one that the runtime uses on that GPU."""
    return _given_by("cuDevicePrimaryCtxRetain", c_void_p, _given_by("cuDeviceGet", c_int, index))


def _given_by(function: str, kind: Any, *arguments: Any) -> Any:
    _call(function, byref(result := kind()), *arguments)
    return result


def _call(function: str, *arguments: Any) -> None:
    with using():
        if status := getattr(_driver(), function)(*arguments):
            hint = ", or use kernels='standard'" * function.startswith("cuLibrary")
            raise DeviceError(
                f"NVIDIA's driver gives status {status} for {function}. Update it{hint}."
            )
