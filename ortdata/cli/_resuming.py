"""The folder of `ortdata train --checkpoint`, which belongs to one run."""

import argparse
import hashlib
import json
from pathlib import Path
from typing import Any

import onnx

from ortdata import Trainer, callbacks
from ortdata._disk import replacing
from ortdata._formats import TABLE_RUN
from ortdata.cli._showing import note
from ortdata.tabular import VALIDATION_SHARE

_RECORD = "run.json"
_STEPS_PER_SAVE = 1000
# Any other argument may change what is learnt, or which rows are held out.
_MAY_CHANGE = {"command", "out", "epochs", "device", "plot", "cache", "checkpoint", "quiet"}
_FORMAT_1_RATE = 3e-3
_ADVICE = "Give another folder, or delete this one to start again."


def open_run(
    arguments: argparse.Namespace, data: list[Path]
) -> tuple[callbacks.Checkpoint, onnx.ModelProto | None]:
    """The callback that saves and resumes, and the run's own network if that is no ensemble.

    A saved state would fit many runs that it is not from, so the run's settings are compared. A
    run in format 1 had other defaults, which `arguments` is given.
    """
    folder, network = arguments.checkpoint, None
    folder.mkdir(parents=True, exist_ok=True)
    if files := sorted(folder.glob("step-*.ckpt")):
        saved = _read_record(folder)
        if TABLE_RUN.check(saved.pop("version", 1), str(folder / _RECORD)) == 1:
            saved["--target"] = [saved.get("--target")]
            if arguments.validation is None:
                arguments.validation = VALIDATION_SHARE
            _check_same(folder, saved, _settings(arguments, data))
            if not arguments.model:
                network = Trainer.load(files[-1], device="cpu").to_onnx()
                arguments.learning_rate = arguments.learning_rate or _FORMAT_1_RATE
        else:
            _check_same(folder, saved, _settings(arguments, data))
        note(f"Going on from the checkpoint in {folder}.")
    else:
        record = {"version": TABLE_RUN.version} | _settings(arguments, data)
        with replacing(folder / _RECORD) as draft:
            draft.write_text(json.dumps(record, indent=1))
    # The callback that stops training has the best weights in its state.
    saving = callbacks.Checkpoint(folder, every_steps=_STEPS_PER_SAVE, keep=2, keep_best=False)
    return saving, network


def _settings(arguments: argparse.Namespace, data: list[Path]) -> dict[str, Any]:
    """As JSON gives them back, and under the names that the user types."""
    given = vars(arguments) | {"model": arguments.model and _digest(arguments.model)}
    flags = {
        f"--{name.replace('_', '-')}": value
        for name, value in given.items()
        if name not in _MAY_CHANGE and name != "data"
    }
    return json.loads(json.dumps({"DATA": list(map(_digest, data))} | flags))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_record(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / _RECORD).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        raise ValueError(
            f"{folder} has checkpoints, but no whole {_RECORD} from `ortdata train`. {_ADVICE}"
        ) from None


def _check_same(folder: Path, saved: dict[str, Any], settings: dict[str, Any]) -> None:
    if changed := [name for name in saved | settings if settings.get(name) != saved.get(name)]:
        raise ValueError(f"The run in {folder} differs in {' and '.join(changed)}. {_ADVICE}")
