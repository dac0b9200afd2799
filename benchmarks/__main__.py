"""Runs the benchmarks one after another, each in a process of its own."""

import argparse
import subprocess
import sys

NAMES = [
    "estimators",
    "tables",
    "loader",
    "pipeline",
    "exported",
    "architectures",
    "prediction",
    "cores",
    "compilers",
    "bfloat16",
    "transformers",
    "fine_tuning",
    "jobs",
    "scripts",
    "ranks",
    "read_csv",
    "large_csv",
    "cuda",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(NAMES)}")
    names = parser.parse_args().names or NAMES
    runs = {name: subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]) for name in names}
    if failed := [name for name, run in runs.items() if run.returncode]:
        raise SystemExit(f"Failed: {', '.join(failed)}")


main()
