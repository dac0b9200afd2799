"""What the jobs on an encoder of texts share: its tokens, its pooling, and its batches."""

from pathlib import Path

import numpy as np

from ortdata import layers
from ortdata._folders import Folder
from ortdata._onnx.importer import import_model
from ortdata._onnx.model import Model
from ortdata._pretrained.job import Configs, Job
from ortdata._pretrained.tokens import Tokens
from ortdata.data import Container, Dataset
from ortdata.training import Trainer, model_of

POOLING = "1_Pooling/config.json"
_MASK = "attention_mask"
# The tokens' embeddings are often half of the weights, and gain next to nothing from tuning.
_LARGE_TABLE = 2**20
_POOLINGS = {
    "mean": layers.MeanPool(_MASK),
    "cls": layers.FirstStep(),
    "lasttoken": layers.LastStep(_MASK),
}
# sentence-transformers once stored a flag for each pooling, and some by other names.
_FLAG, _OLDER_NAMES = "pooling_mode_", {"mean_tokens": "mean", "cls_token": "cls"}


class TextJob(Job):
    """Its examples hold what `Tokens.encode` gives, as ``"X"``."""

    # If so, and padding costs time, a batch has texts of like lengths.
    rows_are_independent = True

    def __init__(self, folder: Folder, max_length: int | None) -> None:
        self.folder, self.tokens = folder, Tokens(folder, max_length)

    def imported(self, file: Path) -> Model:
        model = import_model(file)
        if not {"input_ids", _MASK} <= model.inputs.keys():
            raise ValueError(
                f"The model of {self.folder.name!r} takes {list(model.inputs)!r:.200}, but one for "
                "texts takes 'input_ids' and 'attention_mask'."
            )
        tables = (x.input[0] for x in model.nodes if x.input[1:] == ["input_ids"])
        large = (x for x in tables if np.size(model.weights.get(x, ())) >= _LARGE_TABLE)
        self.frozen = list(filter(model.is_parameter, large))
        return model

    def pooling(self) -> layers.Layer:
        """The one that the folder states, or else the mean."""
        config = self.folder.config(POOLING)
        flags = (key for key, is_on in config.items() if is_on and key.startswith(_FLAG))
        names = (key.removeprefix(_FLAG) for key in flags)
        modes = config.get("pooling_mode") or [_OLDER_NAMES.get(name, name) for name in names]
        first, *others = [modes] if isinstance(modes, str) else modes or ["mean"]
        if others or first not in _POOLINGS:
            raise ValueError(
                f"The {POOLING} of {self.folder.name!r} pools by {modes!r:.200}, but ortdata "
                f"knows only one of {list(_POOLINGS)}."
            )
        return _POOLINGS[first]

    def batches(
        self, examples: Container, size: int, seed: int | None, trainer: Trainer
    ) -> Dataset:
        if seed is not None:
            self.tokens.release()
        model = model_of(trainer)
        inputs, nodes = [*model.objective.model.inputs], model.objective.model.nodes
        # A dynamic quantizer's scale depends on the padding, so that is computed too.
        skips_padding = model.recipe.skips_work and not any(
            node.op_type.startswith("DynamicQuantize") for node in nodes
        )
        if seed is None or skips_padding or not self.rows_are_independent:
            batches = super().batches(examples, size, seed, trainer)
        else:
            ties = np.random.default_rng(seed).random(examples.n_rows)
            by_length = Dataset.from_arrays(examples[np.lexsort([ties, examples["X/lengths"]])])
            batches = by_length.batch(size).shuffle(seed).random_map(self.batch, seed)
        return batches.map(lambda batch: (self.tokens.feed(batch[0], inputs), *batch[1:]))

    def outputs(self, examples: Container, size: int, trainer: Trainer) -> np.ndarray:
        order = examples["X/lengths"].argsort(kind="stable")
        return super().outputs(examples[order], size, trainer)[np.argsort(order)]

    def configs(self) -> Configs:
        return super().configs() | self.tokens.configs()
