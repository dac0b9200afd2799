"""A LoRA step against peft and in 4 bits, memory against torch, and what `recompute` saves.

Run with ``python -m benchmarks.fine_tuning [lora] [4-bit] [lora-memory] [gpt2] [recompute]``. It
downloads MiniLM, SmolLM2 and distilgpt2 from Hugging Face. Each peak is that of a process of its
own, which imports only its own framework.
"""

import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import OURS, race, report, verdict
from benchmarks.job_inputs import smollm_file
from benchmarks.transformers import in_new_process, megabytes, onnx_minilm
from ortdata import LoRA, Trainer, losses, optim
from ortdata._runtime.threads import default_threads

LORA_BATCH, GPT2_BATCH, LONG_BATCH, SHORT_BATCH = (16, 64), (4, 64), (32, 256), (1, 48)
RANK, ALPHA, RATE = 8, 16, 1e-4
PEFT, IN_FLOAT = "peft on torch", "ortdata on the file in float32"
Step = Callable[[], object]


def tokens(shape: tuple[int, int]) -> np.ndarray:
    return np.random.RandomState(0).randint(1000, 30000, shape)


def sentences(shape: tuple[int, int]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    ids = tokens(shape)
    X = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    return X, np.arange(len(ids)) % 2


def our_minilm(shape: tuple[int, int], **options: Any) -> Step:
    trainer = Trainer(onnx_minilm(), "cross_entropy", optim.AdamW(RATE), **options)
    return partial(trainer.step, *sentences(shape))


def our_lora(threads: int | None = None) -> Step:
    lora = LoRA(RANK, ALPHA, targets=["encoder"])
    return our_minilm(LORA_BATCH, adapter=lora, trainable=["head"], threads=threads)


def peft_lora(threads: int | None = None) -> Step:
    """The same 36 products and head. The ONNX file has no dropout, so neither has this."""
    import peft
    import torch
    import transformers

    torch.set_num_threads(threads or default_threads())
    name = "sentence-transformers/all-MiniLM-L6-v2"
    encoder = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    model, head = peft.get_peft_model(encoder, config).eval(), torch.nn.Linear(384, 2)
    X, y = sentences(LORA_BATCH)
    inputs = {name: torch.tensor(x) for name, x in X.items()}

    def logits() -> Any:
        mask = inputs["attention_mask"][..., None]
        return head((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1))

    return torch_step(torch.nn.ModuleList([model, head]), logits, y)


def torch_step(module: Any, logits: Callable[[], Any], y: np.ndarray) -> Step:
    import torch

    trained = [weight for weight in module.parameters() if weight.requires_grad]
    optimizer, labels = torch.optim.AdamW(trained, RATE, fused=True), torch.tensor(y).flatten()

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits().flatten(0, -2), labels).backward()
        optimizer.step()

    return step


def gpt2_module() -> Any:
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

        def forward(self, ids: Any) -> Any:
            return self.model(ids, use_cache=False).logits

    return Logits().eval()


def export_gpt2(path: Path) -> None:
    import torch

    with warnings.catch_warnings(action="ignore"):
        example = (torch.tensor(tokens(GPT2_BATCH)),)
        free = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
        torch.onnx.export(gpt2_module(), example, path, dynamic_shapes=free, verbose=False)


def our_gpt2(path: Path) -> Step:
    trainer = Trainer(path, losses.CrossEntropy(ignore_index=-100), optim.AdamW(RATE))
    ids = tokens(GPT2_BATCH)
    return partial(trainer.step, ids, np.roll(ids, -1, 1))


def torch_gpt2() -> Step:
    import torch

    module, ids = gpt2_module(), tokens(GPT2_BATCH)
    return torch_step(module, partial(module, torch.tensor(ids)), np.roll(ids, -1, 1))


def _peak(make: Callable[[], Step]) -> float:
    step = make()
    for _ in range(2):
        step()
    return megabytes("VmHWM")


def compare_peaks(title: str, limit: float, contenders: dict[str, Callable[[], Step]]) -> None:
    peaks = {name: in_new_process(partial(_peak, make)) for name, make in contenders.items()}
    ours, theirs = peaks.values()
    print(f"\n{title}")
    for name, peak in peaks.items():
        print(f"  {name:<34}{peak:>8.0f} MB")
    print(f"  {ours / theirs:.2f}x, target at most {limit:g}x {verdict(ours <= limit * theirs)}")


def lora() -> None:
    for threads in sorted({1, default_threads()}):
        steps = {OURS: our_lora(threads), PEFT: peft_lora(threads)}
        # The first round builds the graph and warms both up.
        race(steps, rounds=1)
        title = f"A LoRA step on MiniLM, batch {LORA_BATCH}, threads={threads}"
        report(title, race(steps, rounds=5), {PEFT: 1.2})


def four_bits() -> None:
    ids, adamw = tokens(SHORT_BATCH), optim.AdamW(RATE)
    X, steps = {"input_ids": ids, "attention_mask": np.ones_like(ids)}, {}
    for name, precision in ((OURS, "int4"), (IN_FLOAT, "fp32")):
        trainer = Trainer(smollm_file(precision), "next_token", adamw, adapter=LoRA(), threads=1)
        steps[name] = partial(trainer.step, X, ids)
    race(steps, rounds=2)
    title = f"A LoRA step on SmolLM2 in 4 bits, batch {SHORT_BATCH}, threads=1"
    report(title, race(steps, rounds=7), {IN_FLOAT: 0.96})


def lora_memory() -> None:
    title = f"Peak memory of LoRA on MiniLM, batch {LORA_BATCH}"
    compare_peaks(title, 1, {OURS: our_lora, PEFT: peft_lora})


def gpt2() -> None:
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(partial(export_gpt2, path := Path(folder, "distilgpt2.onnx")))
        title = f"Peak memory of training all of distilgpt2, batch {GPT2_BATCH}"
        compare_peaks(title, 1.1, {OURS: partial(our_gpt2, path), "torch": torch_gpt2})


def recompute() -> None:
    runs = {f"recompute={x}": partial(our_minilm, LONG_BATCH, recompute=x) for x in (True, False)}
    compare_peaks(f"Peak memory of training all of MiniLM, batch {LONG_BATCH}", 0.6, runs)


def main() -> None:
    parts = {"lora": lora, "4-bit": four_bits, "lora-memory": lora_memory}
    parts |= {"gpt2": gpt2, "recompute": recompute}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
