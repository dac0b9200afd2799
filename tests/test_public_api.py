import doctest
import inspect
import subprocess
import sys
from importlib import import_module

import pytest

import ortdata


@pytest.mark.stock_only
@pytest.mark.parametrize(
    ("name", "unwanted"),
    [("OrtDataLoader", {"onnx", "sklearn", "pandas"}), ("Trainer", {"sklearn", "pandas", "torch"})],
)
def test_a_name_loads_no_library_that_it_does_not_need(name, unwanted):
    program = f"import sys; from ortdata import {name}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "onnxruntime" in loaded
    assert not unwanted.intersection(loaded)


def public_things():
    for name in ortdata.__all__:
        thing = getattr(ortdata, name)
        yield thing
        if inspect.ismodule(thing):
            yield from (getattr(thing, inner) for inner in thing.__all__)


def test_the_examples_in_public_docstrings_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, names = doctest.DocTestRunner(), vars(ortdata.data) | vars(ortdata.layers)
    names |= {name: getattr(ortdata, name) for name in ortdata.__all__}
    for thing in public_things():
        finder = doctest.DocTestFinder(recurse=not inspect.ismodule(thing))
        for test in finder.find(thing, module=False, globs=names | {"np": import_module("numpy")}):
            runner.run(test)
    assert runner.tries > 20
    assert runner.failures == 0
