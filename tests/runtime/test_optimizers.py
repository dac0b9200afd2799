import re

import numpy as np
import pytest

from ortdata._runtime import optimizers, session
from tests.models import linear

# A session cannot do without these.
REQUIRED = {
    "CastFloat16Transformer",
    "EnsureUniqueDQForNodeUnit",
    "MemcpyTransformer",
    "MemoryOptimizer",
    "RemoveDuplicateCastTransformer",
}


@pytest.fixture
def optimizers_run(monkeypatch, capfd):
    def by_the_log():
        monkeypatch.setattr(session, "_FATAL_ONLY", 0)
        session.Session(linear(np.ones((2, 1))).SerializeToString(), threads=1)
        # On Windows the log is in UTF-16.
        log = capfd.readouterr().err.replace("\0", "")
        names = set(re.findall(r"GraphTransformer (\S+) modified", log))
        assert names
        return names - REQUIRED

    return by_the_log


def test_only_trusted_optimizers_run(optimizers_run):
    assert optimizers_run() <= optimizers.TRUSTED


def test_a_release_that_is_not_surveyed_runs_none(optimizers_run, monkeypatch):
    monkeypatch.setattr(optimizers, "_NEWEST_SURVEYED", (1, 0))
    monkeypatch.setattr(optimizers, "_SURVEYED", frozenset())
    assert not optimizers_run()
