"""A whole AdamW step of twelve architectures, against torch in the better of its memory layouts.

python -m benchmarks.architectures [model ...] [--threads N] [--cpu-time] [--profile]

A model is also "tuning", the half that the kernels were tuned on, or "held-out", the other half.
"""

import copy
import time
from math import isclose
from statistics import geometric_mean

import torch

from benchmarks.harness import OURS, model_parser, race, report, verdict
from benchmarks.steps import Work, our_steps, torch_steps
from benchmarks.zoo import HELD_OUT, MODELS, TUNING, load
from ortdata import Trainer, optim

EAGER, CHANNELS_LAST = "torch, fused AdamW", "torch, channels last"
EACH_FLOOR, MEAN_FLOOR = 1.3, 1.7
RATE, DECAY = 1e-4, 0.01
HALVES = {"tuning": TUNING, "held-out": HELD_OUT}


def trainer_for(work: Work, threads: int) -> Trainer:
    adamw = optim.AdamW(RATE, weight_decay=DECAY)
    return Trainer(work.model, "cross_entropy", adamw, threads=threads, seed=0)


def compare(name: str, work: Work, threads: int, rounds: int, cpu_time: bool) -> float:
    """Torch's better time over ours. All start from the same weights."""
    torch.set_num_threads(threads)
    contenders = {OURS: our_steps(trainer_for(work, threads), work.X, work.y, 1)}
    layouts = {EAGER: torch.preserve_format}
    if any(isinstance(layer, torch.nn.Conv2d) for layer in work.module.modules()):
        layouts[CHANNELS_LAST] = torch.channels_last
    for peer, layout in layouts.items():
        module = copy.deepcopy(work.module).to(memory_format=layout)
        adamw = torch.optim.AdamW(module.parameters(), RATE, weight_decay=DECAY, fused=True)
        contenders[peer] = torch_steps(module, work.X, work.y, 1, adamw, layout)
    # The first loss shows the same forward pass, and the second the same gradients and update.
    for _ in range(2):
        losses = {who: float(step().split()[-1]) for who, step in contenders.items()}
        if not all(isclose(losses[OURS], x, rel_tol=MODELS[name].rtol) for x in losses.values()):
            raise SystemExit(f"The losses of {name} differ: {losses}")
    results = race(contenders, rounds, *[time.process_time, min] * cpu_time)
    best = min(layouts, key=lambda peer: results[peer].seconds)
    report(f"{name}: {MODELS[name].title}, threads={threads}", results, {best: EACH_FLOOR})
    return results[best].seconds / results[OURS].seconds


def main() -> None:
    parser = model_parser(__doc__, MODELS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--cpu-time", action="store_true", help="least CPU time, for a busy machine"
    )
    parser.add_argument("--profile", action="store_true", help="print Trainer.profile instead")
    options = parser.parse_args()
    names = [name for each in options.models or MODELS for name in HALVES.get(each, [each])]
    if unknown := set(names).difference(MODELS):
        parser.error(f"there is no model {', '.join(unknown)}")
    counts = options.threads[:1] if options.cpu_time or options.profile else options.threads
    ratios: dict[int, dict[str, float]] = {threads: {} for threads in counts}
    for name in names:
        work = load(name)
        for threads, found in ratios.items():
            if options.profile:
                print(f"\n{name}: {trainer_for(work, threads).profile(work.X, work.y).table(24)}")
            else:
                found[name] = compare(name, work, threads, options.rounds, options.cpu_time)
    print()
    for threads, found in ratios.items():
        for half, members in (HALVES | {"all": MODELS}).items():
            if found.keys() >= members.keys():
                mean = geometric_mean(found[name] for name in members)
                print(f"Geometric mean against torch, {half}, threads={threads}: ", end="")
                print(f"{mean:.2f}x, target {MEAN_FLOOR}x {verdict(mean >= MEAN_FLOOR)}")


if __name__ == "__main__":
    main()
