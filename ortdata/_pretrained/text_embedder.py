"""Fine-tunes an encoder so that a query's embedding is near its passage's."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from ortdata import layers
from ortdata._folders import Folder
from ortdata._onnx.model import ModelSource
from ortdata._pretrained.base import PretrainedEstimator
from ortdata._pretrained.job import Configs
from ortdata._pretrained.text import POOLING, TextJob
from ortdata._pretrained.tokens import text_rows
from ortdata.data import Container

# Of sentence-transformers, in their order, with their subfolders.
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


class TextEmbedderJob(TextJob):
    kind, loss, metric = "embed", "info_nce", "mrr"
    rows_are_independent = False

    def __init__(self, folder: Folder, max_length: int | None) -> None:
        super().__init__(folder, max_length)
        modules = [each["type"].rpartition(".")[2] for each in folder.config("modules.json")]
        if others := [name for name in modules if name not in _MODULES]:
            raise ValueError(
                f"The modules.json of {folder.name!r} has a {others[0]!r:.80} module, which the "
                "ONNX file does not hold. Choose a model that only pools and normalizes."
            )
        self.normalizes = "Normalize" in modules or not modules
        config = folder.config("config_sentence_transformers.json")
        self._prompts, self._default = (
            config.get("prompts") or {},
            config.get("default_prompt_name"),
        )
        if any(self._prompts.values()) and not folder.config(POOLING).get("include_prompt", True):
            raise ValueError(
                f"The {POOLING} of {folder.name!r} leaves the prompt out of the pooling, which "
                "ortdata cannot do."
            )

    def model(self, file: Path, seed: int | None) -> ModelSource:
        name, output = next(iter(self.imported(file).outputs.items()))
        if name == "logits":
            raise ValueError(
                f"The model of {self.folder.name!r} gives logits, but an embedder needs hidden "
                "states. Export it with `optimum-cli export onnx --task feature-extraction`."
            )
        return file if len(output.shape or ()) == 2 else layers.with_head(file, [self.pooling()])

    def examples(self, X: Any, y: Any) -> Container:
        """y gives each text an id, by which the loss knows it again in other rows."""
        rows = text_rows(X, range(2, 2**31), "(query, passage) pairs, or triples")
        if len(rows) == 1 and len(rows[0]) == 2:
            raise ValueError("X has one pair, but a passage can only be ranked among others.")
        ids: dict[str, int] = {}
        known = np.array([[ids.setdefault(text, len(ids)) for text in row] for row in rows])
        prompts = [self._prompt("query"), *[self._prompt("document")] * (len(rows[0]) - 1)]
        texts = [(a + b,) for row in rows for a, b in zip(prompts, row, strict=True)]
        encoded = self.tokens.encode(texts).map(lambda x, _: x.reshape(*known.shape, *x.shape[1:]))
        return Container(X=encoded, y=known)

    def texts(self, X: Any, prompt_name: str | None) -> Container:
        """The examples to embed."""
        if prompt_name not in (names := [None, "query", "document", *self._prompts]):
            raise ValueError(f"prompt_name is {prompt_name!r:.80}, but must be one of {names}.")
        prompt = self._prompt(prompt_name)
        rows = text_rows(X, (1,), "single texts")
        return Container(X=self.tokens.encode([(prompt + text,) for (text,) in rows]))

    def _prompt(self, name: str | None) -> str:
        """As sentence-transformers' `encode_query` and `encode_document` choose."""
        names = [name, *["passage", "corpus"] * (name == "document"), self._default]
        return next((self._prompts[each] for each in names if each in self._prompts), "") or ""

    def configs(self) -> Configs:
        """sentence-transformers' own, where the base has none."""
        configs = super().configs()
        if "modules.json" not in self.folder.files:
            configs["modules.json"] = [
                {
                    "idx": at,
                    "name": str(at),
                    "path": path,
                    "type": f"sentence_transformers.models.{x}",
                }
                for at, (x, path) in enumerate(_MODULES.items())
            ]
        if POOLING not in self.folder.files:
            config = self.folder.config("config.json")
            width = config.get("hidden_size") or config.get("dim") or config.get("d_model")
            configs[POOLING] = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}
        return configs


@dataclass(eq=False, repr=False)
class OrtTextEmbedder(PretrainedEstimator):
    """Fine-tunes a published encoder so that each query is nearest to its own passage.

    `fit` takes ``(query, passage)`` pairs, or rows that continue with hard negatives. The loss is
    `losses.InfoNCE`, so a batch's other passages are negatives too, unless they are the query's
    own. Pooling, normalizing and prompts are the folder's; without sentence-transformers' configs,
    an embedding is the tokens' mean, of length 1. Before any fit, the model embeds as it is.

    The parameters and attributes are `OrtTextClassifier`'s, but for `classes_`. The default
    `learning_rate` is 1e-4.
    """

    _: KW_ONLY
    batch_size: int = 32
    max_length: int | None = None

    __module__ = "ortdata"

    def fit(self, X: Any, y: Any = None, *, validation: Any = None) -> Self:
        """Fine-tune on pairs or triples, starting from `model`. `validation` holds others."""
        if y is not None:
            raise ValueError("OrtTextEmbedder takes no y. Give X as (query, passage) pairs.")
        if self.batch_size == 1:
            raise ValueError("batch_size is 1, but a query's negatives are its batch's other rows.")
        return super().fit(X, validation=validation)

    def transform(self, X: Any, prompt_name: str | None = None) -> np.ndarray:
        """Each text's embedding. `prompt_name` is "query", "document", or one of the folder's."""
        with self._opened() as (job, trainer):
            assert isinstance(job, TextEmbedderJob)
            found = job.outputs(job.texts(X, prompt_name), self.batch_size, trainer)
            lengths = np.linalg.norm(found, axis=1, keepdims=True).clip(min=1e-12)
            return found / lengths if job.normalizes else found

    def score(self, X: Any, y: Any = None) -> float:
        """The mean reciprocal rank of each query's passage among all those of X."""
        return self._score(X)

    def _job(self, folder: Folder, y: Any) -> TextEmbedderJob:
        return TextEmbedderJob(folder, self.max_length)
