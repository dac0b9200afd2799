"""The folder of `--checkpoint`, which belongs to one run."""

import argparse
import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import onnx

from ortdata import Trainer, callbacks
from ortdata._disk import replacing
from ortdata._formats import TABLE_RUN
from ortdata._migrations import table_run
from ortdata._system import comparable
from ortdata.cli._showing import note

_RECORD = "run.json"
# Any other argument may change what is learnt, or which rows are held out.
_MAY_CHANGE = {"command", "out", "epochs", "device", "plot", "cache", "checkpoint", "quiet"}
_ADVICE = "Give another folder, or delete this one to start again."


class RunFolder:
    """Starts a run in the folder, or checks that the one there is this very run.

    `rate` is a resumed run's first learning rate, where no flag and no formula gives that.
    """

    def __init__(
        self,
        arguments: argparse.Namespace,
        data: list[Path],
        every_steps: int = 1000,
        fixed: Collection[str] = (),
    ) -> None:
        """`fixed` names arguments that another command's run may change, and this one's not."""
        folder, self.format, self.rate = arguments.checkpoint, TABLE_RUN.version, None
        folder.mkdir(parents=True, exist_ok=True)
        self._path, self._checkpoints = folder / _RECORD, sorted(folder.glob("step-*.ckpt"))
        if comparable(arguments.out) in map(comparable, (self._path, *self._checkpoints)):
            raise ValueError(
                f"--out and --checkpoint both need {arguments.out}. Give another name."
            )
        # The callback that stops training has the best weights in its state.
        self.saver = callbacks.Checkpoint(folder, every_steps=every_steps, keep=2, keep_best=False)
        if not self._checkpoints:
            self._settings = _settings(arguments, data, fixed)
            self.save(rate=None)
            return
        saved = _read_record(folder)
        self.format = TABLE_RUN.check(saved.pop("version", 1), str(self._path))
        saved = table_run.upgraded(saved, self.format)
        if self.format == 1 and arguments.validation is None:
            arguments.validation = table_run.FORMAT_1_VALIDATION
        self.rate, self._settings = saved.pop("rate", None), _settings(arguments, data, fixed)
        if changed := [n for n in saved | self._settings if self._settings.get(n) != saved.get(n)]:
            raise ValueError(f"The run in {folder} differs in {' and '.join(changed)}. {_ADVICE}")
        note(f"Resuming from the checkpoint in {folder}.")

    def save(self, rate: float | None) -> None:
        record = {"version": self.format, "rate": rate} | self._settings
        with replacing(self._path) as draft:
            draft.write_text(json.dumps(record, indent=1), "ascii")

    def network(self) -> onnx.ModelProto:
        return Trainer.load(self._checkpoints[-1], device="cpu").to_onnx()


def _settings(
    arguments: argparse.Namespace, data: list[Path], fixed: Collection[str]
) -> dict[str, Any]:
    """As JSON gives them back, and under the names that the user types."""
    given = vars(arguments) | {"model": arguments.model and _digest(arguments.model)}
    flags = {
        f"--{name.replace('_', '-')}": value
        for name, value in given.items()
        if name in fixed or name not in {*_MAY_CHANGE, "data"}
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
            f"{folder} has checkpoints, but no whole {_RECORD} from the command line. {_ADVICE}"
        ) from None
