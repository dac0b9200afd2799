import shlex
from contextlib import chdir

import pytest

from ortdata.cli import main
from tests import systems
from tests.cli.tables import orders


def words(line):
    """A backslash in Windows' paths is no escape."""
    return shlex.split(line.replace("\\", "\\\\") if systems.IS_WINDOWS else line)


class Command:
    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, line):
        status = main(words(line))
        printed = self.capsys.readouterr()
        assert status == 0, printed.err
        return printed

    def error(self, line):
        """The one line with which the command fails."""
        assert main(words(line)) in (1, 2)
        lines = self.capsys.readouterr().err.splitlines()
        (error,) = [line for line in lines if not line.startswith(("note: ", "epoch "))]
        assert error.startswith("ortdata: error: ")
        return error


@pytest.fixture
def ortdata(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return Command(capsys)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A folder with orders.csv, and models of its `price` and its `size`."""
    folder = tmp_path_factory.mktemp("trained")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        orders(800).to_csv("orders.csv", index=False)
        for target, other in [("price", "size"), ("size", "price")]:
            line = f"train orders.csv --target {target} --ignore {other} --out {target}.onnx"
            assert main([*line.split(), "--epochs", "25", "--quiet"]) == 0
    return folder
