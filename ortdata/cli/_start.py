"""The model that `ortdata train` starts from: a new one, an earlier result, or a plain one."""

import argparse
from pathlib import Path

import onnx

from ortdata._step import some_of
from ortdata.cli._reading import TableArgument
from ortdata.tabular import (
    Card,
    Moments,
    Rows,
    add_decoding,
    find_classes,
    fit_classes,
    input_ports,
    load_model,
    new_model,
    note,
    output_width,
    plain_card,
    profile,
    scored_output,
)


class Start:
    """Making one reads only the model and the table's header, so mistakes show at once."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._model = arguments.model and load_model(arguments.model)
        self._card = Card.read(self._model) if self._model else None
        self.table = TableArgument(arguments, self._card)
        header = self.table.header
        self._target = header.find(arguments.target).name
        self._types = {header.find(name).name: kind for name, kind in arguments.type}
        left_out = self.table.ignored | {self._target}
        self._columns = header.data_names_without(left_out)
        if self._card:
            self._check_agrees(self._card, left_out)
        elif self._model:
            self._card = plain_card(self._model, header, left_out)
            self._card.scores = scored_output(self._model)
            self._check_inputs(self._card, left_out)
        elif not self._columns:
            raise ValueError(f"{header.path} has no column to predict {self._target!r} from.")
        else:
            known = {*header.data_names, *left_out}
            if comments := [field.name for field in header.fields if field.name not in known]:
                note(f"Left out as comments, for starting with '#': {some_of(comments)}.")

    def rows(self, folder: Path) -> Rows:
        arguments, card, types = self._arguments, self._card, dict(self._types)
        if card and card.target and (card.classes is None or isinstance(card.classes[0], str)):
            types[self._target] = "text" if card.classes else "number"
        columns = self._columns if card is None else list(card.types)
        source = self.table.source([*columns, self._target], types, card)
        share, keep = arguments.validation, bool(arguments.cache)
        return Rows(source, self._target, share, arguments.seed, folder, keep)

    def model(self, rows: Rows) -> tuple[onnx.ModelProto, Card]:
        model, card = self._model, self._card
        if card is None:
            model, card = self._new(rows)
        elif not card.target:
            self._adopt(rows, model, card)
        missing = self.table.options.missing
        card.target, card.missing = self._target, None if missing is None else list(missing)
        return model, card

    def _new(self, rows: Rows) -> tuple[onnx.ModelProto, Card]:
        everything = rows.targets(rows.training | rows.validation)
        classes = find_classes(everything, self._target, self._arguments.task)
        moments = Moments(next(rows.targets(rows.training))[0:1].size)
        for values in () if classes else rows.targets(rows.training):
            moments.add(values)
        moments.check(self._target)
        files = set(filter(self.table.names_files, self._columns))
        profiles = profile(rows.blocks(rows.training, self._columns), files)
        return new_model(profiles, classes, moments, self._arguments.seed)

    def _adopt(self, rows: Rows, model: onnx.ModelProto, card: Card) -> None:
        """The width of the model's output has a say in the task."""
        assert card.scores
        first = next(rows.targets(rows.training))
        width, task = output_width(model, card), self._arguments.task
        if task is None and first.ndim == 1 and width > 1:
            task = "classification"
        found = find_classes(rows.targets(rows.training | rows.validation), self._target, task)
        if found and (task or len(found) == 2 or first.dtype.kind == "O"):
            card.classes = fit_classes(found, width)
            add_decoding(model, card, width)
        else:
            card.prediction, card.probabilities = card.scores, None

    def _check_agrees(self, card: Card, left_out: set[str]) -> None:
        header, path = self.table.header, self._arguments.model
        if card.target not in header or header.find(card.target).name != self._target:
            note(f"{path} was trained to predict {card.target!r}, and now learns {self._target!r}.")
        task = "classification" if card.classes else "regression"
        if self._arguments.task not in (None, task):
            raise ValueError(f"--task is {self._arguments.task}, but {path} is built for {task}.")
        self._check_inputs(card, left_out)

    def _check_inputs(self, card: Card, left_out: set[str]) -> None:
        self.table.check_gives(card, left_out)
        ports = input_ports(self._model)
        if not card.features and (texts := [n for n in ports if ports[n].dtype.kind == "O"]):
            raise ValueError(f"The model takes text as {some_of(texts)}, but only numbers train.")
