"""`ortdata evaluate`: a model's scores on a table that has the true values."""

import argparse

from ortdata._step import some_of
from ortdata.cli._reading import TableArgument, table_model, work_folder
from ortdata.cli._showing import check_plot, note, plot, print_scores, warnings_as_notes
from ortdata.tabular import (
    Examples,
    Predictor,
    Report,
    Surprises,
    Target,
    counted,
    evaluate,
    find_classes,
    permutation_importance,
)


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        check_plot(arguments.plot)
    reports = (_with_folder if arguments.model.is_dir() else _with_file)(arguments)
    if arguments.plot:
        plot(reports, arguments.plot)


@warnings_as_notes()
def _with_folder(arguments: argparse.Namespace) -> list[Report]:
    # It brings in scikit-learn, which a model of a table does not need.
    from ortdata.cli._tuned_folder import TunedFolder

    if arguments.importance:
        raise ValueError(
            "--importance is for the columns of a table's model, and not for a folder."
        )
    folder = TunedFolder(arguments, labelled=True)
    reports, scores = (folder.reports(), {}) if folder.classifies else ([], folder.scores())
    _note_unknown_classes(folder.targets, reports)
    print(f"Scored {counted(len(folder.rows.X), 'row')}.")
    print_scores(reports, "Test")
    for name, score in scores.items():
        print(f"Test {name}: {score:.4f}")
    return reports


def _with_file(arguments: argparse.Namespace) -> list[Report]:
    model = table_model(arguments)
    data, is_plain = TableArgument(arguments, model), model.is_plain
    if is_plain and not arguments.target:
        raise ValueError(f"{arguments.model} does not say what it predicts. Give --target COLUMN.")
    targets = data.names(arguments.target or model.card.target_columns)
    if not is_plain:
        model.rename_targets(targets)
    data.bind(data.ignored | set(targets))
    predictor, columns = Predictor(model, arguments.device), [*model.card.types, *targets]
    with work_folder() as folder:
        examples = Examples.of_files(data.source(columns, {}), targets, folder, False, note)
        if not (count := int(examples.training.sum())):
            raise ValueError(f"No row of {data.paths[0]} has a target to score against.")
        if is_plain:
            _name_target(predictor, examples, targets)
        surprises = Surprises(model.card)
        reports = evaluate(
            predictor, map(surprises.add, examples.blocks(examples.training, columns))
        )
        surprises.report(note)
        _note_unknown_classes(predictor.card.targets, reports)
        print(f"Scored {counted(count, 'row')}.")
        print_scores(reports, "Test")
        if arguments.importance:
            _print_importance(permutation_importance(predictor, examples.sample(columns, 0), 0))
    return reports


def _name_target(predictor: Predictor, examples: Examples, names: list[str]) -> None:
    """A plain model with probabilities names its classes, or has the table's in sorted order."""
    (target,) = predictor.card.targets
    target.columns = names
    if not target.probabilities:
        find_classes(examples, names[0], "regression", note)
        return
    outputs = predictor.run(next(examples.blocks(examples.training, predictor.card.types)))
    width = outputs[target.probabilities][0].size
    classes = predictor.output_classes or find_classes(examples, names[0], "classification", note)
    if len(names) > 1 or not classes or len(classes) != width:
        raise ValueError(
            f"The model gives {width} probabilities and does not name their classes, so --target "
            "must be one column that has just as many."
        )
    target.classes = classes


def _note_unknown_classes(targets: list[Target], reports: list[Report]) -> None:
    known = {target.columns[0]: target.classes or [] for target in targets}
    for report in reports:
        if unknown := [label for label in report.support if label not in known[report.target]]:
            note(f"{report.target!r} has {some_of(unknown)}, which the model cannot predict.")


def _print_importance(rises: dict[str, float]) -> None:
    print("Importance, as the rise in log loss or the fall in R2 when a column is shuffled:")
    width = max(map(len, rises))
    for name, rise in rises.items():
        print(f"  {name:<{width}}  {rise:7.4f}")
