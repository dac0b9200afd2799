import copy
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ortdata.data import Dataset, Splits
from tests.data.stored_samples import STORED, behaviour, pipelines, plain, write_files
from tests.loader.probes import python


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files()


def behaviours(datasets):
    return {name: behaviour(data) for name, data in datasets.items()}


def test_datasets_that_the_first_release_pickled_open():
    datasets = pickle.loads((STORED / "datasets-1.pkl").read_bytes())
    found = {name: [plain(batch["x"]) for batch in data] for name, data in datasets.items()}
    assert found == {
        "mapped": [[6, 2, 11, 9], [3, 7, 8, 1], [4, 0, 10, 5]],
        "joined": [[0, 1, 2, 10, 11]] * 2,
        "windows": [np.arange(12).reshape(4, 3).tolist()],
        "mixed": [[0, 1, 1, 5, 9]],
    }


def test_tables_that_the_first_release_pickled_open(tmp_path, monkeypatch):
    """They name their files by relative paths. The first of each pair had been read."""
    monkeypatch.chdir(tmp_path)
    Path("t.csv").write_text("x;y\n0,5;oak\n1,5;elm\n")
    pd.DataFrame({"x": [0.5, 1.5], "y": ["oak", "elm"]}).to_parquet("t.parquet")
    datasets = pickle.loads((STORED / "tables-1.pkl").read_bytes())
    assert [(len(ds), ds[1].x, ds[0].y) for ds in datasets] == [(2, 1.5, "oak")] * 4


@pytest.mark.parametrize("sample", sorted(path.name for path in STORED.glob("every-stage-*")))
def test_every_stored_stage_gives_what_it_gave(sample, files):
    datasets, wanted = pickle.loads((STORED / sample).read_bytes())
    assert (datasets["resumed"]._epochs.on_begin, datasets["resumed"].position) == ([int], 1)
    assert behaviours(copy.deepcopy(datasets)) == behaviours(datasets) == wanted
    assert behaviours(pipelines()).items() >= wanted.items()


def test_an_old_pickle_opens_before_anything_is_imported(files):
    program = """
import os, pathlib, pickle
pathlib.PosixPath = type(pathlib.Path())
os.chdir(sys.argv[2])
# The pickle names this file's mapped functions.
sys.path.append(sys.argv[3])
print(len(pickle.load(open(sys.argv[1], "rb"))[0]["csv"]))
"""
    done = python(program, STORED / "every-stage-1a.pkl", Path.cwd(), STORED.parents[1])
    assert done.stdout == "2\n", done.stderr


def test_a_pickle_names_only_public_classes(files):
    datasets = pipelines()
    len(datasets["csv"])
    message = pickle.dumps(datasets)
    texts = {text for _, text, _ in pickletools.genops(message) if isinstance(text, str)}
    assert {text for text in texts if text.startswith("ortdata")} == {"ortdata.data"}
    # Neither class opens on the other system.
    assert not texts & {"PosixPath", "WindowsPath"}
    assert behaviours(pickle.loads(message)) == behaviours(datasets)


def test_datasets_that_shared_a_source_still_do():
    rows = Dataset.from_arrays(np.arange(5))
    for _ in range(2):
        first, rest = pickle.loads(pickle.dumps((rows.take(2), rows.skip(2))))
        assert Splits(a=rest, b=first)["a+b"].with_ids()[:].id.tolist() == [2, 3, 4, 0, 1]
        assert copy.copy(rows)[4] == 4


def test_a_later_pickle_is_refused():
    state = Dataset.from_arrays([1]).__getstate__() | {"version": 99}
    with pytest.raises(ValueError, match="Upgrade ortdata"):
        Dataset.__new__(Dataset).__setstate__(state)
