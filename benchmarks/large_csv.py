"""Private memory of `ortdata train` on a large CSV, and what its second epoch reads. Linux only.

    python -m benchmarks.large_csv [GIGABYTES]

It needs about three times the file's size in the temporary folder.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import verdict

TARGET_BYTES = 300e6
BLOCK_ROWS = 20_000


def write_table(path: Path, n_bytes: float) -> int:
    """28 numbers, one at times missing, a category, a date, an id and a target. Gives the rows."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((BLOCK_ROWS, 28))
    frame = pd.DataFrame(X).add_prefix("x")
    frame["x0"] = frame["x0"].mask(rng.random(BLOCK_ROWS) < 0.05)
    shop = rng.integers(20, size=BLOCK_ROWS)
    frame["shop"] = [f"shop {number}" for number in shop]
    frame["day"] = np.datetime64("2020-01-01") + rng.integers(1500, size=BLOCK_ROWS).astype("m8[D]")
    frame["order"] = [f"@-{row}" for row in range(BLOCK_ROWS)]
    frame["y"] = X[:, 1] * X[:, 2] + X[:, 3] + shop / 10
    header, _, block = frame.to_csv(index=False, float_format="%.6f").partition("\n")
    blocks = max(1, round(n_bytes / len(block)))
    with path.open("w", newline="") as file:
        file.write(header + "\n")
        for number in range(blocks):
            file.write(block.replace("@", f"A{number}"))
    return blocks * BLOCK_ROWS


def counter(pid: int, file: str, name: str) -> int:
    match = re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text())
    return int(match[1]) if match else 0


def watch_memory(pid: int, samples: list[int], done: threading.Event) -> None:
    """Pages of mapped files are the system's to drop, so only anonymous memory counts."""
    while not done.wait(0.01):
        samples.append(1024 * counter(pid, "status", "RssAnon"))


def train(table: Path) -> tuple[int, int, list[float]]:
    """The peak of private memory, the bytes read in epoch 2, and when each epoch ended."""
    command = [sys.executable, "-m", "ortdata", "train", str(table), "--target", "y"]
    command += ["--epochs", "2", "--out", str(table.with_suffix(".onnx"))]
    samples, reads, ends, done = [0], [], [], threading.Event()
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        watcher = threading.Thread(target=watch_memory, args=(child.pid, samples, done))
        watcher.start()
        for line in child.stderr or ():
            print(line, end="", flush=True)
            if line.startswith("epoch"):
                reads.append(counter(child.pid, "io", "rchar"))
                ends.append(time.perf_counter() - start)
                # From here on, training can finish only if it does not need the file.
                table.unlink(missing_ok=True)
        done.set()
        watcher.join()
    if child.returncode:
        raise SystemExit(f"ortdata train failed with status {child.returncode}.")
    return max(samples), reads[1] - reads[0], ends


def main(gigabytes: float = 2.0) -> None:
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "table.csv")
        rows = write_table(table, gigabytes * 1e9)
        print(
            f"\nTraining from a CSV of {table.stat().st_size / 1e9:.2f} GB, {rows:,} rows",
            flush=True,
        )
        peak, read, (first, second) = train(table)
    target = f"target {TARGET_BYTES / 1e6:.0f} MB {verdict(peak < TARGET_BYTES)}"
    print(f"  peak private memory     {peak / 1e6:8.0f} MB  {target}")
    print(f"  parsing and epoch 1     {first:8.1f} s")
    print(f"  epoch 2, CSV deleted    {second - first:8.1f} s  {read:,} bytes of file reads")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gigabytes", type=float, nargs="?", default=2.0)
    main(parser.parse_args().gigabytes)
