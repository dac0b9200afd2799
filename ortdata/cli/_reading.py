"""Opens the table that a command line names."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ortdata._step import some_of
from ortdata.cli._paths import check_output
from ortdata.cli._showing import note
from ortdata.data import Reading, TableOptions, TableSource, expand, open_table
from ortdata.loader import TemporaryFolder
from ortdata.tabular import TableModel

_NOTATION = ("delimiter", "decimal", "date_order", "header", "skip_lines", "encoding")


class TableArgument:
    """DATA, of which only the header has been read, and the model that will read it, if any.

    It refuses an --out or a --plot that would replace one of their files.
    """

    def __init__(self, arguments: argparse.Namespace, model: TableModel | None) -> None:
        self._model = model
        self.missing = arguments.missing or (model.card.missing if model else None)
        self.paths = expand(arguments.data)
        given = {name: getattr(arguments, name) for name in _NOTATION}
        self._options = TableOptions(**given, missing=self.missing, normalize=True, as_flags=True)
        first = open_table(self.paths[0], self._options)
        self.header, self._first_files = first.header, first.files_in_first_row()
        self.ignored = set(self.names(arguments.ignore))
        given = {flag: getattr(arguments, flag[2:], None) for flag in ("--out", "--plot")}
        self._outputs = {flag: path for flag, path in given.items() if path}
        for flag, path in self._outputs.items():
            check_output(path, flag, [*self.paths, *(model.files if model else ())])

    def names(self, typed: Sequence[str]) -> list[str]:
        """As the table spells them, each once."""
        return list(dict.fromkeys(self.header.find(name).name for name in typed))

    def bind(self, left_out: set[str]) -> None:
        """Settle the columns that the model reads, which may not be these."""
        assert self._model
        if self._model.is_plain:
            self._model.tie(self.header, left_out)
        gone, read = self.header.positions(left_out), self._model.card.types
        if needed := [name for name in read if gone & self.header.positions([name])]:
            raise ValueError(
                f"The model reads {some_of(needed)}: it cannot be ignored or predicted."
            )

    def names_files(self, column: str) -> bool:
        return self._first_files.issuperset(self.header.find(column).positions)

    def source(self, columns: list[str], stated: Mapping[str, str], **options: Any) -> TableSource:
        """A model's columns are read as in its training. `options` are more `TableOptions`."""
        # The model itself reads a time of day.
        types = {name: Reading("text" if kind == "time" else kind) for name, kind in stated.items()}
        options |= {"columns": columns, "types": self._as_trained(columns) | types}
        source = TableSource(self.paths, replace(self._options, **options), tell=note)
        for flag, path in self._outputs.items():
            if path.exists() and any(map(self.names_files, columns)):
                check_output(path, flag, source.table.named_files())
        return source

    def _as_trained(self, columns: list[str]) -> dict[str, Reading]:
        if self._model is None:
            return {}
        card = self._model.card
        # A cell may give numbers through a file.
        readings = {
            name: Reading("file")
            if kind == "number" and self.names_files(name)
            else card.reading(name)
            for name, kind in card.types.items()
        }
        for target in card.targets:
            for name in (name for name in target.columns if name in columns):
                if target.classes is None:
                    readings[name] = card.reading(name)
                elif isinstance(target.classes[0], str):
                    readings[name] = card.text_reading(target.classes)
        return readings


def table_model(arguments: argparse.Namespace) -> TableModel:
    """The MODEL of `predict` or `evaluate`, where that is a file."""
    if arguments.input:
        raise ValueError(f"--input is for a tuned folder, but {arguments.model} is none.")
    return TableModel.open(arguments.model)


@contextmanager
def work_folder(kept: Path | None = None) -> Iterator[Path]:
    """Where a large table is parsed to."""
    if kept:
        kept.mkdir(parents=True, exist_ok=True)
        yield kept
    else:
        with closing(TemporaryFolder()) as folder:
            yield folder.path
