import gc
import os
import pathlib
import signal
from contextlib import suppress

import pytest
from hypothesis import settings

from tests import systems

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["MPLBACKEND"] = "Agg"
# scikit-learn skips one of its estimator checks without it.
os.environ["SCIPY_ARRAY_API"] = "1"
# The workers share the cores, so a thread that spins while it waits only holds up another test.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# A shell starts a background job with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(50_000)

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _sessions_do_not_spin():
    import onnxruntime

    spinning = "session.intra_op.allow_spinning"

    class Options(onnxruntime.SessionOptions):
        def __init__(self):
            super().__init__()
            super().add_session_config_entry(spinning, "0")

        def add_session_config_entry(self, key, value):
            # The runtime logs a warning when an entry is set again.
            if key != spinning:
                super().add_session_config_entry(key, value)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxruntime, "SessionOptions", Options)
        yield


@pytest.fixture(scope="session", autouse=True)
def _children_have_no_torch(tmp_path_factory):
    """onnxruntime-training imports torch where it finds it, which takes each child seconds."""
    from ortdata._runtime.training import HAS_TRAINING

    with pytest.MonkeyPatch.context() as patch:
        if HAS_TRAINING:
            folder = tmp_path_factory.mktemp("no_torch")
            (folder / "torch.py").write_text("raise ImportError('torch is hidden')")
            patch.syspath_prepend(folder)
            patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session", autouse=systems.IS_WINDOWS)
def _on_windows():
    class NoLinks(pytest.skip.Exception, OSError):
        """It skips the test, unless the caller can do without the link, as pytest can."""

    def link_or_skip(target, link, *arguments, make=os.symlink):
        # Wine only says that it has.
        with suppress(OSError):
            make(target, link, *arguments)
        if not os.path.islink(link):
            raise NoLinks("Wine cannot make symbolic links, nor Windows without the privilege")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "symlink", link_or_skip)
        # The first releases, which ran on Linux alone, pickled that system's class of path.
        patch.setattr(pathlib, "PosixPath", pathlib.WindowsPath)
        yield


def _device(name):
    """The simulated one is the CPU, driven by the code that drives a GPU."""
    from ortdata._runtime.cuda import DeviceError
    from ortdata._runtime.devices import SIMULATED, require_device

    try:
        return SIMULATED if name == "simulated" else require_device(name)
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["cpu", "simulated", "cuda"])
def device(request):
    return _device(request.param)


@pytest.fixture(params=["simulated", "cuda"])
def accelerator(request):
    """A device with memory of its own."""
    return _device(request.param)


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="set by tests.cuda.stand_in")


def pytest_collection_modifyitems(config, items):
    from ortdata._runtime.training import HAS_TRAINING

    def can_run(item):
        # No result means anything on the stand-in, so nothing else runs there.
        is_in_place = bool(item.get_closest_marker("stand_in")) == config.getoption("--stand-in")
        return is_in_place and (HAS_TRAINING or not item.get_closest_marker("training_runtime"))

    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)


def pytest_collection_finish():
    # Every full collection would otherwise walk all of torch and scikit-learn.
    gc.freeze()
