"""`ortdata tune`: from texts, conversations or images to a pretrained model's tuned folder."""

import argparse
from argparse import Namespace

import ortdata
from ortdata._folders import check_destination, locate
from ortdata._pretrained import save_with_notes
from ortdata._runtime import require_device
from ortdata._step import some_of
from ortdata.cli._flags import JOBS, choice_of
from ortdata.cli._paths import check_beside
from ortdata.cli._raw_rows import RawRows
from ortdata.cli._resuming import RunFolder
from ortdata.cli._showing import note, progress, warnings_as_notes
from ortdata.tabular import counted, tell_of_lookalikes

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 1000
_STEPS_PER_SAVE = 200
_TITLES = {"mrr": "mean reciprocal rank"}
# The jobs that each flag is for, if not for all.
_ONLY_FOR = {"max_length": ("classify", "embed", "chat"), "no_augment": ("images",)}


@warnings_as_notes()
def run(arguments: argparse.Namespace) -> None:
    kind, out = arguments.job, arguments.out
    for name, kinds in _ONLY_FOR.items():
        if getattr(arguments, name) and kind not in kinds:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to '{kind}'.")
    if arguments.trainable == [] and kind in ("embed", "chat"):
        raise ValueError(f"--head-only does not apply to '{kind}', which trains no head.")
    require_device(arguments.device)
    check_beside(out, {"--checkpoint": arguments.checkpoint})
    # The data comes before a download, and its reader would take --out for a file.
    rows = RawRows(Namespace(**vars(arguments) | {"out": None}), kind, {}, labelled=True)
    file = locate(arguments.model, arguments.file)
    check_destination(out, file)
    listeners = [] if arguments.quiet else [progress()]
    if arguments.checkpoint:
        # The rate's schedule spans all the epochs, so no run can be extended.
        settings = Namespace(**vars(arguments) | {"model": file})
        listeners.append(RunFolder(settings, rows.paths, _STEPS_PER_SAVE, fixed=["epochs"]).saver)

    share = arguments.validation
    share = min(_HELD_OUT_SHARE, (_MOST_HELD_OUT - 0.5) / len(rows.X)) if share is None else share
    names = ("file", "epochs", "batch_size", "learning_rate", "max_length", "device")
    given = {name: getattr(arguments, name) for name in names} | choice_of(arguments)
    options = {name: value for name, value in given.items() if value is not None}
    options |= {"augment": False} if arguments.no_augment else {}
    estimator = getattr(ortdata, JOBS[kind])(
        arguments.model,
        test_fraction=share,
        callbacks=listeners,
        random_state=arguments.seed,
        **options,
    )
    _note_odd_labels(rows.y or [], rows.target or "DATA")
    print(_summary(rows), flush=True)
    with rows.naming_lines():
        estimator.fit(rows.X, rows.y)
    print(f"Trained for {counted(len(estimator.history_['loss']), 'epoch')}.")
    held_out = counted(estimator.n_test_rows_, "held-out row")
    for name, after in (estimator.scores_ or {}).items():
        before, title = estimator.initial_scores_[name], _TITLES.get(name, name)
        print(f"The {title} on {held_out}: {before:.4f} before, {after:.4f} after")
    if share and not estimator.n_test_rows_:
        note("There are too few distinct rows to hold any out, so there is no score.")
    save_with_notes(estimator, out, {"columns": {"inputs": rows.inputs, "target": rows.target}})
    print(f"Wrote {out}")


def _note_odd_labels(labels: list[str], column: str) -> None:
    tell_of_lookalikes(column, labels, note)
    if 2 * len(set(labels)) > len(labels):
        note(f"Each distinct value of {column!r} is a class, with under two rows on average.")


def _summary(rows: RawRows) -> str:
    what = some_of(rows.inputs) or "images"
    what += f" to {rows.target!r}" if rows.target else ""
    what += f", in {counted(len({*rows.y}), 'class')}" if rows.y else ""
    return f"Tuning on {what}: {counted(len(rows.X), 'row')}."
