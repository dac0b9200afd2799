"""Checks of the paths that a command will write to."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from ortdata._disk import destination
from ortdata._system import comparable


def check_output(path: Path, flag: str, inputs: Iterable[Path]) -> None:
    """Refuse now what would fail, or destroy an input, only after the work is done."""
    if not path.absolute().parent.is_dir():
        raise ValueError(f"{flag} is {path}, but there is no folder {path.parent}.")
    try:
        folder = destination(path, keep=inputs).parent
    except ValueError as error:
        raise ValueError(f"{flag}: {error}") from None
    if not os.access(folder, os.W_OK):
        raise ValueError(f"{flag} is {path}, but its folder cannot be written to.")


def check_beside(out: Path, folders: Mapping[str, Path | None], **files: Path | None) -> None:
    """What else a command writes, by its flag, may not lie where --out goes."""
    for flag, path in {**folders, **{f"--{name}": x for name, x in files.items()}}.items():
        if path and comparable(path).is_relative_to(comparable(out)):
            raise ValueError(f"--out and {flag} both need {out}. Give another name.")
        if path and flag in folders:
            check_folder(path, flag)


def check_folder(path: Path, flag: str) -> None:
    if path.exists() and not path.is_dir():
        raise ValueError(f"{flag} is {path}, which is a file. Give a folder's name.")
