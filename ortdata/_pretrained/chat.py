"""Fine-tunes a language model on conversations."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ortdata._disk import FilePath
from ortdata._folders import MARKS, Chat, ChatTemplate, Folder
from ortdata._onnx.model import ModelSource, port_names
from ortdata._pretrained.base import PretrainedEstimator, save_with_notes
from ortdata._pretrained.job import Job, RowError
from ortdata._pretrained.tokens import Tokens, padded, text_rows
from ortdata.data import Container, Dataset
from ortdata.losses import NextToken
from ortdata.training import Trainer, model_of

_ROLES = ("system", "user", "assistant", "tool")
# What optimum's decoders are told when they have no cache and give every token's logits.
_WHOLE_PASS = {"use_cache_branch": False, "num_logits_to_keep": 0, "logits_to_keep": 0}
# Each changes what should be learnt from a row or a message, so it cannot be passed over.
_UNSUPPORTED = ("tools", "tool_calls", "function_call")


class ChatJob(Job):
    kind, loss, needs_adapter = "chat", NextToken(), True
    learning_rate, adapter_learning_rate = 5e-5, 1e-3

    def __init__(self, folder: Folder, max_length: int | None) -> None:
        super().__init__(folder)
        self.tokens, self.template = Tokens(folder, max_length), ChatTemplate(folder)
        # The template has its own.
        self.tokens.release()

    def model(self, file: Path, seed: int | None) -> ModelSource:
        inputs, outputs = port_names(file)
        if "input_ids" not in inputs or outputs[:1] != ["logits"]:
            raise ValueError(
                f"The model of {self.folder.name!r} takes {inputs!r:.200} and gives "
                f"{outputs!r:.200}, but a chat model takes 'input_ids' and gives 'logits' first."
            )
        self.constants = {name: x for name, x in _WHOLE_PASS.items() if name in inputs}
        return file

    def examples(self, X: Any, y: Any) -> Container:
        if y is not None:
            raise ValueError("y is given, but the answers belong in X, as the assistant's turns.")
        if isinstance(X, str | bytes | Mapping | set) or not hasattr(X, "__iter__"):
            raise TypeError(f"X is {X!r:.80}, but must be a list of conversations.")
        if "messages" in (columns := [*getattr(X, "columns", ())]):
            kept = [name for name in ("messages", *_UNSUPPORTED) if name in columns]
            X = [dict(zip(kept, x, strict=True)) for x in zip(*(X[n] for n in kept), strict=True)]
        rows = [self._encoded(row, given) for row, given in enumerate(X)]
        if not rows:
            raise ValueError("X has no rows, but at least one is needed.")
        tokens, labels = zip(*rows, strict=True)
        ids, lengths = padded(tokens, self.tokens.pad_id), np.array([*map(len, tokens)])
        encoded = Container(ids=ids, types=np.zeros(ids.shape, np.int8), lengths=lengths)
        return Container(X=encoded, y=padded(labels, NextToken.ignore_index))

    def _encoded(self, row: int, given: Any) -> tuple[np.ndarray, np.ndarray]:
        """The ids up to the end of the last answer, and their labels."""
        chat = _checked(row, given)
        try:
            ids, counted = self.template.encode(chat)
        except ValueError as error:
            raise RowError(row, f"does not fit the chat template: {error}") from error
        # Nothing comes before the first token to predict it from.
        if not counted[1:].any():
            raise RowError(row, "has no tokens that the chat template marks as the assistant's.")
        if (length := np.flatnonzero(counted)[-1] + 1) > self.tokens.max_length:
            raise RowError(
                row,
                f"has {length:,} tokens, but max_length is {self.tokens.max_length:,}, which would "
                "cut into its answer. Shorten the conversation, or raise max_length.",
            )
        return ids[:length], np.where(counted, ids, NextToken.ignore_index)[:length]

    def batches(
        self, examples: Container, size: int, seed: int | None, trainer: Trainer
    ) -> Dataset:
        inputs = [*model_of(trainer).objective.model.inputs]

        def fed(batch: tuple[Container, np.ndarray]) -> tuple[Any, np.ndarray]:
            X = self.tokens.feed(batch[0], inputs)
            return X, batch[1][:, : X["input_ids"].shape[1]]

        return super().batches(examples, size, seed, trainer).map(fed)


def _checked(row: int, given: Any) -> Chat:
    chat = given
    if isinstance(given, Mapping):
        _check_only_text(row, given)
        chat = given.get("messages")
    if not isinstance(chat, list | tuple | np.ndarray):
        raise RowError(row, f"is {given!r:.80}, but must be a conversation: a list of messages.")
    for message in chat:
        if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
            raise RowError(row, f"has {message!r:.80} in place of a 'role' and a 'content'.")
        if message["role"] not in _ROLES:
            raise RowError(row, f"has the role {message['role']!r:.80}, and not one of {_ROLES}.")
        _check_only_text(row, message)
        try:
            ((text,),) = text_rows([(message.get("content"),)], (1,), "texts")
        except RowError as error:
            raise RowError(row, error.fault) from None
        if any(mark in text for mark in MARKS):
            raise RowError(row, "has a text with the noncharacter U+FDD0 or U+FDD1.")
    if not any(message["role"] == "assistant" for message in chat):
        raise RowError(row, "has no answer: no message has the role 'assistant'.")
    # A table's reader gives each message the keys of all, with None for those that it lacks.
    return [{key: x for key, x in message.items() if x is not None} for message in chat]


def _check_only_text(row: int, fields: Mapping[str, Any]) -> None:
    found = [key for key in _UNSUPPORTED if fields.get(key) is not None and np.size(fields[key])]
    if found := found + ["weight"] * (fields.get("weight") not in (None, 1)):
        raise RowError(row, f"has the key {found[0]!r}, but only texts can be trained on.")


@dataclass(eq=False, repr=False)
class OrtChatModel(PretrainedEstimator):
    """Fine-tunes a published language model on conversations, by default through LoRA.

    Each row of X is a list of ``{"role": ..., "content": ...}``, or a dict with that list as
    ``"messages"``. The folder's chat template makes a text of it. Only the assistant's tokens count
    in the loss, over all its turns, each with the token that ends it.

    The other parameters and the attributes are `OrtTextClassifier`'s, but for `classes_`.

    Parameters
    ----------
    model : path or str
        A folder or a Hugging Face id, from onnxruntime-genai's builder or from optimum.
    learning_rate : float, optional
        The peak of Adam's rate. By default 1e-3 for an adapter, and else 5e-5.
    adapter : LoRA, None or "auto"
        "auto" is ``LoRA()``, unless `trainable` is given.
    max_length : int, optional
        A conversation whose answers end after so many tokens is refused. By default the folder's.
    """

    _: KW_ONLY
    batch_size: int = 8
    max_length: int | None = None

    __module__ = "ortdata"

    def _job(self, folder: Folder, y: Any) -> ChatJob:
        return ChatJob(folder, self.max_length)

    def score(self, X: Any, y: None = None) -> float:
        """Minus the mean loss on the assistant's tokens."""
        return self._score(X, y)

    def save(self, folder: FilePath, *, adapter_inputs: bool = False) -> None:
        """Write a folder for the base's consumer, which this class opens again as `model`.

        The adapter is merged into float weights, and stays in the model beside quantized ones. With
        `adapter_inputs` it is the file ``adapter.onnx_adapter``, for the consumer to switch on.
        """
        save_with_notes(self, folder, {}, adapter_inputs=adapter_inputs)
