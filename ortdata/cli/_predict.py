"""`ortdata predict`: a table's rows, with a prediction beside each."""

import argparse
import codecs
import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from ortdata._disk import replacing
from ortdata._onnx.model import unused_name
from ortdata.cli._reading import TableArgument
from ortdata.cli._showing import note
from ortdata.data import Column, Header, Table, TableSlice, is_number
from ortdata.tabular import FORMULA_STARTS, Predictor, Surprises, TableModel, counted

_NOT_CSV = re.compile(r"\.(parquet|xlsx?|jsonl?|feather|npy|onnx|gz|zip)", re.I)


def run(arguments: argparse.Namespace) -> None:
    model, out = TableModel.open(arguments.model), arguments.out
    data = TableArgument(arguments, model)
    if _NOT_CSV.fullmatch(out.suffix):
        raise ValueError(f"--out is {out}, but predict writes CSV. Give a name that ends in .csv.")
    data.bind(data.ignored)
    if arguments.probabilities and not any(each.probabilities for each in model.card.targets):
        raise ValueError(f"--probabilities needs a classifier, but {arguments.model} gives none.")
    predictor = Predictor(model, arguments.device)
    source = data.source(list(model.card.types), {}, keep_empty_rows=True)
    count, surprises = source.count(), Surprises(model.card)
    table, encoding = source.table, _encoding(data.paths[0], arguments.encoding)
    delimiter = "\t" if out.suffix.lower() == ".tsv" else table.files[0].delimiter
    with replacing(out) as draft, draft.open("w", encoding=encoding, newline="") as file:
        # With "\r\n" the writer quotes a cell that holds either character.
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\r\n")
        writer.writerows(_rows(table, predictor, arguments.probabilities, surprises))
    surprises.report(note)
    _note_empty(table, list(model.card.types))
    print(f"Wrote {counted(count, 'row')} to {out}")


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


def _rows(
    table: Table, predictor: Predictor, with_probabilities: bool, surprises: Surprises
) -> Iterator[Sequence[str]]:
    header, decimal, names = table.files[0].header, table.files[0].decimal, None
    for block in table.blocks(with_cells=True):
        surprises.add(block.values)
        added = _added_columns(predictor, block.values, with_probabilities)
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
) -> dict[str, np.ndarray]:
    outputs, targets = predictor.run(values), predictor.card.targets
    added: dict[str, np.ndarray] = {}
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
            added |= dict(zip((f"{stem}_{_text(x)}" for x in labels), columns, strict=True))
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
    return zip(*(map(_text, block.cells[n].to_pylist()) for n in order), strict=True)


def _texts(column: np.ndarray, decimal: str) -> list[str]:
    if column.dtype.kind != "f":
        return list(map(_text, column.tolist()))
    # The shortest text that reads back as the same number.
    return [text.replace(".", decimal) for text in column.astype(str).tolist()]


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


def _inert(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a text as a formula."""
    text = cell.lstrip()
    is_safe = not text.startswith(FORMULA_STARTS) or text in ("+", "-") or is_number(text)
    return cell if is_safe else f"'{cell}"
