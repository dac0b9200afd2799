"""`ortdata train`: from a table to a model, which is new or fine-tuned."""

import argparse
import re

import numpy as np

from ortdata._disk import replacing
from ortdata._formats import TABLE_RUN
from ortdata._runtime import require_device
from ortdata._step import some_of
from ortdata.cli._flags import choice_of
from ortdata.cli._paths import check_beside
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
    # What needs only the model and the header comes first, so that a mistake shows at once.
    model = TableModel.open(arguments.model) if arguments.model else None
    data = TableArgument(arguments, model)
    targets = data.names(arguments.target)
    types = {data.header.find(name).name: kind for name, kind in arguments.type}
    columns = _tuned_columns(arguments, data, model, targets) if model else _columns(data, targets)
    if arguments.plot:
        check_plot(arguments.plot)
    folders = {"--cache": arguments.cache, "--checkpoint": arguments.checkpoint}
    check_beside(arguments.out, folders, plot=arguments.plot)
    saved = RunFolder(arguments, data.paths) if arguments.checkpoint else None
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

    task, seed, is_current = arguments.task, arguments.seed, run_format > 2
    finds_classes = task == "classification" and (not model or model.is_plain)
    codes = _codes(data, targets) if finds_classes and is_current else {}
    source = data.source([*columns, *targets], codes | types, infer_durations=is_current)
    # Not in the run's folder, which may be handed on, while the parsed table has every cell.
    with work_folder(arguments.cache) as folder:
        examples = Examples.of_files(source, targets, folder, bool(arguments.cache), note)
        usual = VALIDATION_SHARE if model else 0
        examples.hold_out(usual if arguments.validation is None else arguments.validation, seed)
        start: TableEncoding | TableModel
        if model:
            if model.is_plain:
                adopt(model, examples, targets, task, note)
            start, model.card.missing = model, data.missing
            model.card.record(source.table.readings)
        else:
            classes = {name: find_classes(examples, name, task, note) for name in targets}
            types |= dict.fromkeys(filter(data.names_files, columns), "file")
            known = ColumnOptions(types, source.table.readings, data.missing, run_format)
            start = choose_encoding(examples, columns, classes, known, seed, note)
        is_new = not model and network is None
        print(_summary(start, examples, is_new), flush=True)
        model, history, reports = fit(start, examples, options, note, network)

    print(f"Trained for {counted(len(history['loss']), 'epoch')}.")
    print_scores(reports, "Validation" if is_new or examples.validation.any() else "Training")
    with replacing(arguments.out) as draft:
        draft.write_bytes(model.to_onnx().SerializeToString())
    print(f"Wrote {arguments.out}")
    if arguments.plot:
        plot([history, *reports], arguments.plot)


def _columns(data: TableArgument, targets: list[str]) -> list[str]:
    """Those that a new model may learn from."""
    header, left_out = data.header, data.ignored | set(targets)
    if not (columns := header.data_names_without(left_out)):
        raise ValueError(f"{header.path} has no column to predict {some_of(targets)} from.")
    known = {*header.data_names, *left_out}
    if comments := [field.name for field in header.fields if field.name not in known]:
        note(f"Left out as comments, for starting with '#': {some_of(comments)}.")
    return columns


def _tuned_columns(
    arguments: argparse.Namespace, data: TableArgument, model: TableModel, targets: list[str]
) -> list[str]:
    """Tie a given model to the table and the targets, and give the columns that it reads."""
    path, task, header = arguments.model, arguments.task, data.header
    if learnt := model.card.target_columns:
        spelt = [header.find(name).name if name in header else name for name in learnt]
        model.rename_targets(spelt)
        model.rename_targets(targets)
        if set(spelt) != set(targets):
            now = some_of(targets)
            note(f"{path} was trained to predict {some_of(learnt)}, and now learns {now}.")
        built_for = {"classification" if t.classes else "regression" for t in model.card.targets}
        if task and (others := built_for - {task}):
            raise ValueError(f"--task is {task}, but {path} is built for {others.pop()}.")
    data.bind(data.ignored | set(targets))
    texts = [name for name, port in model.ports().items() if port.dtype.kind == "O"]
    if texts and not model.card.features:
        raise ValueError(
            f"The model takes text as {some_of(texts)}, but here only numbers train. Give it to "
            "ortdata.Trainer."
        )
    return list(model.card.types)


def _codes(data: TableArgument, targets: list[str]) -> dict[str, str]:
    """The targets whose classes, such as 250.1 and 250.10, are exact only as text."""
    return {
        name: "text"
        for block in data.source(targets, dict.fromkeys(targets, "text")).table.blocks()
        for name, texts in block.values.items()
        if any(map(_PADDED.fullmatch, set(np.ravel(texts))))
    }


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
