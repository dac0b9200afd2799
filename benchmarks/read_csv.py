"""`read_csv` against pandas' on the same files, each into memory with its default threads."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import OURS, race, report
from ortdata.data import read_csv

ROWS = 100_000
# No more than pandas' time.
TARGET = {"pandas": 1.0}


def tables() -> Iterator[tuple[str, pd.DataFrame, dict]]:
    """Each with the options that pandas writes and reads it by."""
    rng = np.random.default_rng(0)
    floats = pd.DataFrame(rng.standard_normal((ROWS, 20))).add_prefix("x")
    yield "20 floats of 6 digits", floats.round(5), {}
    yield "20 floats of 17 digits", floats, {}
    yield "20 floats with missing values", floats.round(5).mask(floats > 1.5), {}
    yield "20 floats with decimal commas", floats.round(5), {"sep": ";", "decimal": ","}
    yield "20 integers", (floats * 1000).astype(int), {}
    pixels = rng.integers(256, size=(ROWS // 10, 784)) * (rng.random((ROWS // 10, 784)) < 0.2)
    yield "784 pixels", pd.DataFrame(pixels).add_prefix("p"), {}
    words = np.array(["oak", "red elm", "ash, white", "café", 'the "best" pine', "yew"])
    mixed = (
        floats.iloc[:, :4]
        .round(2)
        .assign(
            id=np.arange(ROWS),
            code=[f"{number:x}" for number in rng.integers(2**60, size=ROWS)],
            tree=rng.choice(words, ROWS),
            note=[" ".join(row) for row in rng.choice(words, (ROWS, 8))],
            sold=rng.random(ROWS) < 0.5,
            at=np.datetime64("2020-01-01", "s") + rng.integers(10**8, size=ROWS),
        )
    )
    yield "numbers, quoted text, flags and times", mixed, {}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for title, frame, options in tables():
            frame.to_csv(path, index=False, **options)
            dates = list(frame.select_dtypes("datetime"))
            contenders = {
                OURS: lambda: read_csv(path)[:].n_rows,
                "pandas": lambda: len(pd.read_csv(path, parse_dates=dates, **options)),  # noqa: B023
            }
            results = race(contenders, rounds=9)
            report(f"{title}, {path.stat().st_size / 1e6:.0f} MB", results, TARGET)


if __name__ == "__main__":
    main()
