"""DATA as the texts, conversations or images that a pretrained model's estimator takes."""

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ortdata._pretrained import RowError
from ortdata.cli._job_columns import job_columns
from ortdata.cli._reading import TableArgument
from ortdata.data import Table, image_files, labelled_images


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
        self.inputs, self.target = job_columns(arguments, data, kind, trained, labelled)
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
        with self.naming_lines():
            if kind == "chat":
                self.X = _conversations(self.X, values[self.target] if self.target else None)
            elif self.target:
                self.y = [_label(x, row, self.target) for row, x in enumerate(values[self.target])]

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


def _label(cell: Any, row: int, column: str) -> str:
    if not isinstance(cell, str):
        raise RowError(row, f"has several values in {column!r}, but a row takes one label.")
    if not cell.strip():
        raise RowError(row, f"has no {column!r}.")
    return cell.strip()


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
