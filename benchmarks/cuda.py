"""Epochs of Adam on a GPU, against torch and JAX at the same precision.

Every contender starts from the same weights and trains one epoch before it is timed, so no time
includes compiling or capturing. `--device cpu` is a short trial of this code, and no measurement.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from benchmarks.harness import OURS, race, report
from ortdata import OrtDataLoader, Trainer, optim
from ortdata._runtime.cuda import DeviceError
from ortdata._runtime.devices import SIMULATED, Device, require_device

if TYPE_CHECKING:
    from benchmarks.cuda_peers import Epoch, Work

STANDARD, GRAPH, SCAN = "ortdata, standard kernels", "torch, CUDA graph", "JAX scan"
PRECISIONS = ("tf32", "bfloat16", "float32", "float16")


@dataclass(frozen=True)
class Row:
    network: str
    batch: int
    batches: int
    # The peers that ortdata must at least equal.
    floors: tuple[str, ...] = (GRAPH,)


ROWS = {
    "small": Row("20-64-32-2", 32, 2000, (GRAPH, SCAN)),
    "medium": Row("784-256-10", 128, 500, (GRAPH, SCAN)),
    "large": Row("1024-2048-2048-10", 4096, 32),
    "cnn": Row("CNN", 64, 200),
    "bert": Row("BERT", 32, 50),
}


def ortdata_epoch(work: "Work", device: Device, data_device: Device | str, kernels: str) -> "Epoch":
    trainer = Trainer(
        work.exported(),
        "cross_entropy",
        optim.Adam(work.rate),
        device=device,
        precision=work.half,
        tf32=work.tf32,
        kernels=kernels,
    )
    loader = OrtDataLoader(work.X, work.y, None, work.batch, data_device, seed=0)
    return lambda: trainer.fit(loader, verbose=not trainer.steps)["loss"][-1]


def compare(row: Row, device: Device, precision: str, kernels: str) -> str:
    """Print every contender's time, and give the summary's line."""
    from benchmarks import cuda_peers as peers

    is_trial = not device.is_cuda
    batch, batches = (8, 2) if is_trial else (row.batch, row.batches)
    work = peers.Work.of(row.network, batch, batches, precision, str(device))
    epochs = {
        OURS: ortdata_epoch(work, device, device, kernels),
        "ortdata, data on the host": ortdata_epoch(work, device, "cpu", kernels),
        "torch, resident data, fused Adam": peers.torch_resident(work),
        "torch, DataLoader": peers.torch_data_loader(work),
        GRAPH: peers.torch_graph(work),
    }
    if kernels == "native":
        epochs[STANDARD] = ortdata_epoch(work, device, device, "standard")
    if row.network != "BERT":
        if (scan := peers.jax_scan(work)) is None:
            print(f"\nJAX has no {device} device, and is left out. Install jax[cuda13].")
        else:
            epochs[SCAN] = scan
    for warm_up in epochs.values():
        warm_up()
    contenders = {name: lambda epoch=epoch: f"loss {epoch():.3f}" for name, epoch in epochs.items()}
    results = race(contenders, 1 if is_trial else 5)
    report(
        f"{row.network}, {batches} batches of {batch}, {precision}, on {peers.device_name(work)}",
        results,
        None if is_trial else dict.fromkeys(row.floors, 1.0),
    )
    ours = results[OURS].seconds
    ratios = (
        f"{results[name].seconds / ours:.2f}x" if name in results else ""
        for name in (STANDARD, GRAPH, SCAN)
    )
    return _line(
        f"{row.network}, batch {batch}", precision, f"{ours / batches * 1e6:,.0f}", *ratios
    )


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS[:2])
    parser.add_argument("--kernels", choices=("native", "standard"), default="native")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    options = parser.parse_args(arguments)
    try:
        device = require_device(options.device)
    except DeviceError as error:
        print(f"\nNo GPU can be used, so the CUDA benchmark measures nothing. {error}")
        return
    if device.is_cuda:
        import torch

        if not torch.cuda.is_available():
            raise SystemExit("This torch cannot use the GPU. Install its CUDA build.")
    else:
        print("A trial of the benchmark's code on the CPU. The times say nothing about a GPU.")
        device, options.kernels = SIMULATED, "standard"
    lines = [
        compare(ROWS[name], device, precision, options.kernels)
        for name in options.rows
        for precision in options.precision
    ]
    header = ("network", "precision", "µs a step", STANDARD, GRAPH, SCAN)
    print("", _line(*header), _line(*["---"] * len(header)), *lines, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
