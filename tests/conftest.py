import os

import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["MPLBACKEND"] = "Agg"
# scikit-learn skips one of its estimator checks without it.
os.environ["SCIPY_ARRAY_API"] = "1"

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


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


def pytest_collection_modifyitems(config, items):
    from ortdata._runtime.training import HAS_TRAINING

    if not HAS_TRAINING:
        dropped = [item for item in items if item.get_closest_marker("training_runtime")]
        config.hook.pytest_deselected(items=dropped)
        items[:] = [item for item in items if item not in dropped]
