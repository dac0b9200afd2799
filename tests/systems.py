"""Marks for the tests that need what some system lacks. Each says what that is."""

import ctypes
import os
import pathlib
import sys

import pytest

IS_WINDOWS = sys.platform == "win32"
IS_WINE = IS_WINDOWS and hasattr(ctypes.cdll.ntdll, "wine_get_version")


def _not_on_windows(reason):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows {reason}")


forks = _not_on_windows("has no fork")
sends_signals = _not_on_windows("has no signals between processes")
limits_file_sizes = _not_on_windows("has no limit on the size of a process's files")
limits_open_files = _not_on_windows("has no limit on open files to set")
has_special_files = _not_on_windows("has no /dev, named pipes in folders, or modes")
changes_mapped_files = _not_on_windows("lets nobody shorten or remove a mapped file")
runs_mpich = _not_on_windows("has no mpich")
runs_ray = pytest.mark.skipif(IS_WINE, reason="Wine cannot run Ray's servers")
needs_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="Only Linux has /proc and /dev/full"
)
needs_compiler = _not_on_windows("has no c++ command")
reads_sources = pytest.mark.skipif(
    not os.path.isdir(pathlib.Path(__file__).parents[1] / "ortdata"),
    reason="A wheel has no C++ sources",
)
