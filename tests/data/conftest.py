import pytest

from tests.loader.probes import hide_torch_from_workers


@pytest.fixture
def quick_children(monkeypatch, tmp_path_factory):
    hide_torch_from_workers(monkeypatch, tmp_path_factory.mktemp("no_torch"))
