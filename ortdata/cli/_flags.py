"""The flags of each command. This imports nothing heavy, so that --help answers at once."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

OPTIMIZERS = ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad")
_TYPES = ("number", "text", "date", "time", "file")


def train(parser: argparse.ArgumentParser) -> None:
    """Train a model that predicts columns of a table from the others."""
    add = parser.add_argument
    add(
        "--target",
        required=True,
        action="append",
        metavar="COLUMN",
        help="a column to predict; may be repeated",
    )
    add("--out", required=True, type=Path, metavar="MODEL.onnx", help="where to write the model")
    add("--model", type=Path, metavar="START.onnx", help="fine-tune this model")
    add("--task", choices=["regression", "classification"], help="default: as the target suggests")
    add(
        "--type",
        action="append",
        default=[],
        type=_column_type,
        metavar="COLUMN=TYPE",
        help=f"state a column's type: {', '.join(_TYPES)}; may be repeated",
    )
    add(
        "--epochs",
        type=_number(int, 1),
        metavar="N",
        help="at most this many (default: 4 to 300, by the number of rows; 200 with --model)",
    )
    add(
        "--batch-size",
        type=_number(int, 1),
        metavar="N",
        help="default: 16 to 512, by the number of rows",
    )
    add(
        "--learning-rate",
        type=_number(float, 1e-12),
        metavar="RATE",
        help="the highest rate (default: 0.01 or 0.006; with --model, 0.001 or less by a trial)",
    )
    add(
        "--validation",
        type=_number(float, 0, 1),
        metavar="SHARE",
        help="the share of rows to keep from all training (default: none, or 0.2 with --model)",
    )
    _add_seed(parser)
    add("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    add(
        "--plot",
        type=Path,
        metavar="FILE.png",
        help="save the loss curves, and the confusion matrix or the residuals",
    )
    add("--cache", type=Path, metavar="FOLDER", help="keep the parsed table there for later runs")
    add(
        "--checkpoint",
        type=Path,
        metavar="FOLDER",
        help="save there as training goes; the same command then resumes",
    )
    add("--quiet", action="store_true", help="show no progress")
    _add_choice(parser, "what trains, with --model")
    _add_table(parser)


def predict(parser: argparse.ArgumentParser) -> None:
    """Write a table's rows with a model's prediction beside each."""
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX file")
    add("--out", required=True, type=Path, metavar="FILE.csv", help="where to write the rows")
    add("--probabilities", action="store_true", help="add a column for each class's probability")
    add("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    _add_table(parser)


def evaluate(parser: argparse.ArgumentParser) -> None:
    """Score a model on a table that has its target, beside a constant baseline."""
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX file")
    add(
        "--target",
        action="append",
        metavar="COLUMN",
        help="the column of true values; may be repeated (default: the one that the model learnt)",
    )
    add("--importance", action="store_true", help="list what shuffling each column costs")
    add("--plot", type=Path, metavar="FILE.png", help="save the confusion matrix or the residuals")
    add("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    _add_table(parser)


def inspect(parser: argparse.ArgumentParser) -> None:
    """List a model's inputs, outputs and parameters, and try a training step."""
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file")
    _add_output(parser)
    _add_choice(parser, "what would train")


def export_step(parser: argparse.ArgumentParser) -> None:
    """Write a model's training step as plain ONNX, which any runtime can train with."""
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX file")
    add("--out", required=True, type=Path, metavar="FOLDER", help="where to write the files")
    add(
        "--loss",
        metavar="NAME",
        help="such as cross_entropy, or an output that is the loss (default: as the model ends)",
    )
    add(
        "--optimizer",
        type=str.lower,
        choices=[name.lower() for name in OPTIMIZERS],
        default="adam",
        help="default: adam",
    )
    add("--learning-rate", type=_number(float, 1e-12), metavar="RATE", help="default: PyTorch's")
    _add_output(parser)
    _add_seed(parser)
    _add_choice(parser, "what trains")


def _number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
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


def _add_seed(parser: argparse.ArgumentParser) -> None:
    about = "fixes all randomness (default: 0)"
    parser.add_argument("--seed", type=_number(int, 0, 2**32), default=0, metavar="N", help=about)


def _add_output(parser: argparse.ArgumentParser) -> None:
    about = "the output to train (default: the first of floats)"
    parser.add_argument("--output", metavar="NAME", help=about)


def _add_choice(parser: argparse.ArgumentParser, title: str) -> None:
    add = parser.add_argument_group(f"{title}; any --lora flag turns adapters on").add_argument
    add(
        "--trainable",
        action="append",
        metavar="PATTERN",
        help="train only the parameters that match, less any '!PATTERN'; may be repeated",
    )
    add("--lora-rank", type=_number(int, 1), metavar="N", help="default: 8")
    add("--lora-alpha", type=_number(float, 1e-12), metavar="ALPHA", help="default: 16")
    add(
        "--lora-target",
        action="append",
        metavar="PATTERN",
        help="the weights to adapt; may be repeated (default: those of all matmuls)",
    )


def _add_table(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", nargs="+", help="table files, or a pattern")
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
    add("--date-order", choices=["dmy", "mdy", "ymd"], help="how to read a date such as 01/02/2024")
    add(
        "--missing",
        action="append",
        metavar="TEXT",
        help="a spelling of no value, in place of NA, null and the like; may be repeated",
    )
    add("--header", type=_number(int, 0), metavar="LINE", help="the line of names, or 0 for none")
    add("--skip-lines", type=_lines, action="extend", metavar="LINE,...", help="lines to leave out")


def _lines(text: str) -> list[int]:
    return [_number(int, 0)(part) for part in text.split(",")]


def _column_type(text: str) -> tuple[str, str]:
    name, _, kind = text.rpartition("=")
    if not name or kind not in _TYPES:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not COLUMN=TYPE, with one of {', '.join(_TYPES)}"
        )
    return name, kind
