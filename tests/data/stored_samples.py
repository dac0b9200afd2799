"""What tests/stored/every-stage-*.pkl were made from. They name their files by relative paths."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

from ortdata.data import (
    Container,
    Dataset,
    Splits,
    interleave,
    read_csv,
    read_hdf5,
    read_parquet,
    read_sequences,
)

STORED = Path(__file__).parents[1] / "stored"


def jitter(x, rng):
    return x + rng.integers(100)


def write_files():
    np.save("x.npy", np.arange(4))
    Container(a={"b": np.arange(5)}).to_hdf5("rows.h5")
    shutil.copytree(STORED / "cache_v1", "cache")
    Path("t.csv").write_text("junk\nx;y;z\n0,5;oak;1\n1,5;-;2\n")
    pd.DataFrame({"x": [0.5, 1.5], "y": ["oak", "elm"]}).to_parquet("t.bin")
    for name, numbers in {"walk": [0, 1, 2, 4, 5], "run": [7, 8]}.items():
        Path("clips", name).mkdir(parents=True)
        for n in numbers:
            Path("clips", name, f"{n}.json").write_text(json.dumps({"t": n, "unused": 0}))


def pipelines():
    numbers = Dataset.from_arrays(np.arange(12))
    rows = Dataset.from_arrays({"x": np.arange(12), "y": np.arange(12) // 5})
    frames = read_sequences("clips", prune=["unused"], skip_frames=[("walk", 0)])
    splits = Splits(a=numbers.take(5), b=Dataset.from_arrays([20, 21, 22]), c=numbers.skip(5))
    table = read_csv("t.csv", columns=["x", "y"], missing=["-"], header=2, decimal=",")
    long, resumed = numbers, numbers.shuffle(5).batch(4).on_epoch_begin(int).on_epoch_end(float)
    for _ in range(60):
        long = long.skip(0)
    resumed.load_state_dict(resumed.state_dict() | {"epoch": 3, "position": 1})
    return {
        "npy": Dataset.from_arrays((Path("x.npy"), {"k": np.arange(4)})),
        "hdf5": read_hdf5("rows.h5").shard(1, 2),
        "frames": frames.window(2).shuffle(1, by_file=True),
        "frames in order": frames.shuffle(2, by_file=True, buffer=1, reshuffle=False),
        "frames in memory": frames.cache().window(2).with_ids("n"),
        "disk": Dataset.from_cache("cache").supervised("tokens", ["name"]),
        "batches in memory": numbers.shuffle(3).batch(5).cache().unbatch().with_ids(),
        "csv": table,
        "parquet": read_parquet("t.bin", columns=["y"]),
        "buffer": numbers.shuffle(4, buffer=3).random_map(jitter, 9).map(np.negative),
        "fixed": numbers.shuffle(6, reshuffle=False).split("[:25%]+[-2:]"),
        "padded": Dataset.from_arrays({"t": [[1, 2], [3], [4]]}).batch(2, True, pad={"t": -1}),
        "by": rows.window(2, 3, by="y").supervised({"in": "x"}, "y", "y"),
        "joined": numbers.take(2).concatenate(numbers).concatenate(splits["b"]).with_ids(),
        "repeated": numbers.shuffle(7).repeat().batch(5).take(4),
        "mixed": interleave([numbers.take(3), numbers.skip(9).repeat(2), numbers], 2, 2),
        "split": splits["c[:2]+b"].with_ids(),
        "long": long,
        "resumed": resumed,
        "delivered": numbers.batch(6).prefetch(3).to_device(["cpu", "cpu"]),
        "splits": splits,
    }


def behaviour(data):
    """The state and two epochs, as plain values."""
    if isinstance(data, Splits):
        data = data["+".join(data)].with_ids()
    return data.state_dict(), plain(list(data)), plain(list(data))


def plain(value):
    if isinstance(value, Container):
        return {key: plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value).tolist()
