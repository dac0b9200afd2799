"""Parses the command line, runs a command, and turns any failure into one line."""

import argparse
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import NoReturn

from ortdata import __version__
from ortdata.cli import _flags

# A command is a function in `_flags`, and a module of that name with `run(arguments)`.
_COMMANDS = ("train", "tune", "predict", "evaluate", "inspect", "export_step")
_FAILURE, _MISUSE, _SIGNALLED = 1, 2, 128


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, by default on ``sys.argv``, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = _parser().parse_args(argv)
        with _cleaning_up_on_termination():
            import_module(f"ortdata.cli._{arguments.command.replace('-', '_')}").run(arguments)
        sys.stdout.flush()
    except SystemExit as request:
        return int(request.code or 0)
    except KeyboardInterrupt:
        print("ortdata: interrupted", file=sys.stderr)
        return _SIGNALLED + signal.SIGINT
    except BrokenPipeError:
        # Python flushes standard output once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILURE
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        print(f"ortdata: error: {_one_line(error)}", file=sys.stderr)
        return _FAILURE
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSE, f"ortdata: error: {message}. See `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ortdata",
        description="Train ONNX models from tables, texts and images.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"ortdata {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in _COMMANDS:
        add_flags = getattr(_flags, name)
        about = {"help": add_flags.__doc__, "description": add_flags.__doc__}
        add_flags(commands.add_parser(name.replace("_", "-"), allow_abbrev=False, **about))
    return parser


@contextmanager
def _cleaning_up_on_termination() -> Iterator[None]:
    """SIGTERM or a closed terminal unwinds the stack, which removes drafts and temporary files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # nohup has SIGHUP ignored. Windows has Ctrl-Break in its place.
    endings = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP", "SIGBREAK")]
    endings = [each for each in endings if signal.getsignal(each) == signal.SIG_DFL]
    for each in endings:
        signal.signal(each, lambda number, _: sys.exit(_SIGNALLED + number))
    try:
        yield
    finally:
        for each in endings:
            signal.signal(each, signal.SIG_DFL)


def _one_line(error: Exception) -> str:
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    elif not isinstance(error, ValueError | OSError | ImportError | RuntimeError):
        text = f"{type(error).__name__}: {text}"
    return " ".join(text.splitlines())
