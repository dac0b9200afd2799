"""`ortdata train`: from a table to a model, which is new or goes on from another."""

import argparse
from pathlib import Path

from ortdata._disk import replacing
from ortdata._runtime import require_device
from ortdata._step import some_of
from ortdata.cli._choosing import choice_of
from ortdata.cli._paths import check_folder, check_output
from ortdata.cli._reading import TableArgument, work_folder
from ortdata.cli._resuming import open_run
from ortdata.cli._showing import check_plot, note, plot, print_scores, progress
from ortdata.tabular import (
    VALIDATION_SHARE,
    Draft,
    Examples,
    Reading,
    Settings,
    TableModel,
    adopt,
    counted,
    draft_model,
    find_classes,
    fit,
)


def run(arguments: argparse.Namespace) -> None:
    require_device(arguments.device)
    choice = choice_of(arguments)
    if any(choice.values()) and not arguments.model:
        raise ValueError("--trainable and the --lora flags choose among the weights of a --model.")
    start = _Start(arguments)
    _check_paths(arguments, start.data.paths)
    listeners, network = [] if arguments.quiet else [progress()], None
    if arguments.checkpoint:
        saving, network = open_run(arguments, start.data.paths)
        listeners.append(saving)
    settings = Settings(
        arguments.epochs,
        arguments.batch_size,
        arguments.learning_rate,
        arguments.seed,
        arguments.device,
        listeners=listeners,
        rate_name="--learning-rate",
        **choice,
    )
    with work_folder(arguments.cache or arguments.checkpoint) as folder:
        examples = start.examples(folder)
        untrained = start.model(examples, as_format_1=network is not None)
        is_new = isinstance(untrained, Draft) and network is None
        print(_summary(untrained, examples, is_new), flush=True)
        model, history, reports = fit(untrained, examples, settings, network)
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

    def examples(self, folder: Path) -> Examples:
        arguments = self._arguments
        source = self.data.source([*self._columns, *self._targets], self._types)
        examples = Examples.of_files(source, self._targets, folder, bool(arguments.cache), note)
        usual = VALIDATION_SHARE if self._model else 0
        share = usual if arguments.validation is None else arguments.validation
        examples.hold_out(share, arguments.seed)
        return examples

    def model(self, examples: Examples, as_format_1: bool) -> Draft | TableModel:
        data, task = self.data, self._arguments.task
        if self._model:
            if self._model.is_plain:
                adopt(self._model, examples, self._targets, task, note)
            self._model.card.missing = data.missing
            return self._model
        classes = {name: find_classes(examples, name, task, note) for name in self._targets}
        types = self._types | dict.fromkeys(filter(data.names_files, self._columns), "file")
        orders = data.date_orders(examples, self._columns)
        reading = Reading(types, orders, data.missing, as_format_1)
        return draft_model(examples, self._columns, classes, reading, self._arguments.seed, note)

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


def _summary(model: Draft | TableModel, examples: Examples, is_ensemble: bool) -> str:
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


def _check_paths(arguments: argparse.Namespace, data: list[Path]) -> None:
    check_output(arguments.out, "--out", data)
    if arguments.plot:
        check_plot(arguments.plot, [*data, *filter(None, [arguments.model])])
    folders = {"--cache": arguments.cache, "--checkpoint": arguments.checkpoint}
    for flag, path in (folders | {"--plot": arguments.plot}).items():
        if path and path.resolve().is_relative_to(arguments.out.resolve()):
            raise ValueError(f"--out and {flag} both need {arguments.out}. Give another name.")
        if path and flag in folders:
            check_folder(path, flag)
