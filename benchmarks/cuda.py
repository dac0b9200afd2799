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

TORCH = "torch, resident data, fused Adam"
PRECISIONS = ("tf32", "float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Row:
    # None stands for the convolutional network.
    widths: tuple[int, ...] | None
    batch: int
    batches: int
    target: float


ROWS = {
    "small": Row((20, 64, 32, 2), 32, 2000, 5.0),
    "medium": Row((784, 256, 10), 128, 500, 5.0),
    "large": Row((1024, 2048, 2048, 10), 4096, 32, 0.9),
    "cnn": Row(None, 64, 200, 0.9),
}


def ortdata_epoch(work: "Work", device: Device, data_device: Device | str) -> "Epoch":
    trainer = Trainer(
        work.exported(),
        "cross_entropy",
        optim.Adam(work.rate),
        device=device,
        precision=work.half,
        tf32=work.tf32,
    )
    loader = OrtDataLoader(work.X, work.y, None, work.batch, data_device, seed=0)
    return lambda: trainer.fit(loader, verbose=not trainer.steps)["loss"][-1]


def compare(row: Row, device: Device, precision: str) -> None:
    from benchmarks import cuda_peers as peers

    is_trial = not device.is_cuda
    batch, batches = (8, 4) if is_trial else (row.batch, row.batches)
    work = peers.Work.of(row.widths, batch, batches, precision, str(device))
    epochs = {
        OURS: ortdata_epoch(work, device, device),
        "ortdata, data on the host": ortdata_epoch(work, device, "cpu"),
        TORCH: peers.torch_resident(work),
        "torch, DataLoader": peers.torch_data_loader(work),
        "torch, CUDA graph": peers.torch_graph(work),
    }
    if (scan := peers.jax_scan(work)) is None:
        print(f"\nJAX has no {device} device, and is left out. Install jax[cuda13].")
    else:
        epochs["JAX scan"] = scan
    for warm_up in epochs.values():
        warm_up()
    contenders = {name: lambda epoch=epoch: f"loss {epoch():.3f}" for name, epoch in epochs.items()}
    network = "-".join(map(str, row.widths)) if row.widths else "CNN"
    report(
        f"{network}, {batches} batches of {batch}, {precision}, on {peers.device_name(work)}",
        race(contenders, 1 if is_trial else 5),
        None if is_trial else {TORCH: row.target},
    )


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", choices=PRECISIONS, default=PRECISIONS[0])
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
        device = SIMULATED
    for name in options.rows:
        compare(ROWS[name], device, options.precision)


if __name__ == "__main__":
    main(sys.argv[1:])
