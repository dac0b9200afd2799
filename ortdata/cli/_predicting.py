"""The work of `ortdata predict`."""

import argparse
import codecs
import csv
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from ortdata._disk import replacing
from ortdata.cli._arguments import check_output
from ortdata.cli._reading import TableArgument
from ortdata.data import NUMBERS, Column, Header, Table, TableSlice, spelling_of
from ortdata.tabular import (
    Card,
    Predictor,
    Vocabulary,
    counted,
    load_model,
    note,
    plain_card,
    unused_name,
)

_STARTS_FORMULA = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_NOT_CSV = (".parquet", ".xlsx", ".xls", ".json", ".onnx", ".gz", ".zip")


def predict(arguments: argparse.Namespace) -> None:
    model, out = load_model(arguments.model), arguments.out
    card = Card.read(model)
    data = TableArgument(arguments, card)
    check_output(out, "--out", [arguments.model, *data.paths])
    if out.suffix.lower() in _NOT_CSV:
        raise ValueError(f"--out is {out}, but predict writes CSV. Give a name that ends in .csv.")
    card = card or plain_card(model, data.header, data.ignored)
    data.check_gives(card, data.ignored)
    if arguments.probabilities and not card.probabilities:
        raise ValueError(f"--probabilities needs a classifier, but {arguments.model} gives none.")
    predictor = Predictor(model, card, arguments.device)
    source = data.source(list(card.types), {}, card)
    count, vocabulary = source.count(), Vocabulary(model, card)
    table, encoding = source.table, _encoding(data.paths[0], arguments.encoding)
    delimiter = "\t" if out.suffix.lower() == ".tsv" else table.files[0].delimiter
    with replacing(out) as draft, draft.open("w", encoding=encoding, newline="") as file:
        # With "\r\n" the writer quotes a cell that holds either character.
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\r\n")
        writer.writerows(_rows(table, predictor, arguments.probabilities, vocabulary))
    vocabulary.report()
    _note_empty(table, list(card.types))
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
    table: Table, predictor: Predictor, with_probabilities: bool, vocabulary: Vocabulary
) -> Iterator[Sequence[str]]:
    header, decimal, names = table.files[0].header, table.files[0].decimal, None
    for block in table.blocks(with_cells=True):
        added = _added_columns(predictor, vocabulary.matched(block.values), with_probabilities)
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
    prediction, *rest = (x.reshape(len(x), -1).T for x in predictor.run(values))
    added = {f"prediction__{index}": column for index, column in enumerate(prediction)}
    added = added if len(added) > 1 else {"prediction": prediction[0]}
    if with_probabilities:
        labels = predictor.classes or range(len(rest[0]))
        names = (f"probability_{_text(label)}" for label in labels)
        added |= dict(zip(names, rest[0], strict=True))
    return added


def _names(header: Header, added: list[str]) -> list[str]:
    names = list(header.cells)
    for name in added:
        names.append(unused_name(name, {cell.strip() for cell in names}))
        if names[-1] != name:
            note(f"{header.path} has a column {name!r}, so the new one is {names[-1]!r}.")
    return list(map(_inert, names))


def _input_cells(block: TableSlice, first: Header) -> Iterator[list[str]]:
    """Each row's cells, in the first file's order of columns."""
    own, order = block.file.header, list(range(len(first.names)))
    if own.names != first.names:
        order = [own.find(name).positions[0] for name in first.names]
        for name in own.names:
            first.find(name)
    return ([_text(row[n]) for n in order] for row in block.chunk.cells()[block.rows])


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
    if not text.startswith(_STARTS_FORMULA) or text == "-":
        return cell
    spelling = spelling_of(text)
    return (
        cell
        if spelling.form in NUMBERS and not any(map(str.isalpha, spelling.unit))
        else f"'{cell}"
    )
