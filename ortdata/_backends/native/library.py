"""Finds the build of the library for this processor, and decides whether a trainer uses it."""

import ctypes
import os
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ortdata._backends.native.build import BUILDS, library_name

_CHOICES = ("auto", "native", "standard")
_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Library:
    path: str
    has_bfloat16: bool

    def add_kernel(self, name: str, launcher: ctypes.c_void_p, handle: ctypes.c_void_p) -> None:
        """Let its nodes launch this CUDA kernel."""
        ctypes.CDLL(self.path).ortdata_add_kernel(name.encode(), launcher, handle)


def check_kernels(kernels: object, name: str = "kernels") -> None:
    if not (isinstance(kernels, str) and kernels in _CHOICES):
        raise ValueError(f"{name} is {kernels!r:.80}, but must be 'auto', 'native' or 'standard'.")


def choose_library(kernels: str, obstacle: str | None = None) -> Library | None:
    """None for the standard graph. `obstacle` is why this trainer could not use the library."""
    wanted = kernels
    if kernels == "auto":
        wanted = os.environ.get("ORTDATA_KERNELS") or "auto"
        check_kernels(wanted, "ORTDATA_KERNELS")
    if obstacle and kernels == "native":
        raise ValueError(f"kernels='native' is for ortdata's own gradients, but {obstacle}.")
    if obstacle or wanted == "standard":
        return None
    try:
        return [*usable_builds().values()][-1]
    except OSError as error:
        message = (
            f"ortdata's native kernels cannot be loaded ({error}). Install ortdata again from its "
            "wheel or its source, with ORTDATA_KERNELS unset"
        )
        if wanted == "native":
            raise RuntimeError(f"{message}.") from error
        _warn_once(
            f"{message}, or set ORTDATA_KERNELS=standard. Training takes the slower standard graph."
        )
        return None


@cache
def usable_builds() -> dict[str, Library]:
    """Those that this processor runs, with the fastest last."""
    paths = {name: str(_FOLDER / library_name(name)) for name in BUILDS}
    runs = ctypes.CDLL(paths["baseline"]).ortdata_runs
    built = {name: path for name, path in paths.items() if os.path.exists(path)}
    # These stay loaded, so the runtime cannot unload a library whose operator it still holds.
    return {
        name: Library(path, bool(ctypes.CDLL(path).ortdata_has_bfloat16()))
        for name, path in built.items()
        if runs(name.encode())
    }


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=6)
