"""Renders a conversation with a folder's chat template, and finds the assistant's tokens in it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import numpy as np

from ortdata._excerpts import shorten
from ortdata._extras import require
from ortdata._folders.folder import Folder

Chat = Sequence[Mapping[str, Any]]
Span = tuple[int, int]

# Unicode keeps these noncharacters for a program's own use.
MARKS = _OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_GENERATION_TAG = re.compile(r"(\{%[-+]?)\s*(end)?generation\s*([-+]?%\})")


class ChatTemplate:
    """A folder's template, as transformers runs it. It is a stranger's code, so in a sandbox."""

    def __init__(self, folder: Folder) -> None:
        self._tokenizer = folder.tokenizer()
        added = self._tokenizer.get_added_tokens_decoder().values()
        names = sorted((re.escape(token.content) for token in added), key=len, reverse=True)
        token = f"(?!\\s)(?:{'|'.join(names) or '(?!)'})"
        self._closing = re.compile(rf"(\s*{token})(?:{token})*")
        # transformers' `generation` blocks become blocks that mark their two ends.
        source, self._blocks = _GENERATION_TAG.subn(
            lambda tag: f"{tag[1]} {'endfilter' if tag[2] else 'filter _marked'} {tag[3]}",
            _source(folder),
        )
        jinja = require("jinja2.sandbox", "text").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters |= {"tojson": _to_json, "_marked": lambda text: _OPEN + text + _CLOSE}
        named = folder.config("special_tokens_map.json") | folder.config("tokenizer_config.json")
        known = {
            name: each["content"] if isinstance(each, dict) else each
            for name, each in named.items()
            if name.endswith("_token") and isinstance(each, str | dict)
        }
        known |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        try:
            self._template = jinja.from_string(source, known | {"tools": None, "documents": None})
        except require("jinja2", "text").TemplateError as error:
            raise ValueError(
                f"The chat template of {folder.name!r} cannot be read: {shorten(error)}"
            ) from None

    def encode(self, chat: Chat) -> tuple[np.ndarray, np.ndarray]:
        """The token ids, and whether each is the assistant's. Raises ValueError for a refusal."""
        text = self._render(chat)
        text, spans = _unmarked(text) if self._blocks else (text, [*self._answers(chat, text)])
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        is_answer = np.zeros(len(starts), bool)
        for start, end in spans:
            # Some tokenizers give a token of spaces no width.
            is_answer |= (starts < end) & (ends > start)
        return np.array(encoding.ids, np.int32), is_answer

    def _render(self, chat: Chat, *, prompts: bool = False) -> str:
        try:
            return self._template.render(messages=list(chat), add_generation_prompt=prompts)
        except Exception as error:  # A template may fail as any code may.
            raise ValueError(shorten(error)) from error

    def _answers(self, chat: Chat, text: str) -> Iterator[Span]:
        """What the model would generate for each answer, up to the token that ends its turn.

        Some templates write a turn otherwise once another follows it, so a shorter chat's text
        need not start the whole one's. An answer is found as what changes with its content.
        """
        for turn, message in enumerate(chat):
            if message["role"] != "assistant":
                continue
            other = self._render([*chat[:turn], {**message, "content": _OPEN}, *chat[turn + 1 :]])
            if _OPEN not in other:
                raise ValueError(f"it leaves out message {turn}")
            start = _shared_length(text, other)
            end = len(text) - _shared_length(text[start:][::-1], other[::-1])
            if turn and text[:start].startswith(prompt := self._render(chat[:turn], prompts=True)):
                start = len(prompt)
            so_far = self._render(chat[: turn + 1])
            turn_end = max(end, len(so_far)) if text.startswith(so_far) else end
            closing = self._closing.match(text, end)
            # The first special token ends the turn, unless the turn goes on with more of them.
            yield start, max(closing.end(1), min(closing.end(), turn_end)) if closing else turn_end


def _source(folder: Folder) -> str:
    if content := folder.files.get("chat_template.jinja"):
        return content.decode("utf-8-sig")
    stated = folder.config("tokenizer_config.json") | folder.config("chat_template.json")
    source = stated.get("chat_template")
    if isinstance(source, list):
        source = next((each["template"] for each in source if each["name"] == "default"), None)
    if not (source and isinstance(source, str)):
        raise ValueError(
            f"The folder {folder.name!r} has no chat template. Use a model that was tuned for "
            "chat, or put a template in its chat_template.jinja."
        )
    return source


def _shared_length(a: str, b: str) -> int:
    """Of the start that two texts have in common."""
    differing = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


def _unmarked(text: str) -> tuple[str, list[Span]]:
    """The text without its marks, and what lay between each pair."""
    marks = re.finditer(f"[{_OPEN}{_CLOSE}]", text)
    places = [mark.start() - before for before, mark in enumerate(marks)]
    spans = [*zip(places[::2], places[1::2], strict=True)]
    return text.replace(_OPEN, "").replace(_CLOSE, ""), spans


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike jinja's own, it escapes nothing for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
