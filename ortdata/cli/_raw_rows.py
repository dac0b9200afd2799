"""DATA as the texts, conversations or images that a pretrained model's estimator takes."""

import argparse
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ortdata._step import some_of
from ortdata.cli._reading import TableArgument
from ortdata.data import Table, image_files, labelled_images, loosely
from ortdata.estimators import RowError

# The usual names of each job's columns, in the order in which the job takes them.
_INPUTS = {
    "classify": ["text|sentence"],
    "embed": ["query|anchor|question", "passage|positive|answer|document", r"negative ?\d*"],
    "chat": ["messages|prompt"],
    "images": ["image|path|file|filename|file name"],
}
_TARGETS = {"classify": "label", "chat": "completion|response", "images": "label"}


class RawRows:
    """Reads DATA whole, for one `kind` of job.

    `trained` has the columns of the folder's training, which serve where no flag names others.
    Without `labelled`, the rows are only to be predicted.

    Attributes
    ----------
    X, y : list
        As the estimator takes them. y is None where it takes none.
    inputs : list of str
    target : str or None
    table : Table or None
        None for a folder of images.
    """

    def __init__(
        self, arguments: argparse.Namespace, kind: str, trained: dict[str, Any], labelled: bool
    ) -> None:
        self.X: list[Any]
        self.y: list[Any] | None = None
        self.table: Table | None = None
        self.target: str | None = None
        self.inputs, self.paths, self._places = list[str](), list[Path](), list[str]()
        if kind == "images" and Path(arguments.data[0]).expanduser().is_dir():
            self._read_folder(arguments, labelled)
            return
        data = TableArgument(arguments, None)
        self._choose_columns(arguments, data, kind, trained, labelled)
        columns = [*self.inputs, *filter(None, [self.target])]
        types = dict.fromkeys(columns, "text")
        if kind == "images":
            types[self.inputs[0]] = "file"
        elif kind == "chat" and not self.target:
            types = {}
        self.paths, values = data.paths, {name: list[Any]() for name in columns}
        # NA is a text too.
        source = data.source(columns, types, missing=arguments.missing or (), decode=False)
        if not source.count():
            raise ValueError(f"{data.paths[0]} has no rows.")
        self.table = source.table
        for block in source.table.blocks():
            self._places += [f"{block.file.path}, {block.file.place_word} {n}" for n in block.lines]
            for name, column in block.values.items():
                values[name].extend(column)
        texts = [values[name] for name in self.inputs]
        self.X = texts[0] if len(texts) == 1 else list(zip(*texts, strict=True))
        if kind == "chat":
            with self.naming_lines():
                self.X = _conversations(self.X, values[self.target] if self.target else None)
        elif self.target:
            self.y = [label.strip() for label in values[self.target]]
            if "" in self.y:
                raise ValueError(f"{self._places[self.y.index('')]} has no {self.target!r}.")

    @contextmanager
    def naming_lines(self) -> Iterator[None]:
        """An error about a row says where in DATA that is."""
        try:
            yield
        except RowError as error:
            # An image's own error names its file.
            place = self._places[error.row] if self._places else "DATA"
            raise ValueError(f"{place} {error.fault}") from error

    def _read_folder(self, arguments: argparse.Namespace, labelled: bool) -> None:
        if arguments.data[1:] or arguments.input or getattr(arguments, "target", None):
            raise ValueError("Give one folder of images, and no --input or --target with it.")
        if labelled:
            self.X, self.y = labelled_images(arguments.data[0])
        else:
            self.X = image_files(arguments.data[0])

    def _choose_columns(
        self,
        arguments: argparse.Namespace,
        data: TableArgument,
        kind: str,
        trained: dict[str, Any],
        labelled: bool,
    ) -> None:
        header, typed = data.header, getattr(arguments, "target", None) or []
        if typed[1:] or (typed and kind == "embed"):
            raise ValueError(f"'{kind}' takes {'no' if kind == 'embed' else 'one'} --target.")
        inputs, targets = data.names(arguments.input or ()), data.names(typed)
        free = header.data_names_without({*data.ignored, *inputs, *targets, *header.unnamed})
        if kind == "embed" and not labelled:
            # One column is embedded, and not a pair.
            usual = [*_named(free, ["text"]), *free[:1] * (len(free) == 1)]
            inputs = inputs or data.names([*usual, *trained.get("inputs", ())][:1])
            widths: Sequence[int] = [1]
        else:
            inputs = inputs or data.names(trained.get("inputs", ())) or _named(free, _INPUTS[kind])
            widths = {"classify": [1, 2], "embed": range(2, 1000)}.get(kind, [1])
        is_messages = kind == "chat" and [*map(loosely, inputs)] != ["prompt"]
        if labelled and kind != "embed" and not targets:
            known = [trained["target"]] if trained.get("target") else []
            targets = data.names(known) or _named(free, [_TARGETS[kind]] * (not is_messages))[:1]
        free = [name for name in free if name not in {*inputs, *targets}]
        # Only where no other column could be meant.
        lacks_target = labelled and kind in ("classify", "images") and not targets
        if lacks_target and inputs and len(free) == 1:
            targets, lacks_target = free, False
        if not inputs and len(free) == widths[0] and not lacks_target:
            inputs = free
        if lacks_target or len(inputs) not in widths or {*inputs} & {*targets}:
            raise ValueError(
                f"{header.path} has the columns {some_of(header.data_names)}. Say which to read, "
                f"as in {_example(kind, labelled)}."
            )
        self.inputs, self.target = inputs, next(iter(targets), None)


def _named(columns: list[str], patterns: list[str]) -> list[str]:
    """The columns that have these names, unless some of the first two are missing or ambiguous."""
    found = [[name for name in columns if re.fullmatch(x, loosely(name))] for x in patterns]
    is_clear = all(len(names) == 1 for names in found[:2])
    return [name for names in found for name in names] if is_clear else []


def _example(kind: str, labelled: bool) -> str:
    if not labelled:
        return "--input COLUMN"
    return {
        "classify": "--input TEXT --target LABEL",
        "embed": "--input QUERY --input PASSAGE",
        "chat": "--input MESSAGES, or --input PROMPT --target ANSWER",
        "images": "--input PATH --target LABEL",
    }[kind]


def _conversations(cells: list[Any], answers: list[str] | None) -> list[Any]:
    if answers is None:
        return [_messages(cell, row) for row, cell in enumerate(cells)]
    return [
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        for prompt, answer in zip(cells, answers, strict=True)
    ]


def _messages(cell: Any, row: int) -> Any:
    """A CSV file holds a list of messages as its JSON text."""
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        raise RowError(
            row,
            f"has {cell!r:.80} in place of a list of messages in JSON. For a column of prompts and "
            "one of answers, give --input and --target.",
        ) from None
