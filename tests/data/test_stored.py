import pickle
from pathlib import Path

import numpy as np
import pandas as pd

STORED = Path(__file__).parents[1] / "stored"


def as_list(x):
    return (x.numpy() if hasattr(x, "numpy") else x).tolist()


def test_datasets_that_were_pickled_under_earlier_module_names_open():
    datasets = pickle.loads((STORED / "datasets-1.pkl").read_bytes())
    found = {name: [as_list(batch["x"]) for batch in data] for name, data in datasets.items()}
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
