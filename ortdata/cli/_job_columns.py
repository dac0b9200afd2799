"""Chooses the columns that a job of `tune` reads: by the flags, or else by their names."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ortdata._step import some_of
from ortdata.cli._reading import TableArgument
from ortdata.data import loosely


class _Usual(NamedTuple):
    """What a job reads."""

    # Patterns of names, in the order in which the job takes the columns.
    inputs: list[str]
    target: str | None
    # How many inputs it can take, and the flags that would name them.
    counts: range
    flags: str


_QUERY, _PASSAGE = "query|anchor|question", "passage|positive|answer|document"
_USUAL = {
    "classify": _Usual(["text|sentence"], "label", range(1, 3), "--input TEXT --target LABEL"),
    "embed": _Usual(
        [_QUERY, _PASSAGE, r"(hard )?negatives? ?\d*"],
        None,
        range(2, 1000),
        "--input QUERY --input PASSAGE",
    ),
    "chat": _Usual(
        ["messages"], None, range(1, 2), "--input MESSAGES, or --input PROMPT --target ANSWER"
    ),
    "images": _Usual(
        ["image|path|file ?(name)?"], "label", range(1, 2), "--input PATH --target LABEL"
    ),
}
_PROMPTS = _USUAL["chat"]._replace(inputs=["prompt"], target="completion|response")
# Columns that change what a row teaches, so that a job may not pass over them unasked.
_UNREAD = {
    "embed": ("label|score|relevan(ce|t)|is duplicate", "takes every row for a match"),
    "chat": ("system( prompt)?|tools", "learns only from the messages, or a prompt and its answer"),
}
_ROW_NUMBER = "id|idx|index"
_TO_EMBED = _Usual(["text"], None, range(1, 2), "--input TEXT")


def job_columns(
    arguments: argparse.Namespace,
    data: TableArgument,
    kind: str,
    trained: Mapping[str, Any],
    labelled: bool,
) -> tuple[list[str], str | None]:
    """The inputs and the target. `trained` has those of a folder's training, if it has any."""
    header, usual = data.header, _USUAL[kind]
    inputs, targets = data.names(arguments.input or ()), getattr(arguments, "target", None) or []
    if targets[1:] or (targets and kind == "embed"):
        raise ValueError(f"'{kind}' takes {'no' if kind == 'embed' else 'one'} --target.")
    free = header.data_names_without({*data.ignored, *header.unnamed})
    if kind == "embed" and not labelled:
        usual, query = _TO_EMBED, trained.get("inputs", ())[:1]
        trained = {"inputs": [name for name in query if name in header]}
    elif kind == "chat":
        trained = trained if all(name in header for name in trained.get("inputs", ())) else {}
        has_prompts = _named(inputs or free, ["prompt"]) and not _named(free, usual.inputs)
        usual = _PROMPTS if has_prompts else usual
    if labelled and not inputs and kind in _UNREAD:
        pattern, reason = _UNREAD[kind]
        if unread := _matching(free, pattern):
            raise ValueError(
                f"{header.path} has a column {unread[0]!r}, but '{kind}' {reason}. If the rows are "
                f"right without it, give --ignore {unread[0]!r}."
            )
    if labelled and not targets and trained.get("target"):
        targets = [trained["target"]]
    inputs, targets = inputs or data.names(trained.get("inputs", ())), data.names(targets)
    needs_target = labelled and usual.target is not None
    inputs = inputs or _named([name for name in free if name not in targets], usual.inputs)
    if labelled and usual.target and not targets:
        targets = _named([name for name in free if name not in inputs], [usual.target])
    # A column with another name serves only where no other could be meant.
    rest = [name for name in free if name not in {*inputs, *targets}]
    rest = [] if _matching(rest, _ROW_NUMBER) else rest
    if needs_target and not targets:
        targets = rest if inputs and len(rest) == 1 else []
    elif not inputs and len(rest) == usual.counts[0]:
        inputs = rest
    if (needs_target and not targets) or len(inputs) not in usual.counts or {*inputs} & {*targets}:
        raise ValueError(
            f"{header.path} has the columns {some_of(header.data_names)}. Say which to read, as "
            f"in {usual.flags if labelled else '--input COLUMN'}."
        )
    return inputs, next(iter(targets), None)


def _matching(columns: Sequence[str], pattern: str) -> list[str]:
    return [name for name in columns if re.fullmatch(pattern, loosely(name))]


def _named(columns: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The columns that have these names, unless one of the first two is missing or ambiguous."""
    found = [_matching(columns, each) for each in patterns]
    is_clear = all(len(names) == 1 for names in found[:2])
    return [name for names in found for name in names] if is_clear else []
