import pytest

from ortdata._backends.native.library import usable_builds
from tests.kernels.engines import REPLAYS, InRuntime, Replayed

*SLOWER, FASTEST = usable_builds()
ENGINES = [
    FASTEST,
    *(pytest.param(name, marks=pytest.mark.stock_only) for name in SLOWER),
    *(pytest.param(name, marks=pytest.mark.slow) for name in REPLAYS),
]


@pytest.fixture(scope="session", params=ENGINES)
def engine(request):
    """Each instruction set that this machine has, and the builds that are replayed."""
    name = request.param
    engine = Replayed(name) if name in REPLAYS else InRuntime(usable_builds()[name])
    yield engine
    engine.close()
