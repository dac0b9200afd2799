import pytest

from ortdata._backends.cuda import compiling
from tests import systems
from tests.cuda import host, stand_in


@pytest.fixture
def launching(accelerator, monkeypatch):
    """A device that runs the generated kernels."""
    if not accelerator.is_cuda:
        if systems.IS_WINDOWS:
            pytest.skip("Windows has no c++ command")
        monkeypatch.setattr(compiling, "load_kernels", host.load_kernels)
    return accelerator


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """The stand-in's counters. A test fails if it does anything that CUDA forbids."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    counters = stand_in.counters()
    counters.faults = 0
    yield counters
    assert counters.faults == 0
