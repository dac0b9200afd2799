"""`ortdata predict`: a table's rows, with a prediction beside each."""

import argparse
import codecs
import csv
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from ortdata._disk import replacing
from ortdata._onnx.model import unused_name
from ortdata.cli._paths import check_output
from ortdata.cli._reading import TableArgument, table_model
from ortdata.cli._showing import cell_text, note, warnings_as_notes
from ortdata.data import Column, Header, Table, TableSlice, is_number
from ortdata.tabular import FORMULA_STARTS, Predictor, Surprises, counted

Columns = dict[str, np.ndarray]
_PLAIN_NEGATIVE = re.compile(r"-[0-9]+(\.[0-9]+)?(e[-+]?[0-9]+)?")
_NOT_CSV = re.compile(r"\.(parquet|xlsx?|jsonl?|feather|npy|onnx|gz|zip)", re.I)


def run(arguments: argparse.Namespace) -> None:
    if _NOT_CSV.fullmatch((out := arguments.out).suffix):
        raise ValueError(f"--out is {out}, but predict writes CSV. Give a name that ends in .csv.")
    count = (_with_folder if arguments.model.is_dir() else _with_file)(arguments)
    print(f"Wrote {counted(count, 'row')} to {out}")


def _with_file(arguments: argparse.Namespace) -> int:
    model = table_model(arguments)
    data = TableArgument(arguments, model)
    data.bind(data.ignored)
    if arguments.probabilities and not any(each.probabilities for each in model.card.targets):
        raise ValueError(f"--probabilities needs a classifier, but {arguments.model} gives none.")
    predictor = Predictor(model, arguments.device)
    source = data.source(list(model.card.types), {}, keep_empty_rows=True)
    count, surprises = source.count(), Surprises(model.card)

    def added(block: TableSlice) -> Columns:
        surprises.add(block.values)
        return _added_columns(predictor, block.values, arguments.probabilities)

    _write(arguments, source.table, _rows(source.table, added))
    surprises.report(note)
    _note_empty(source.table, list(model.card.types))
    return count


@warnings_as_notes()
def _with_folder(arguments: argparse.Namespace) -> int:
    # It brings in scikit-learn, which a model of a table does not need.
    from ortdata.cli._tuned_folder import TunedFolder

    folder, done = TunedFolder(arguments, labelled=False), 0
    columns, table = folder.predictions(arguments.probabilities), folder.rows.table

    def added(block: TableSlice) -> Columns:
        nonlocal done
        rows = slice(done, done := done + len(block.lines))
        return {name: column[rows] for name, column in columns.items()}

    if table:
        _write(arguments, table, _rows(table, added))
    else:
        check_output(arguments.out, "--out", folder.rows.X)
        cells = zip(folder.rows.X, *(_texts(x, ".") for x in columns.values()), strict=True)
        rows = ([_inert(str(cell)) for cell in row] for row in chain([["path", *columns]], cells))
        _write(arguments, None, rows)
    return len(folder.rows.X)


def _write(
    arguments: argparse.Namespace, table: Table | None, rows: Iterable[Sequence[str]]
) -> None:
    """In the notation of the table that the rows come from."""
    encoding = _encoding(table.files[0].path, arguments.encoding) if table else "utf-8"
    delimiter = table.files[0].delimiter if table else ","
    delimiter = "\t" if arguments.out.suffix.lower() == ".tsv" else delimiter
    with replacing(arguments.out) as draft, draft.open("w", encoding=encoding, newline="") as file:
        # With "\r\n" the writer quotes a cell that holds either character.
        csv.writer(file, delimiter=delimiter, lineterminator="\r\n").writerows(rows)


def _encoding(path: Path, encoding: str) -> str:
    """UTF-8, with the mark that Excel needs if the input looks to have come from there."""
    with path.open("rb") as file:
        has_mark = file.read(3) == codecs.BOM_UTF8
    is_utf8 = codecs.lookup(encoding).name.startswith("utf-8")
    return "utf-8-sig" if has_mark or not is_utf8 else "utf-8"


def _note_empty(table: Table, columns: list[str]) -> None:
    for file in table.files:
        for name in columns if file.n_rows > 1 else ():
            if file.empty_columns.issuperset(file.header.find(name).positions):
                note(f"The model reads {name!r}, which is empty in every row of {file.path}.")


def _rows(table: Table, predict: Callable[[TableSlice], Columns]) -> Iterator[Sequence[str]]:
    header, decimal, names = table.files[0].header, table.files[0].decimal, None
    for block in table.blocks(with_cells=True):
        added = predict(block)
        if names is None:
            names = _names(header, list(added))
            yield names
        texts = zip(*(_texts(column, decimal) for column in added.values()), strict=True)
        for cells, own in zip(_input_cells(block, header), texts, strict=True):
            yield [_inert(cell) for cell in chain(cells, own)]
    if names is None:
        yield _names(header, ["prediction"])


def _added_columns(
    predictor: Predictor, values: Mapping[str, Column], with_probabilities: bool
) -> Columns:
    outputs, targets = predictor.run(values), predictor.card.targets
    added: Columns = {}
    are_several = len(predictor.card.target_columns) > 1
    for target in targets:
        columns = outputs[target.prediction].reshape(len(outputs[target.prediction]), -1).T
        if are_several and len(columns) == len(target.columns):
            names = [f"prediction_{name}" for name in target.columns]
        else:
            names = [f"prediction__{index}" for index in range(len(columns))]
        added |= dict(
            zip(names if are_several or names[1:] else ["prediction"], columns, strict=True)
        )
    for target in targets if with_probabilities else ():
        if target.probabilities:
            columns = outputs[target.probabilities].reshape(len(outputs[target.prediction]), -1).T
            labels = target.classes or predictor.output_classes or range(len(columns))
            stem = f"probability_{target.columns[0]}" if are_several else "probability"
            added |= dict(zip((f"{stem}_{cell_text(x)}" for x in labels), columns, strict=True))
    return added


def _names(header: Header, added: list[str]) -> list[str]:
    names = list(header.cells)
    for name in added:
        taken = {cell.strip() for cell in names}
        # The second column of a name is number 2.
        names.append(unused_name(name, taken | {f"{name}_1"}))
        if names[-1] != name:
            note(f"{header.path} has a column {name!r}, so the new one is {names[-1]!r}.")
    return list(map(_inert, names))


def _input_cells(block: TableSlice, first: Header) -> Iterator[tuple[str, ...]]:
    """Each row's cells, in the first file's order of columns."""
    own, order = block.file.header, list(range(len(first.names)))
    if own.names != first.names:
        order = [own.find(name).positions[0] for name in first.names]
        first.positions(own.names)
    return zip(*(map(cell_text, block.cells[n].to_pylist()) for n in order), strict=True)


def _texts(column: np.ndarray, decimal: str) -> list[str]:
    if column.dtype.kind != "f":
        return list(map(cell_text, column.tolist()))
    # The shortest text that reads back as the same number.
    return [text.replace(".", decimal) for text in column.astype(str).tolist()]


def _inert(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a text as a formula."""
    # Nearly every cell, for which the general test would take most of the command's time.
    if cell[:1].isalnum() or _PLAIN_NEGATIVE.fullmatch(cell):
        return cell
    text = cell.lstrip()
    is_safe = not text.startswith(FORMULA_STARTS) or text in ("+", "-") or is_number(text)
    return cell if is_safe else f"'{cell}"
