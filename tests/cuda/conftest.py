import sys
from functools import cache

import pytest

from ortdata._backends.cuda import compiling
from ortdata._runtime.cuda import driver, nvrtc
from tests.cuda import host, stand_in


@pytest.fixture
def launching(accelerator, monkeypatch):
    """A device that runs the generated kernels."""
    if not accelerator.is_cuda:
        if sys.platform != "linux":
            pytest.skip("host.h needs ucontext.h, which Windows lacks and macOS has withdrawn")
        monkeypatch.setattr(compiling, "load_kernels", host.load_kernels)
    return accelerator


@cache
def _checked_only(source, architecture):
    """The stand-in runs no kernel, and optimizing one takes most of NVRTC's time."""
    options = [f"--gpu-architecture={architecture}", "--fdevice-syntax-only", *nvrtc._OPTIONS]
    return nvrtc._compile(source, options)


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """The stand-in's counters. A test fails if it does anything that CUDA forbids."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(driver, "cubin", _checked_only)
    counters = stand_in.counters()
    counters.faults = 0
    yield counters
    assert counters.faults == 0
