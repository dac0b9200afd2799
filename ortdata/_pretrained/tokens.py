"""From a user's texts to a model's inputs, as the folder's configs prescribe."""

import json
import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ortdata._extras import require
from ortdata._folders import Folder
from ortdata._options import check_number
from ortdata._pretrained.job import Configs, RowError
from ortdata.data import Container

# Their positions count from after the padding token's id.
_OFFSET_POSITIONS = {"camembert", "longformer", "mpnet", "roberta", "xlm-roberta", "xlm-roberta-xl"}
# transformers writes 1e30 where it knows no limit.
_NO_LIMIT, _USUAL_LIMIT = 10**9, 512
# An encoding takes many times the memory of its ids.
_TEXTS_AT_ONCE = 2048
# Fewer distinct lengths mean fewer shapes to plan for.
_LENGTH_STEP = 8


def text_rows(X: Any, widths: Collection[int], wanted: str) -> list[tuple[str, ...]]:
    """The texts of each row of a list, an array, a Series or a table. All have as many."""
    if isinstance(X, str | bytes | Mapping | set) or not hasattr(X, "__iter__"):
        raise TypeError(f"X is {X!r:.80}, but must be a list of {wanted}.")
    rows: list[tuple[str, ...]] = []
    for row, given in enumerate(np.asarray(X, object) if hasattr(X, "__array__") else X):
        texts = tuple(given) if isinstance(given, tuple | list | np.ndarray) else (given,)
        for text in texts:
            if not isinstance(text, str):
                raise RowError(row, f"has {text!r:.80} in place of a text.")
            if not text.strip():
                raise RowError(row, "has an empty text.")
            try:
                text.encode()
            except UnicodeEncodeError:
                raise RowError(row, f"has a text that is not Unicode: {text!r:.80}.") from None
        if len(texts) not in widths:
            raise RowError(row, f"has {len(texts)} text(s), but X must hold {wanted}.")
        if rows and len(texts) != len(rows[0]):
            raise RowError(row, f"has {len(texts)} text(s), but the first has {len(rows[0])}.")
        rows.append(texts)
    if not rows:
        raise ValueError("X has no rows, but at least one is needed.")
    return rows


class Tokens:
    """A folder's tokenizer, with its maximum length and its padding token."""

    def __init__(self, folder: Folder, max_length: int | None) -> None:
        self._folder = folder
        self._has_types = folder.config("config.json").get("type_vocab_size") != 1
        self.max_length = _max_length(folder, max_length)
        named = folder.config("special_tokens_map.json") | folder.config("tokenizer_config.json")
        pad = named.get("pad_token") or named.get("eos_token") or ""
        found = self.tokenizer.token_to_id(pad["content"] if isinstance(pad, dict) else pad)
        stated = folder.config("config.json").get("pad_token_id")
        self.pad_id: int = next(each for each in (found, stated, 0) if each is not None)

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._folder.tokenizer()
        if self._folder.config("sentence_bert_config.json").get("do_lower_case"):
            steps = require("tokenizers", "text").normalizers
            own = [tokenizer.normalizer] if tokenizer.normalizer else []
            tokenizer.normalizer = steps.Sequence([steps.Lowercase(), *own])
        return tokenizer

    def release(self) -> None:
        """Free the tokenizer until it is needed again. A multilingual one takes much memory."""
        self.__dict__.pop("tokenizer", None)

    def encode(self, rows: Sequence[tuple[str, ...]]) -> Container:
        """The padded `ids` and `types`, and the `lengths`, of texts or of pairs. Warns of cuts."""
        special = self.tokenizer.num_special_tokens_to_add(len(rows[0]) > 1)
        if self.max_length <= special:
            raise ValueError(
                f"max_length is {self.max_length}, but the special tokens alone take {special}."
            )
        self.tokenizer.enable_truncation(self.max_length)
        ids, types, cut = [], [], 0
        for start in range(0, len(rows), _TEXTS_AT_ONCE):
            texts = [x if len(x) > 1 else x[0] for x in rows[start : start + _TEXTS_AT_ONCE]]
            for each in self.tokenizer.encode_batch(texts):
                ids.append(np.array(each.ids, np.int32))
                types.append(np.array(each.type_ids, np.int8))
                cut += bool(each.overflowing)
        if cut:
            warnings.warn(
                f"{cut:,} of {len(rows):,} texts were cut to max_length, {self.max_length} tokens.",
                stacklevel=2,
            )
        lengths = np.array([*map(len, ids)])
        return Container(ids=padded(ids, self.pad_id), types=padded(types, 0), lengths=lengths)

    def feed(self, encoded: Container, inputs: Collection[str]) -> dict[str, np.ndarray]:
        """Those inputs that the model takes, with little more padding than these rows need."""
        lengths = encoded["lengths"][..., None]
        longest = -(-max(lengths.max(), 1) // _LENGTH_STEP) * _LENGTH_STEP
        ids, types = (encoded[name][..., :longest] for name in ("ids", "types"))
        positions = np.broadcast_to(np.arange(ids.shape[-1]), ids.shape)
        known = {
            "input_ids": ids,
            "attention_mask": positions < lengths,
            "token_type_ids": types * self._has_types,
            "position_ids": positions,
        }
        return {name: x.astype(np.int64) for name, x in known.items() if name in inputs}

    def configs(self) -> Configs:
        """With these, every consumer cuts and pads texts as they were in training."""
        tokenizer = self.tokenizer
        tokenizer.enable_truncation(self.max_length)
        tokenizer.enable_padding(pad_id=self.pad_id, pad_token=tokenizer.id_to_token(self.pad_id))
        stated = json.loads(tokenizer.to_str())
        tokenizer.no_padding()
        lengths = dict.fromkeys(["model_max_length", "max_length"], self.max_length)
        return {
            "tokenizer.json": {key: stated[key] for key in ("truncation", "padding", "normalizer")},
            "tokenizer_config.json": lengths,
            "sentence_bert_config.json": {"max_seq_length": self.max_length},
        }


def _max_length(folder: Folder, asked: int | None) -> int:
    config = folder.config("config.json")
    limit = config.get("max_position_embeddings") or config.get("n_positions")
    limit = limit or folder.config("genai_config.json").get("model", {}).get("context_length")
    if limit and config.get("model_type") in _OFFSET_POSITIONS:
        limit -= config.get("pad_token_id", 1) + 1
    if asked is not None:
        check_number("max_length", asked, 1, limit or np.inf, whole=True)
        return int(asked)
    stated = folder.config("sentence_bert_config.json").get("max_seq_length")
    stated = stated or folder.config("tokenizer_config.json").get("model_max_length")
    return int(min((x for x in (stated, limit) if x and x < _NO_LIMIT), default=_USUAL_LIMIT))


def padded(rows: Sequence[np.ndarray], filler: int) -> np.ndarray:
    result = np.full((len(rows), max(1, *map(len, rows))), filler, rows[0].dtype)
    for target, row in zip(result, rows, strict=True):
        target[: len(row)] = row
    return result
