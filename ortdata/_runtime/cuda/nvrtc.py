"""Compiles CUDA source with NVRTC, and keeps the results on disk."""

import hashlib
import os
from contextlib import suppress
from ctypes import CDLL, byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from functools import cache
from pathlib import Path

from ortdata._disk import replacing
from ortdata._runtime.cuda.faults import INSTALL, DeviceError
from ortdata._runtime.flavour import ort
from ortdata._system import cuda_libraries

_DIGEST_BYTES = 32
# Its own cache would need the driver.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--no-cache", "-w")


def library_names() -> tuple[str, str]:
    """Of the driver and of NVRTC."""
    return cuda_libraries(ort.cuda_version.partition(".")[0])


@cache
def require_nvrtc() -> CDLL:
    """Starting CUDA has loaded the one that pip installed."""
    try:
        return CDLL(library_names()[1])
    except OSError as error:
        raise DeviceError(
            f"ortdata's CUDA kernels need NVRTC, which cannot be loaded ({error}). Run "
            f"{INSTALL}, or use kernels='standard'."
        ) from error


def cubin(source: str, architecture: str) -> bytes:
    """The machine code for a GPU such as "sm_90"."""
    options = [f"--gpu-architecture={architecture}", *_OPTIONS]
    major, minor = c_int(), c_int()
    require_nvrtc().nvrtcVersion(byref(major), byref(minor))
    key = hashlib.sha256(f"{major.value}.{minor.value} {options} {source}".encode()).hexdigest()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(home, "ortdata", "cuda", key)
    # A cache that is damaged, or cannot be written, costs only time.
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(code := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return code
    code = _compile(source, options)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(hashlib.sha256(code).digest() + code)
    return code


def _compile(source: str, options: list[str]) -> bytes:
    nvrtc, program = require_nvrtc(), c_void_p()

    def result(kind: str) -> bytes:
        size = c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, byref(size))
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer := create_string_buffer(size.value))
        return buffer.raw

    nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"ortdata.cu", 0, None, None)
    try:
        given = (c_char_p * len(options))(*(option.encode() for option in options))
        if status := nvrtc.nvrtcCompileProgram(program, len(options), given):
            log = result("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise DeviceError(
                f"NVRTC cannot compile ortdata's kernels. Use kernels='standard'. It gives status "
                f"{status}, and says: {log:.1000}"
            )
        return result("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
