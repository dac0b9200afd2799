"""Whole fine-tuning jobs on real text and images, against transformers, peft and torch.

ortdata is timed from ``Trainer(...)`` to the last step, on one padded array. The peer is already
loaded, pads each batch to its own longest row, and has fused AdamW. Both start from the same
weights and take the same batches, and must give the same losses. "At its best", the peer also
groups rows by length, keeps only the logits that count, and computes a frozen front once.
"""

import argparse
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import job_inputs
from benchmarks.harness import OURS, Result, race, report, verdict
from benchmarks.job_inputs import Data
from benchmarks.transformers import in_new_process, megabytes
from ortdata import LoRA, OrtDataLoader, Trainer, optim

PEER, BEST = "the peer", "the peer at its best"
RATE = 1e-4


@dataclass(frozen=True, eq=False)
class Work:
    """What both sides do."""

    data: Callable[[], Data]
    batch_size: int
    epochs: int
    # Of the trainer.
    options: Mapping[str, Any]
    # From the module of the peers and a schedule, the peer's job.
    peer: Callable[[Any, Any], Callable[[], list[float]]]

    def orders(self, rows: int) -> list[np.ndarray]:
        return [np.random.default_rng(epoch).permutation(rows) for epoch in range(self.epochs)]

    def trainer(self, file: Path, threads: int) -> Trainer:
        return Trainer(file, optimizer=optim.AdamW(RATE), threads=threads, seed=0, **self.options)

    def ours(self, file: Path, threads: int) -> Callable[[], list[float]]:
        X, y = self.data()
        order = self.orders(len(y)).__getitem__

        def run() -> list[float]:
            loader = OrtDataLoader(X, y, batch_size=self.batch_size, order=order)
            return self.trainer(file, threads).fit(loader, self.epochs)["loss"]

        return run

    def theirs(self, threads: int, at_its_best: bool) -> Callable[[], list[float]]:
        import torch

        from benchmarks import job_peers

        torch.set_num_threads(threads)
        data = self.data()
        orders = self.orders(len(data[1]))
        schedule = job_peers.Schedule(data, self.batch_size, orders, RATE, at_its_best)
        return self.peer(job_peers, schedule)


def first_adapter() -> Path:
    """The adapter that ortdata starts from, for peft to start from too."""

    def write(folder: Path) -> None:
        trainer = CHATS.trainer(job_inputs.smollm_file("fp32"), 1)
        trainer.save_adapter(folder / "adapter_model.safetensors")

    return job_inputs.cached("smollm-adapter", write)


def _peft(peers: Any, schedule: Any) -> Any:
    return peers.smollm(schedule, first_adapter())


CLASSES, LORA = {"loss": "cross_entropy"}, {"loss": "next_token", "adapter": LoRA(8, 16)}
REVIEWS = Work(partial(job_inputs.reviews, 384), 32, 1, CLASSES, lambda peers, s: peers.minilm(s))
LAST_LAYER = Work(
    partial(job_inputs.reviews, 192),
    32,
    6,
    CLASSES | {"trainable": ["encoder.layer.5.*", "head.*"]},
    lambda peers, schedule: peers.minilm(schedule, last_layer_only=True),
)
LAST_BLOCK = Work(
    partial(job_inputs.images, 64),
    16,
    6,
    CLASSES | {"trainable": ["layer4.1.*", "fc.*"]},
    lambda peers, schedule: peers.resnet(schedule),
)
CHATS = Work(partial(job_inputs.chats, 48), 4, 1, LORA, _peft)
LONG_TEXTS = Work(partial(job_inputs.long_texts, 8, 512), 4, 1, LORA, _peft)


def timed(job: Callable[[], list[float]]) -> tuple[Result, list[float]]:
    losses: list[float] = []

    def run() -> str:
        start = time.process_time()
        losses.extend(job())
        return f"CPU {time.process_time() - start:.1f} s, loss {losses[-1]:.4f}"

    return race({"": run}, rounds=1)[""], losses


@cache
def peer_timed(work: Work, threads: int, at_its_best: bool) -> tuple[Result, list[float]]:
    return timed(work.theirs(threads, at_its_best))


@dataclass(frozen=True)
class Race:
    title: str
    work: Work
    file: Callable[[], Path]
    floor: float
    # How far the losses may differ, as a share of the first epoch's.
    tolerance: float = 0.01

    def __call__(self, threads: int, is_alone: bool) -> None:
        runs = {OURS: timed(self.work.ours(self.file(), threads))}
        for name in () if is_alone else (PEER, BEST):
            runs[name] = peer_timed(self.work, threads, name == BEST)
        results = {name: result for name, (result, _) in runs.items()}
        report(f"{self.title}, threads={threads}", results, {PEER: self.floor})
        if not is_alone:
            check_losses(runs[OURS][1], runs[PEER][1], self.tolerance)


def check_losses(ours: list[float], theirs: list[float], tolerance: float) -> None:
    if not np.allclose(ours, theirs, rtol=0, atol=tolerance * theirs[0]):
        raise SystemExit(f"The two sides did different work: the losses are {ours} and {theirs}.")


def padding(threads: int, _: bool) -> None:
    X, y = job_inputs.reviews(384)
    rows = np.flatnonzero(X["attention_mask"].sum(1) >= 24)[:32]
    steps, losses = {}, []
    for name, extra in {OURS: 0, "padded to 128": 104}.items():
        batch = {key: np.pad(x[rows, :24], [(0, 0), (0, extra)]) for key, x in X.items()}
        steps[name] = partial(
            REVIEWS.trainer(job_inputs.minilm_file(), threads).step, batch, y[rows]
        )
        losses.append([steps[name]()])
    check_losses(*losses, 1e-4)
    results = race(steps, rounds=5)
    report(f"A step of MiniLM on 32 rows of 24 tokens, threads={threads}", results)
    plain, padded = (each.seconds for each in results.values())
    print(f"  {padded / plain:.2f}x, target at most 1.25x {verdict(padded <= 1.25 * plain)}")


def _peak(name: str, threads: int) -> tuple[float, list[float]]:
    file = job_inputs.smollm_file("fp32")
    job = LONG_TEXTS.ours(file, threads) if name == OURS else LONG_TEXTS.theirs(threads, False)
    losses = job()
    return megabytes("VmHWM"), losses


def memory(threads: int, is_alone: bool) -> None:
    """Each peak is that of a process of its own, over two steps."""
    first_adapter()
    print(f"\nPeak memory of LoRA on SmolLM2 at 4 x 512 tokens, threads={threads}")
    runs = []
    for name in [OURS] if is_alone else [OURS, PEER]:
        runs.append(in_new_process(partial(_peak, name, threads)))
        print(f"  {name:<34}{runs[-1][0]:>8.0f} MB", flush=True)
    if not is_alone:
        (ours, our_losses), (theirs, their_losses) = runs
        print(f"  {ours / theirs:.2f}x, target at most 0.5x {verdict(ours <= theirs / 2)}")
        check_losses(our_losses, their_losses, 0.01)


JOBS: dict[str, Callable[[int, bool], None]] = {
    "minilm": Race("MiniLM, all weights, 384 reviews", REVIEWS, job_inputs.minilm_file, 2.2),
    "last-layer": Race(
        "MiniLM, the last layer, 192 reviews, six epochs", LAST_LAYER, job_inputs.minilm_file, 4
    ),
    "lora": Race("LoRA on SmolLM2, 48 chats", CHATS, partial(job_inputs.smollm_file, "fp32"), 2),
    # The peer stays in float, so quantization alone parts the losses.
    "lora-int4": Race(
        "LoRA on SmolLM2 in 4 bits, 48 chats",
        CHATS,
        partial(job_inputs.smollm_file, "int4"),
        floor=2,
        tolerance=0.25,
    ),
    "resnet": Race(
        "ResNet-18, the last block, 64 images, six epochs", LAST_BLOCK, job_inputs.resnet_file, 2.5
    ),
    "padding": padding,
    "memory": memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"by default all: {', '.join(JOBS)}")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--ours", action="store_true", help="leave out the peers")
    options = parser.parse_args()
    if unknown := [name for name in options.jobs if name not in JOBS]:
        parser.error(f"there is no job {unknown[0]!r}")
    for name in options.jobs or JOBS:
        for threads in options.threads[-1:] if name == "memory" else options.threads:
            JOBS[name](threads, options.ours)


if __name__ == "__main__":
    main()
