"""Notes, progress, scores and plots."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ortdata import History, callbacks
from ortdata._disk import replacing
from ortdata._extras import require
from ortdata.tabular import Report

_MAX_PANELS, _PANEL_INCHES = 4, 5


def note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


@contextmanager
def warnings_as_notes() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(str(message))
        yield


def cell_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


def progress() -> callbacks.Callback:
    return callbacks.ProgressBar() if sys.stderr.isatty() else EpochLines()


class EpochLines(callbacks.Callback):
    """Progress for a log file, where a bar would leave a line for each redraw."""

    def on_epoch_end(self, run: callbacks.Run) -> None:
        latest = ", ".join(f"{name} {values[-1]:.4g}" for name, values in run.history.items())
        print(f"epoch {run.epoch + 1}: {latest}", file=sys.stderr, flush=True)


def print_scores(reports: Sequence[Report], rows: str) -> None:
    """`rows` says which they are from, and starts each line."""
    for report in reports:
        if len(reports) > 1:
            print(f"For {report.target!r}:")
        for line in report.lines():
            print(f"{rows} {line}")


def check_plot(path: Path) -> None:
    formats = require("matplotlib.figure", "plot").Figure().canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"--plot is {path}, but must name a picture, such as .png, .svg or .pdf.")


def plot(panels: Sequence[History | Report], path: Path) -> None:
    """The first few, side by side."""
    panels = panels[:_MAX_PANELS]
    size = (_PANEL_INCHES * len(panels), _PANEL_INCHES)
    figure = require("matplotlib.figure", "plot").Figure(size, layout="constrained")
    for place, panel in enumerate(panels, 1):
        panel.plot(figure.add_subplot(1, len(panels), place))
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower())
    print(f"Wrote {path}")
