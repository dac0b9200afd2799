"""Opens the table that a command line names."""

import argparse
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from ortdata._step import some_of
from ortdata.cli._showing import note
from ortdata.data import Options, TableSource, expand, open_table
from ortdata.tabular import Examples, TableModel, order_shown

# How many of the first cells may show the order of day and month.
_CELLS_TO_SEE = 200_000


class TableArgument:
    """DATA, of which only the header has been read, and the model that will read it, if any."""

    def __init__(self, arguments: argparse.Namespace, model: TableModel | None) -> None:
        self._model = model
        self.missing = arguments.missing or (model.card.missing if model else None)
        self.paths = expand(arguments.data)
        self._options = Options(
            missing=None if self.missing is None else tuple(self.missing),
            delimiter=arguments.delimiter,
            decimal=arguments.decimal,
            date_order=arguments.date_order,
            header=arguments.header,
            skip_lines=None if arguments.skip_lines is None else tuple(arguments.skip_lines),
            encoding=arguments.encoding,
            as_flags=True,
        )
        self._first = open_table(self.paths[0], self._options)
        self.header, self._first_files = self._first.header, self._first.files_in_first_row()
        self.ignored = set(self.names(arguments.ignore))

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

    def source(self, columns: list[str], stated: Mapping[str, str]) -> TableSource:
        """A model's columns get the types that it takes. A cell may give numbers through a file."""
        card = self._model.card if self._model else None
        types = {
            name: "file" if kind == "number" and self.names_files(name) else kind
            for name, kind in (card.types if card else {}).items()
        } | dict(stated)
        for target in card.targets if card else ():
            if target.classes is None or isinstance(target.classes[0], str):
                own = set(target.columns).intersection(columns)
                types |= dict.fromkeys(sorted(own), "text" if target.classes else "number")
        # The model itself reads a time of day.
        types = {name: "text" if kind == "time" else kind for name, kind in types.items()}
        options, orders = replace(self._options, types=types), card.date_orders if card else {}
        source = TableSource(open_table, self.paths, options, columns, normalize=True, tell=note)
        if len(set(orders.values())) == 1 and not options.date_order and _leaves_order_open(source):
            options = replace(options, date_order=next(iter(orders.values())))
            return TableSource(open_table, self.paths, options, columns, normalize=True, tell=note)
        return source

    def date_orders(self, examples: Examples, columns: list[str]) -> dict[str, str]:
        """By column, the order in which the first file writes day and month before the year."""
        if self._options.date_order:
            return dict.fromkeys(columns, self._options.date_order)
        first = next(examples.blocks(examples.training, columns))
        dates = [name for name in columns if np.asarray(first[name]).dtype.kind == "M"]
        count = min(_CELLS_TO_SEE // len(self.header.cells), len(examples.training))
        rows, orders = self._first.first_rows(count) if dates else [], {}
        for name in dates if rows else ():
            texts = [row[self.header.find(name).positions[0]] for row in rows]
            read = np.asarray(examples.readers[name](np.arange(len(rows))))
            if read.ndim == 1 and (order := order_shown(texts, read)):
                orders[name] = order
        return orders


@contextmanager
def work_folder(kept: Path | None = None) -> Iterator[Path]:
    """Where a large table is parsed to."""
    if kept:
        kept.mkdir(parents=True, exist_ok=True)
        yield kept
    else:
        with tempfile.TemporaryDirectory(prefix="ortdata-", ignore_cleanup_errors=True) as name:
            yield Path(name)


def _leaves_order_open(source: TableSource) -> bool:
    try:
        source.count()
    except ValueError as error:
        if "--date-order" not in str(error):
            raise
        return True
    return False
