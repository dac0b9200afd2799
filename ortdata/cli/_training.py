"""The work of `ortdata train`."""

import argparse
import math
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ortdata import History, OrtDataLoader, Trainer, callbacks, optim
from ortdata._disk import replacing
from ortdata._extras import require
from ortdata._runtime import Session, require_device
from ortdata.cli._arguments import check_folder, check_output
from ortdata.cli._resuming import checkpoint
from ortdata.cli._start import Start
from ortdata.tabular import (
    Card,
    Moments,
    Predictor,
    Rows,
    counted,
    encode_target,
    encoding_part,
    input_ports,
    loss_of,
    mapped,
    regular,
    trained_part,
    with_trained_part,
)
from ortdata.training import DivergenceError

_BATCHES_AIMED_AT, _BATCH_SIZES = 200, (16, 512)
# The rate falls after this long with no gain, and training stops after three times as long.
_PATIENCE_EPOCHS, _PATIENCE_STEPS = 3, 100
_LEAST_GAIN = 1e-5


def train(arguments: argparse.Namespace) -> None:
    require_device(arguments.device)
    start = Start(arguments)
    _check_paths(arguments, start.table.paths)
    saving = [checkpoint(arguments, start.table.paths)] if arguments.checkpoint else []
    with _work_folder(arguments.cache or arguments.checkpoint) as folder:
        rows = start.rows(folder)
        model, card = start.model(rows)
        print(_summary(rows, card), flush=True)
        trainer = _fit(model, card, rows, folder, saving, arguments)
        model = with_trained_part(model, card, trainer.to_onnx())
        card.write(model)
        print(f"Trained for {counted(len(trainer.history['loss']), 'epoch')}.")
        print(_score(Predictor(model, card, arguments.device), rows))
    with replacing(arguments.out) as draft:
        draft.write_bytes(model.SerializeToString())
    print(f"Wrote {arguments.out}")
    if arguments.plot:
        _plot(trainer.history, arguments.plot)


@contextmanager
def _work_folder(kept: Path | None) -> Iterator[Path]:
    if kept:
        kept.mkdir(parents=True, exist_ok=True)
        yield kept
    else:
        with tempfile.TemporaryDirectory(prefix="ortdata-", ignore_cleanup_errors=True) as name:
            yield Path(name)


def _summary(rows: Rows, card: Card) -> str:
    task = f"Classification of {card.target!r} into {len(card.classes or ())} classes"
    return (
        f"{task if card.classes else f'Regression of {card.target!r}'} from "
        f"{counted(len(card.types), 'column')}: {counted(rows.training.sum(), 'row')} to train on, "
        f"{rows.validation.sum():,} held out."
    )


def _fit(
    model: onnx.ModelProto,
    card: Card,
    rows: Rows,
    folder: Path,
    saving: list[callbacks.Checkpoint],
    arguments: argparse.Namespace,
) -> Trainer:
    part = trained_part(model, card)
    rate = arguments.learning_rate or (1e-3 if arguments.model else 3e-3)
    trainer = Trainer(
        part,
        loss_of(part, card),
        optim.AdamW(rate),
        output=card.scores,
        device=arguments.device,
        seed=arguments.seed,
    )
    encoder = _Encoder(model, card)
    size = arguments.batch_size or int(
        np.clip(rows.training.sum() // _BATCHES_AIMED_AT, *_BATCH_SIZES)
    )
    loader = OrtDataLoader(
        *encoder.arrays(rows, rows.training, folder),
        batch_size=size,
        seed=arguments.seed,
    )
    validation = encoder.arrays(rows, rows.validation, folder) if rows.validation.any() else None
    listeners = [*_callbacks(loader.n_batches, arguments.quiet), *saving]
    try:
        trainer.fit(loader, arguments.epochs, validation=validation, callbacks=listeners)
    except DivergenceError:
        unscaled = "" if card.features else ", or scale the columns: this model takes them raw"
        raise ValueError(
            f"Training diverged in epoch {trainer.epoch + 1}. Give a --learning-rate below "
            f"{rate:g}{unscaled}."
        ) from None
    return trainer


def _callbacks(n_batches: int, quiet: bool) -> list[callbacks.Callback]:
    patience = max(_PATIENCE_EPOCHS, min(math.ceil(_PATIENCE_STEPS / n_batches), 20))
    progress = callbacks.ProgressBar() if sys.stderr.isatty() else _EpochLines()
    return [
        callbacks.ReduceOnPlateau(patience, factor=0.3, min_delta=_LEAST_GAIN),
        callbacks.EarlyStopping(3 * patience, min_delta=_LEAST_GAIN),
        *([] if quiet else [progress]),
    ]


class _EpochLines(callbacks.Callback):
    """Progress for a log file, where a bar would leave a line for each redraw."""

    def on_epoch_end(self, run: callbacks.Run) -> None:
        latest = ", ".join(f"{name} {values[-1]:.4g}" for name, values in run.history.items())
        print(f"epoch {run.epoch + 1}: {latest}", file=sys.stderr, flush=True)


class _Encoder:
    """Runs the model's own encoding, so that training sees just what prediction will."""

    def __init__(self, model: onnx.ModelProto, card: Card) -> None:
        self._card, self._ports = card, input_ports(model)
        part = encoding_part(model, card)
        self._session = None if part is None else Session(part.SerializeToString())

    def arrays(self, rows: Rows, chosen: np.ndarray, folder: Path) -> tuple[Any, np.ndarray]:
        blocks = rows.blocks(chosen, [*self._card.types, rows.target])
        arrays = mapped(map(self._encode, blocks), folder)
        targets = arrays.pop(None)
        return arrays, targets

    def _encode(self, block: Mapping[str, Any]) -> dict[Any, np.ndarray]:
        card = self._card
        feeds: dict[Any, np.ndarray] = card.feeds(self._ports, block)
        if self._session is not None:
            feeds = {card.features: self._session.run(feeds)[0]}
        return feeds | {None: encode_target(block[card.target], card)}


def _score(predictor: Predictor, rows: Rows) -> str:
    """Of the finished model on raw columns, in the target's own unit."""
    card, is_held_out = predictor.card, rows.validation.any()
    chosen = rows.validation if is_held_out else rows.training
    spread, total = Moments(next(rows.targets(chosen))[0:1].size), 0.0
    for block in rows.blocks(chosen, [*card.types, card.target]):
        truth = regular(block[card.target], card.target)
        predicted = predictor.run(block)[0].reshape(truth.shape)
        if card.classes is None:
            spread.add(truth)
        total += float(np.sum(predicted == truth if card.classes else np.square(predicted - truth)))
    which, mean = "Validation" if is_held_out else "Training", total / chosen.sum()
    if card.classes:
        return f"{which} accuracy: {mean:.4f}"
    variance = np.sum(np.square(spread.scale), where=spread.varies)
    r2 = f"{1 - mean / variance:.4f}" if variance else "undefined"
    return f"{which} R2: {r2}, root mean squared error: {math.sqrt(mean / spread.mean.size):.6g}"


def _check_paths(arguments: argparse.Namespace, data: list[Path]) -> None:
    check_output(arguments.out, "--out", data)
    if arguments.plot:
        _check_plot(arguments.plot, [*data, *filter(None, [arguments.model])])
    folders = {"--cache": arguments.cache, "--checkpoint": arguments.checkpoint}
    for flag, path in (folders | {"--plot": arguments.plot}).items():
        if path and path.resolve().is_relative_to(arguments.out.resolve()):
            raise ValueError(f"--out and {flag} both need {arguments.out}. Give another name.")
        if path and flag in folders:
            check_folder(path, flag)


def _check_plot(path: Path, inputs: list[Path]) -> None:
    check_output(path, "--plot", inputs)
    formats = require("matplotlib.figure", "plot").Figure().canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"--plot is {path}, but must name a picture, such as .png, .svg or .pdf.")


def _plot(history: History, path: Path) -> None:
    figure = require("matplotlib.figure", "plot").Figure(layout="constrained")
    history.plot(figure.subplots())
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower())
    print(f"Wrote {path}")
