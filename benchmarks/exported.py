"""A whole Adam step of six exported models, against torch eager and torch.compile.

python -m benchmarks.exported [model ...] [--threads N] [--no-compile]
"""

import argparse
import copy
from statistics import geometric_mean

import torch

from benchmarks import recurrent, transformers, vision
from benchmarks.harness import OURS, model_parser, race, report, verdict
from benchmarks.steps import Work, our_steps, torch_steps
from ortdata import Trainer, optim

EAGER, COMPILED = "torch, fused Adam", "torch.compile, fused Adam"
EACH_FLOOR, MEAN_FLOOR = 1.1, 1.5
# A title, the work, and the steps in a round.
MODELS = {
    "gru": ("GRU of width 128, 32 x 64 tokens", recurrent.gru, 5),
    "lstm": ("Bidirectional LSTM of width 128, 32 x 64 tokens", recurrent.lstm, 5),
    "cnn": ("CNN with BatchNorm, 64 images", vision.cnn, 3),
    "mlp": ("MLP 784-512-512-10 with LayerNorm and GELU, batch 128", transformers.mlp, 20),
    "encoder": ("TransformerEncoder, 2 layers of 128, 32 x 64 tokens", transformers.encoder, 3),
    "minilm": ("MiniLM, 16 x 48 tokens", transformers.minilm, 1),
}


def compare(title: str, work: Work, steps: int, threads: int, compiles: bool) -> float:
    """Torch eager's time over ours. All start from the same weights."""
    torch.set_num_threads(threads)
    trainer = Trainer(work.model, "cross_entropy", optim.Adam(1e-4), threads=threads)
    contenders = {OURS: our_steps(trainer, work.X, work.y, steps)}
    contenders[EAGER] = torch_steps(copy.deepcopy(work.module), work.X, work.y, steps)
    if compiles:
        torch.compiler.reset()
        module = torch.compile(copy.deepcopy(work.module))
        contenders[COMPILED] = torch_steps(module, work.X, work.y, steps)
    for warm_up in contenders.values():
        warm_up()
    results = race(contenders, 5)
    report(f"{title}: {steps} steps, threads={threads}", results, {EAGER: EACH_FLOOR})
    return results[EAGER].seconds / results[OURS].seconds


def main() -> None:
    parser = model_parser(__doc__, MODELS)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    ratios: dict[int, list[float]] = {threads: [] for threads in options.threads}
    for title, make, steps in map(MODELS.__getitem__, options.models or MODELS):
        torch.manual_seed(0)
        work = Work(*make())
        for threads, found in ratios.items():
            found.append(compare(title, work, steps, threads, options.compile))
    print()
    for threads, mean in zip(ratios, map(geometric_mean, ratios.values()), strict=True):
        print(f"Geometric mean against torch eager, threads={threads}: {mean:.2f}x, ", end="")
        print(f"target {MEAN_FLOOR}x {verdict(mean >= MEAN_FLOOR)}")


if __name__ == "__main__":
    main()
