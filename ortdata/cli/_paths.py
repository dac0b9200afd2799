"""Checks of the paths that a command will write to."""

import os
from collections.abc import Iterable
from pathlib import Path


def check_output(path: Path, flag: str, inputs: Iterable[Path]) -> None:
    """Refuse now what would fail, or destroy an input, only after the work is done."""
    if not path.absolute().parent.is_dir():
        raise ValueError(f"{flag} is {path}, but there is no folder {path.parent}.")
    if not os.access(path.resolve().parent, os.W_OK):
        raise ValueError(f"{flag} is {path}, but its folder cannot be written to.")
    if path.exists() and not path.is_file():
        raise ValueError(f"{flag} is {path}, which is not a regular file. Give a file's name.")
    if path.exists() and any(map(path.samefile, inputs)):
        raise ValueError(f"{flag} is {path}, which is also an input. Give another name.")
    # Replacing /dev/stdout would replace the log that it is sent to.
    if path.exists() and any(os.path.samestat(path.stat(), os.fstat(fd)) for fd in (1, 2)):
        raise ValueError(f"{flag} is {path}, where the messages go. Give another file's name.")


def check_folder(path: Path, flag: str) -> None:
    if path.exists() and not path.is_dir():
        raise ValueError(f"{flag} is {path}, which is a file. Give a folder's name.")
