import pytest

from ortdata._backends.native.library import usable_builds
from tests.kernels.engines import REPLAYS, InRuntime, RaceChecked, Replayed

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
    if name not in REPLAYS:
        engine = InRuntime(usable_builds()[name])
    else:
        engine = RaceChecked() if name == "races" else Replayed(name)
    yield engine
    engine.close()


def pytest_collection_modifyitems(items):
    """ThreadSanitizer is slow, and these have no job that other tests lack."""
    repeats = (
        "test_nan_and_infinity",
        "test_no_rows",
        "test_a_row_depends_on_no_other_row",
        "test_a_function_is_within",
        "test_bfloat16_rounds_the_operands",
    )
    items[:] = [x for x in items if not (x.name.startswith(repeats) and "[races" in x.name)]
