"""The folder of `ortdata train --checkpoint`, which belongs to one run."""

import argparse
import hashlib
import json
from pathlib import Path
from typing import Any

from ortdata import callbacks
from ortdata._disk import replacing
from ortdata.tabular import note

_RECORD = "run.json"
_STEPS_PER_SAVE = 1000
# Any other argument may change what is learnt, or which rows are held out.
_MAY_CHANGE = {"command", "out", "epochs", "device", "plot", "cache", "checkpoint", "quiet"}


def checkpoint(arguments: argparse.Namespace, data: list[Path]) -> callbacks.Checkpoint:
    """A saved state would fit many runs that it is not from, so the run's settings are compared."""
    folder, settings = arguments.checkpoint, _settings(arguments, data)
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.glob("step-*.ckpt")):
        _check_same(folder, settings)
        note(f"Going on from the checkpoint in {folder}.")
    else:
        with replacing(folder / _RECORD) as draft:
            draft.write_text(json.dumps(settings, indent=1))
    # EarlyStopping's state has the best weights.
    return callbacks.Checkpoint(folder, every_steps=_STEPS_PER_SAVE, keep=2, keep_best=False)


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


def _check_same(folder: Path, settings: dict[str, Any]) -> None:
    advice = "Give another folder, or delete this one to start again."
    try:
        saved = dict(json.loads((folder / _RECORD).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        raise ValueError(
            f"{folder} has checkpoints, but no whole {_RECORD} from `ortdata train`. {advice}"
        ) from None
    if changed := [name for name, value in saved.items() if settings.get(name) != value]:
        raise ValueError(f"The run in {folder} differs in {' and '.join(changed)}. {advice}")
