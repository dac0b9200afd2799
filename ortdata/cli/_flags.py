"""The flags of each command. This imports nothing heavy, so that --help answers at once."""

import argparse
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ortdata

OPTIMIZERS = ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad")
# The estimator behind each job of `tune`.
JOBS = {
    "classify": "OrtTextClassifier",
    "embed": "OrtTextEmbedder",
    "chat": "OrtChatModel",
    "images": "OrtImageClassifier",
}
_TYPES = ("number", "text", "date", "time", "duration", "file")


def train(parser: argparse.ArgumentParser) -> None:
    """Train a model that predicts columns of a table from the others."""
    add, path, many = _adders(parser)
    count = partial(add, type=_number(int, 1), metavar="N")
    many("--target", required=True, help="a column to predict; may be repeated")
    path("--out", required=True, metavar="MODEL.onnx", help="where to write the model")
    path("--model", metavar="START.onnx", help="fine-tune this model")
    add("--task", choices=["regression", "classification"], help="default: as the target suggests")
    about = f"state a column's type: {', '.join(_TYPES)}; may be repeated"
    many("--type", default=[], type=_column_type, metavar="COLUMN=TYPE", help=about)
    count("--epochs", help="at most this many (default: 4 to 300, by the rows; 200 with --model)")
    count("--batch-size", help="default: 16 to 512, by the rows")
    about = "the highest rate (default: 0.01 or 0.006, by the rows; 0.001 or less with --model)"
    add("--learning-rate", type=_number(float, 1e-12), metavar="RATE", help=about)
    about = "the share of rows to keep from all training (default: none, or 0.2 with --model)"
    add("--validation", type=_number(float, 0, 1), metavar="SHARE", help=about)
    _add_seed(parser)
    path("--plot", metavar="FILE.png", help="save the loss, and the confusion matrix or residuals")
    path("--cache", metavar="FOLDER", help="keep the parsed table there for later runs")
    _add_run(parser)
    _add_choice(parser, "what trains, with --model")
    _add_table(parser)


def tune(parser: argparse.ArgumentParser) -> None:
    """Fine-tune a published model on texts, conversations or images, into a folder that deploys."""
    add, path, many = _adders(parser)
    count = partial(add, type=_number(int, 1), metavar="N")
    add("job", choices=JOBS, help="classify texts, embed them, chat, or classify images")
    add("model", metavar="MODEL", help="a folder or a Hugging Face id")
    path("--out", required=True, metavar="FOLDER", help="where to write the tuned model")
    many("--input", help="a column to read; may be repeated (default: by the usual names)")
    many("--target", help="the column of labels, or of a chat's answers (default: alike)")
    add("--file", metavar="NAME", help="which of MODEL's ONNX files (default: the plain one)")
    count("--epochs", help="default: 3")
    count("--batch-size", help="default: the estimator's")
    about = "the highest rate (default: the estimator's)"
    add("--learning-rate", type=_number(float, 1e-12), metavar="RATE", help=about)
    count("--max-length", help="the most tokens in a text (default: the folder's)")
    add("--no-augment", action="store_true", help="train on images with no random crops and flips")
    about = "the share of rows to hold out (default: 0.1, up to 1,000 rows)"
    add("--validation", type=_number(float, 0, 1), metavar="SHARE", help=about)
    _add_seed(parser)
    _add_run(parser)
    _add_choice(parser, "what trains, besides a classifier's head")
    about = "train a classifier's head alone"
    add("--head-only", action="store_const", const=[], dest="trainable", help=about)
    _add_table(parser, "table files, a pattern, or a folder with a subfolder of images a class")


def predict(parser: argparse.ArgumentParser) -> None:
    """Write a table's rows with a model's prediction beside each."""
    add, path, _ = _adders(parser)
    _add_model(parser)
    path("--out", required=True, metavar="FILE.csv", help="where to write the rows")
    add("--probabilities", action="store_true", help="add a column for each class's probability")
    _add_table(parser)


def evaluate(parser: argparse.ArgumentParser) -> None:
    """Score a model on a table that has its target, beside a constant baseline."""
    add, path, many = _adders(parser)
    _add_model(parser)
    many("--target", help="the column of true values; may be repeated (default: as in training)")
    add("--importance", action="store_true", help="list what shuffling each column costs")
    path("--plot", metavar="FILE.png", help="save the confusion matrix or the residuals")
    _add_table(parser)


def inspect(parser: argparse.ArgumentParser) -> None:
    """List a model's inputs, outputs and parameters, and try a training step."""
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file")
    _add_output(parser)
    _add_choice(parser, "what would train")


def export_step(parser: argparse.ArgumentParser) -> None:
    """Write a model's training step as plain ONNX, which any runtime can train with."""
    add, path, _ = _adders(parser)
    path("model", metavar="MODEL", help="an ONNX file")
    path("--out", required=True, metavar="FOLDER", help="where to write the files")
    about = "such as cross_entropy, or an output that is the loss (default: as the model ends)"
    add("--loss", metavar="NAME", help=about)
    names = [name.lower() for name in OPTIMIZERS]
    add("--optimizer", type=str.lower, choices=names, default="adam", help="default: adam")
    add("--learning-rate", type=_number(float, 1e-12), metavar="RATE", help="default: PyTorch's")
    _add_output(parser)
    _add_seed(parser)
    _add_choice(parser, "what trains")


def _adders(group: Any) -> tuple[Callable[..., Any], ...]:
    """Functions that add any flag, a path, and a flag that may be repeated."""
    add = group.add_argument
    return add, partial(add, type=Path), partial(add, action="append", metavar="COLUMN")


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


def _add_model(parser: argparse.ArgumentParser) -> None:
    _, path, many = _adders(parser)
    path("model", metavar="MODEL", help="an ONNX file, or a folder that `tune` wrote")
    many("--input", help="a column for a folder to read; may be repeated (default: as in training)")


def _add_run(parser: argparse.ArgumentParser) -> None:
    add, path, _ = _adders(parser)
    path("--checkpoint", metavar="FOLDER", help="save the run there; the same command resumes it")
    add("--quiet", action="store_true", help="show no progress")


def _add_seed(parser: argparse.ArgumentParser) -> None:
    about = "fixes all randomness (default: 0)"
    parser.add_argument("--seed", type=_number(int, 0, 2**32), default=0, metavar="N", help=about)


def _add_output(parser: argparse.ArgumentParser) -> None:
    about = "the output to train (default: the first of floats)"
    parser.add_argument("--output", metavar="NAME", help=about)


def _add_choice(parser: argparse.ArgumentParser, title: str) -> None:
    add, _, many = _adders(parser.add_argument_group(f"{title}; any --lora flag turns adapters on"))
    about = "train only the parameters that match, less any '!PATTERN'; may be repeated"
    many("--trainable", metavar="PATTERN", help=about)
    add("--lora-rank", type=_number(int, 1), metavar="N", help="default: 8")
    add("--lora-alpha", type=_number(float, 1e-12), metavar="ALPHA", help="default: 16")
    about = "the weights to adapt; may be repeated (default: those of the matmuls)"
    many("--lora-target", metavar="PATTERN", help=about)


def choice_of(arguments: argparse.Namespace, usual: list[str] | None = None) -> dict[str, Any]:
    """Trainer's `trainable` and `adapter`. `usual` trains if no flag says otherwise."""
    given = arguments.lora_rank, arguments.lora_alpha, arguments.lora_target
    if lora := {k: x for k, x in zip(("rank", "alpha", "targets"), given, strict=True) if x}:
        return {"trainable": arguments.trainable, "adapter": ortdata.LoRA(**lora)}
    return {
        "trainable": usual if arguments.trainable is None else arguments.trainable,
        "adapter": None,
    }


def _add_table(parser: argparse.ArgumentParser, about: str = "table files, or a pattern") -> None:
    add, _, many = _adders(parser)
    add("data", metavar="DATA", nargs="+", help=about)
    many("--ignore", default=[], help="keep a column from the model; may be repeated")
    add("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    add, _, many = _adders(parser.add_argument_group("reading DATA, where the file leaves it open"))
    add("--encoding", default="utf-8-sig", help="such as cp1252 or utf-16 (default: UTF-8)")
    add("--delimiter", type=_delimiter, metavar="CHAR", help="one character, or 'tab'")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
    add("--date-order", choices=["dmy", "mdy", "ymd"], help="how to read a date such as 01/02/2024")
    about = "a spelling of no value, in place of NA, null and the like; may be repeated"
    many("--missing", metavar="TEXT", help=about)
    add("--header", type=_number(int, 0), metavar="LINE", help="the line of names, or 0 for none")
    add("--skip-lines", type=_lines, action="extend", metavar="LINE,...", help="lines to leave out")


def _delimiter(text: str) -> str:
    return "\t" if text in ("tab", r"\t") else text


def _lines(text: str) -> list[int]:
    return [_number(int, 0)(part) for part in text.split(",")]


def _column_type(text: str) -> tuple[str, str]:
    name, _, kind = text.rpartition("=")
    if not name or kind not in _TYPES:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not COLUMN=TYPE, with one of {', '.join(_TYPES)}"
        )
    return name, kind
