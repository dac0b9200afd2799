"""The jobs of `benchmarks.jobs` in transformers, peft and torch.

Each function loads a model, and gives the job to time, which gives each epoch's mean loss.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import peft
import torch
import transformers
from torch.nn.functional import cross_entropy

from benchmarks.job_inputs import IGNORED, MINILM, SMOLLM, Data, minilm_file, torch_resnet

Job = Callable[[], list[float]]
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@dataclass(frozen=True)
class Schedule:
    data: Data
    batch_size: int
    # The order of the rows in each epoch.
    orders: Sequence[np.ndarray]
    rate: float
    # At its best, the peer groups rows by length, and is helped by hand to skip what it can.
    at_its_best: bool

    def batches(self, order: np.ndarray) -> Iterator[np.ndarray]:
        if self.at_its_best and (mask := self.data[0].get("attention_mask")) is not None:
            groups = self._split(mask.sum(1).argsort(kind="stable"))
            return (groups[at] for at in order if at < len(groups))
        return iter(self._split(order))

    def inputs(self, rows: np.ndarray) -> dict[str, torch.Tensor]:
        """Padded to the longest of these rows."""
        X = {name: torch.from_numpy(x[rows]) for name, x in self.data[0].items()}
        longest = X["attention_mask"].sum(1).max() if "attention_mask" in X else None
        return {name: x[:, :longest] for name, x in X.items()}

    def labels(self, rows: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self.data[1][rows])

    def job(self, modules: Sequence[Any], loss: Callable[[np.ndarray], torch.Tensor]) -> Job:
        def run() -> list[float]:
            weights = [w for module in modules for w in module.parameters() if w.requires_grad]
            optimizer, means = torch.optim.AdamW(weights, self.rate, fused=True), []
            for order in self.orders:
                losses, counts = [], []
                for rows in self.batches(order):
                    optimizer.zero_grad()
                    (value := loss(rows)).backward()
                    optimizer.step()
                    losses.append(value.item())
                    counts.append(np.sum(self.data[1][rows] != IGNORED))
                means.append(float(np.average(losses, weights=counts)))
            return means

        return run

    def features(self, front: Callable[[np.ndarray], torch.Tensor]) -> Callable[..., torch.Tensor]:
        """At its best, the peer computes a frozen front once for each row."""
        kept: dict[int, torch.Tensor] = {}

        def once(rows: np.ndarray) -> torch.Tensor:
            if rows[0] not in kept:
                kept.update(zip(rows, front(rows), strict=True))
            return torch.stack([kept[row] for row in rows])

        return once if self.at_its_best else front

    def _split(self, order: np.ndarray) -> list[np.ndarray]:
        return np.split(order, range(self.batch_size, len(order), self.batch_size))


def minilm(schedule: Schedule, *, last_layer_only: bool = False) -> Job:
    """The ONNX file has no dropout, so neither has this."""
    bert = transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False).eval()
    head, stored = torch.nn.Linear(384, 2), onnx.load(minilm_file()).graph.initializer
    start = {
        w.name: torch.tensor(onnx.numpy_helper.to_array(w)) for w in stored if "head" in w.name
    }
    head.load_state_dict({"weight": start["head.1.weight"].T, "bias": start["head.1.bias"]})
    last = bert.encoder.layer[-1]
    if last_layer_only:
        bert.requires_grad_(False)
        last.requires_grad_(True)
    if is_cut := last_layer_only and schedule.at_its_best:
        del bert.encoder.layer[-1]

    def encoded(rows: np.ndarray) -> torch.Tensor:
        return bert(**schedule.inputs(rows)).last_hidden_state

    front = schedule.features(encoded)

    def loss(rows: np.ndarray) -> torch.Tensor:
        mask = schedule.inputs(rows)["attention_mask"]
        states = last(front(rows), mask[:, None, None].bool()) if is_cut else encoded(rows)
        pooled = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return cross_entropy(head(pooled), schedule.labels(rows))

    return schedule.job([bert, head, *[last] * is_cut], loss)


def smollm(schedule: Schedule, adapter: Path) -> Job:
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)

    def loss(rows: np.ndarray) -> torch.Tensor:
        X = schedule.inputs(rows)
        labels = schedule.labels(rows)[:, : X["input_ids"].shape[1]]
        if not schedule.at_its_best:
            return model(**X, labels=labels, use_cache=False).loss
        (steps,) = torch.where((labels[:, 1:] != IGNORED).any(0))
        logits = model(**X, logits_to_keep=steps, use_cache=False).logits
        return cross_entropy(logits.flatten(0, 1), labels[:, steps + 1].flatten())

    return schedule.job([model], loss)


def resnet(schedule: Schedule) -> Job:
    model = torch_resnet().requires_grad_(False)
    pooling = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    tail = torch.nn.Sequential(model.layer4[1], *pooling, model.fc).requires_grad_(True)
    stem = model.conv1, model.bn1, torch.nn.ReLU(inplace=True), torch.nn.MaxPool2d(3, 2, 1)
    body = torch.nn.Sequential(*stem, model.layer1, model.layer2, model.layer3, model.layer4[0])
    front = schedule.features(lambda rows: body(schedule.inputs(rows)["X"]))
    return schedule.job(
        [tail], lambda rows: cross_entropy(tail(front(rows)), schedule.labels(rows))
    )
