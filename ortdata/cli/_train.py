"""`ortdata train`: from a table to a model, which is new or fine-tuned."""

import argparse
import re
from pathlib import Path

import numpy as np

from ortdata._disk import replacing
from ortdata._formats import TABLE_RUN
from ortdata._runtime import require_device
from ortdata._step import some_of
from ortdata.cli._choosing import choice_of
from ortdata.cli._paths import check_folder
from ortdata.cli._reading import TableArgument, work_folder
from ortdata.cli._resuming import RunFolder
from ortdata.cli._showing import check_plot, note, plot, print_scores, progress
from ortdata.tabular import (
    VALIDATION_SHARE,
    ColumnOptions,
    Examples,
    FitOptions,
    TableEncoding,
    TableModel,
    adopt,
    choose_encoding,
    counted,
    find_classes,
    fit,
)

# A fraction that a number would not keep as it is written.
_PADDED = re.compile(r"-?\d+[.,]\d+0")


def run(arguments: argparse.Namespace) -> None:
    require_device(arguments.device)
    choice = choice_of(arguments)
    if any(choice.values()) and not arguments.model:
        raise ValueError("--trainable and the --lora flags choose among the weights of a --model.")
    start = _Start(arguments)
    _check_paths(arguments)
    saved = RunFolder(arguments, start.data.paths) if arguments.checkpoint else None
    run_format = saved.format if saved else TABLE_RUN.version
    network = saved.network() if saved and run_format == 1 and not arguments.model else None
    options = FitOptions(
        arguments.epochs,
        arguments.batch_size,
        arguments.learning_rate or (saved.rate if saved else None),
        arguments.seed,
        arguments.device,
        listeners=([] if arguments.quiet else [progress()]) + ([saved.saver] if saved else []),
        on_rate=saved.save if saved else None,
        rate_name="--learning-rate",
        **choice,
    )
    # Not in the run's folder, which may be handed on, while the parsed table has every cell.
    with work_folder(arguments.cache) as folder:
        examples, untrained = start.read(folder, run_format)
        is_new = isinstance(untrained, TableEncoding) and network is None
        print(_summary(untrained, examples, is_new), flush=True)
        model, history, reports = fit(untrained, examples, options, note, network)
    print(f"Trained for {counted(len(history['loss']), 'epoch')}.")
    print_scores(reports, "Validation" if is_new or examples.validation.any() else "Training")
    with replacing(arguments.out) as draft:
        draft.write_bytes(model.to_onnx().SerializeToString())
    print(f"Wrote {arguments.out}")
    if arguments.plot:
        plot([history, *reports], arguments.plot)


class _Start:
    """What training starts from. It reads only the model and the header, and so fails fast."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._model = TableModel.open(arguments.model) if arguments.model else None
        self.data = data = TableArgument(arguments, self._model)
        self._targets = data.names(arguments.target)
        self._types = {data.header.find(name).name: kind for name, kind in arguments.type}
        left_out = data.ignored | set(self._targets)
        self._columns = data.header.data_names_without(left_out)
        if self._model:
            self._bind(self._model, left_out)
        elif not self._columns:
            raise ValueError(
                f"{data.header.path} has no column to predict {some_of(self._targets)} from."
            )
        else:
            known = {*data.header.data_names, *left_out}
            if comments := [field.name for field in data.header.fields if field.name not in known]:
                note(f"Left out as comments, for starting with '#': {some_of(comments)}.")

    def read(self, folder: Path, run_format: int) -> tuple[Examples, TableEncoding | TableModel]:
        arguments, data, model, task = self._arguments, self.data, self._model, self._arguments.task
        is_current = run_format > 2
        codes = self._codes() if task == "classification" and is_current else {}
        columns = [*self._columns, *self._targets]
        source = data.source(columns, codes | self._types, infer_durations=is_current)
        examples = Examples.of_files(source, self._targets, folder, bool(arguments.cache), note)
        usual = VALIDATION_SHARE if model else 0
        examples.hold_out(
            usual if arguments.validation is None else arguments.validation, arguments.seed
        )
        if model:
            if model.is_plain:
                adopt(model, examples, self._targets, task, note)
            model.card.missing = data.missing
            model.card.record(source.table.readings)
            return examples, model
        classes = {name: find_classes(examples, name, task, note) for name in self._targets}
        types = self._types | dict.fromkeys(filter(data.names_files, self._columns), "file")
        known = ColumnOptions(types, source.table.readings, data.missing, run_format)
        return examples, choose_encoding(
            examples, self._columns, classes, known, arguments.seed, note
        )

    def _codes(self) -> dict[str, str]:
        """The targets whose classes, such as 250.1 and 250.10, are exact only as text."""
        if self._model and not self._model.is_plain:
            return {}
        types, codes = dict.fromkeys(self._targets, "text"), {}
        for block in self.data.source(self._targets, types).table.blocks():
            for name, texts in block.values.items():
                if any(map(_PADDED.fullmatch, set(np.ravel(texts)))):
                    codes[name] = "text"
        return codes

    def _bind(self, model: TableModel, left_out: set[str]) -> None:
        path, task, header = self._arguments.model, self._arguments.task, self.data.header
        if learnt := model.card.target_columns:
            spelt = [header.find(name).name if name in header else name for name in learnt]
            model.rename_targets(spelt)
            model.rename_targets(self._targets)
            if set(spelt) != set(self._targets):
                now = some_of(self._targets)
                note(f"{path} was trained to predict {some_of(learnt)}, and now learns {now}.")
            built_for = {
                "classification" if t.classes else "regression" for t in model.card.targets
            }
            if task and built_for != {task}:
                (other,) = built_for - {task}
                raise ValueError(f"--task is {task}, but {path} is built for {other}.")
        self.data.bind(left_out)
        self._columns = list(model.card.types)
        texts = [name for name, port in model.ports().items() if port.dtype.kind == "O"]
        if texts and not model.card.features:
            raise ValueError(
                f"The model takes text as {some_of(texts)}, but here only numbers train. Give it "
                "to ortdata.Trainer."
            )


def _summary(model: TableEncoding | TableModel, examples: Examples, is_ensemble: bool) -> str:
    tasks = " and ".join(
        f"classification of {target.name} into {len(target.classes)} classes"
        if target.classes
        else f"regression of {target.name}"
        for target in model.card.targets
    )
    held_out = examples.validation.sum()
    scored = "scored out of fold" if is_ensemble and not held_out else f"{held_out:,} held out"
    return (
        f"{tasks[0].upper()}{tasks[1:]} from {counted(len(model.card.types), 'column')}: "
        f"{counted(examples.training.sum(), 'row')} to train on, {scored}."
    )


def _check_paths(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        check_plot(arguments.plot)
    folders = {"--cache": arguments.cache, "--checkpoint": arguments.checkpoint}
    for flag, path in (folders | {"--plot": arguments.plot}).items():
        if path and path.resolve().is_relative_to(arguments.out.resolve()):
            raise ValueError(f"--out and {flag} both need {arguments.out}. Give another name.")
        if path and flag in folders:
            check_folder(path, flag)
