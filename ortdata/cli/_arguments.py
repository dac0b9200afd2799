"""What the commands share: the flags that describe a table, checks of paths, and notes."""

import argparse
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """A parser of values from `low` up to, but not including, `high`."""

    def parse(text: str) -> Any:
        try:
            if low <= (value := kind(text)) < high:
                return value
        except ValueError:
            pass
        wanted = f"{'an integer' if kind is int else 'a number'} of at least {low:g}"
        below = f" and below {high:.10g}" if high < math.inf else ""
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}{below}")

    return parse


def add_seed_argument(parser: argparse.ArgumentParser) -> None:
    about = "fixes all randomness (default: 0)"
    parser.add_argument("--seed", type=number(int, 0, 2**32), default=0, metavar="N", help=about)


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", nargs="+", help="CSV or Parquet files, or a pattern")
    add(
        "--ignore",
        action="append",
        default=[],
        metavar="COLUMN",
        help="keep a column from the model; may be repeated",
    )
    add = parser.add_argument_group(
        "reading DATA, where the file alone does not settle it"
    ).add_argument
    add("--encoding", default="utf-8-sig", help="such as cp1252 or utf-16 (default: UTF-8)")
    add(
        "--delimiter",
        type=lambda text: "\t" if text in ("tab", r"\t") else text,
        metavar="CHAR",
        help="one character, or 'tab'",
    )
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
    add("--date-order", choices=["dmy", "mdy"], help="how to read a date such as 01/02/2024")
    add(
        "--missing",
        action="append",
        metavar="TEXT",
        help="a spelling of no value, in place of NA, null and the like; may be repeated",
    )
    add("--header", type=number(int, 0), metavar="LINE", help="the line of names, or 0 for none")
    add("--skip-lines", type=_lines, action="extend", metavar="LINE,...", help="lines to leave out")


def _lines(text: str) -> list[int]:
    return [number(int, 0)(part) for part in text.split(",")]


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
