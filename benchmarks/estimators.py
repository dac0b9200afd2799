"""A whole ten-epoch fit of an MLP, set-up included, against its peers.

python -m benchmarks.estimators [--threads N] [--work small|float64|fashion] [--rounds N]
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from sklearn.datasets import make_classification
from threadpoolctl import threadpool_limits

from benchmarks import mlp_peers as peers
from benchmarks.harness import OURS, race, report
from examples.fashion_mnist import load
from ortdata._backends import NATIVE, CompileOptions, choose_library, serialize
from ortdata._ir import Graph
from ortdata._runtime import Session

SKLEARN, TORCH, SKORCH = "scikit-learn", "torch loop, fused Adam", "skorch"
JAX, JAX_COMPILED = "JAX scan, with compiling", "JAX scan, already compiled"
PRODUCTS, DENSE_PRODUCTS = "the matrix products alone", "the same, with no zeros to skip"
# By work and threads. The products' ratio is their share of our time.
TARGETS = {
    ("small", 1): {SKLEARN: 12, JAX_COMPILED: 1},
    ("float64", 1): {SKLEARN: 8},
    ("fashion", 1): {SKLEARN: 2.2, TORCH: 1.6, PRODUCTS: 0.8},
    ("fashion", 2): {SKLEARN: 2.2, TORCH: 1.6, PRODUCTS: 0.8},
}


def small(rows: int = 32_768, dtype: type = np.float32) -> peers.Work:
    X, y = make_classification(rows, 20, n_informative=10, random_state=0)
    title = f"{rows:,} x 20 in {dtype.__name__}, layers 64-32, batch 32"
    return peers.Work(title, X.astype(dtype), y, (64, 32), 32)


def fashion() -> peers.Work:
    try:
        X, y = load("train")
    except FileNotFoundError as error:
        raise SystemExit(f"Fashion-MNIST is not timed. {error}") from None
    return peers.Work("Fashion-MNIST, one layer of 256, batch 128", X, y, (256,), 128)


WORKS = {"small": small, "float64": lambda: small(dtype=np.float64), "fashion": fashion}


def products(work: peers.Work, threads: int, batch: np.ndarray) -> Callable[[], None]:
    """Every step's products in our kernels, and nothing else: the least that a fit could take."""
    graph, results = Graph(), []
    for layer, (n, m) in enumerate(pairwise(work.widths)):
        shapes = {"x": (work.batch, n), "w": (n, m), "g": (work.batch, m)}
        x, w, g = (graph.input(f"{k}{layer}", np.float32, dims) for k, dims in shapes.items())
        results += [x @ w, x.op("Gemm", g, transA=1)] + [g.op("Gemm", w, transB=1)] * (layer > 0)
    outputs = {f"out{index}": x for index, x in enumerate(results)}
    model = serialize(outputs, NATIVE, CompileOptions(threads)).model.SerializeToString()
    session = Session(model, threads=threads, library=choose_library("native").path).native
    binding = session.io_binding()
    arrays = {x.name: np.ones(x.shape, np.float32) for x in graph.inputs} | {"x0": batch}
    for name in arrays:
        binding.bind_cpu_input(name, arrays[name])
    for name in outputs:
        binding.bind_output(name)

    def run(held: object = arrays) -> None:
        for _ in range(work.steps):
            session.run_with_iobinding(binding)

    return run


def compare(name: str, threads: int, rounds: int, epochs: int) -> None:
    work = replace(WORKS[name](), epochs=epochs)
    fits = {
        OURS: lambda: peers.ortdata_fit(work, threads),
        SKLEARN: lambda: peers.sklearn_fit(work),
    }
    others = {
        TORCH: lambda: peers.torch_fit(work),
        SKORCH: lambda: peers.skorch_fit(work),
        JAX: lambda: peers.jax_fit(work, compile_again=True),
        JAX_COMPILED: lambda: peers.jax_fit(work, compile_again=False),
    }
    fits |= {} if name == "float64" else others
    contenders = {name: lambda fit=fit: f"loss {fit():.4f}" for name, fit in fits.items()}
    # The small network's products take less time than a call into the runtime does.
    if name == "fashion":
        batch = work.X[: work.batch]
        contenders[PRODUCTS] = products(work, threads, batch)
        contenders[DENSE_PRODUCTS] = products(work, threads, batch + 1)
    results = race(contenders, rounds)
    title = f"{work.title}: {epochs} epochs ({work.steps:,} steps), threads={threads}"
    report(title, results, TARGETS.get((name, threads)))


def scaling(rounds: int) -> None:
    one, ten = small(), small(327_680)
    contenders = {
        OURS: lambda: f"loss {peers.ortdata_fit(one, 1):.4f}",
        "ten times the rows": lambda: f"loss {peers.ortdata_fit(ten, 1):.4f}",
    }
    report("Ten times the rows may cost at most 11x, threads=1", race(contenders, rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--work", choices=[*WORKS, "scaling"], action="append")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    if options.threads is None:
        command = [sys.executable, "-m", "benchmarks.estimators", *sys.argv[1:], "--threads"]
        runs = [subprocess.run([*command, str(threads)]) for threads in sorted({1, len(cores)})]
        raise SystemExit(max(abs(run.returncode) for run in runs))
    # JAX has no thread count to set, and sizes its pool by the cores that it may use.
    os.sched_setaffinity(0, cores[: options.threads])
    torch.set_num_threads(options.threads)
    with threadpool_limits(options.threads):
        for name in options.work or [*WORKS, "scaling"]:
            if name != "scaling":
                compare(name, options.threads, options.rounds, options.epochs)
            elif options.threads == 1:
                scaling(options.rounds)


if __name__ == "__main__":
    main()
