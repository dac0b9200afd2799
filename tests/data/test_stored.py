import pickle
from pathlib import Path

import numpy as np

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
