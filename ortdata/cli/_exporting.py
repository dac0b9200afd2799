"""The work of `ortdata export-step`."""

import argparse

import onnx

from ortdata import Trainer, optim
from ortdata._disk import replacing
from ortdata.cli._arguments import check_folder, check_output
from ortdata.cli._export_step import OPTIMIZERS
from ortdata.tabular import (
    Card,
    counted,
    encoding_part,
    last_operator,
    load_model,
    loss_of,
    scored_output,
    trained_part,
)

_FILES = ("step.onnx", "predict.onnx", "state.safetensors", "step.json")
_ENCODER = "encode.onnx"
_LOSS_AFTER = {
    "Softmax": "cross_entropy",
    "LogSoftmax": "cross_entropy",
    "Normalizer": "cross_entropy",
    "Sigmoid": "binary_cross_entropy",
}


def export_step(arguments: argparse.Namespace) -> None:
    model, folder = load_model(arguments.model), arguments.out
    card = Card.read(model)
    part, encoder = (
        (trained_part(model, card), encoding_part(model, card)) if card else (model, None)
    )
    files = [*_FILES, *[_ENCODER] * (encoder is not None)]
    check_folder(folder, "--out")
    for name in (*_FILES, _ENCODER) if folder.exists() else ():
        check_output(folder / name, "A file of --out", [arguments.model])
    output = arguments.output or (card.scores if card else None)
    loss = arguments.loss or (loss_of(part, card) if card else _usual_loss(model, output))
    optimizer = next(name for name in OPTIMIZERS if name.lower() == arguments.optimizer)
    rate = [arguments.learning_rate] if arguments.learning_rate else []
    trainer = Trainer(
        part,
        loss,
        getattr(optim, optimizer)(*rate),
        trainable=arguments.trainable,
        output=output,
        seed=arguments.seed,
    )
    trainer.export_step(folder)
    if encoder is None:
        # An earlier export's would feed this step another model's features.
        (folder / _ENCODER).unlink(missing_ok=True)
    else:
        with replacing(folder / _ENCODER) as draft:
            draft.write_bytes(encoder.SerializeToString())
    print(
        f"The step trains {counted(len(trainer.trainable), 'parameter')} on {loss}, with "
        f"{optimizer} at a learning rate of {trainer.learning_rate:g}."
    )
    if card and card.classes:
        print(f"Its target is the index of {card.target!r} in {card.classes}.")
    elif card:
        print(f"Its target is ({card.target!r} - {card.offset}) / {card.scale}.")
    print(f"Wrote {', '.join(files)} to {folder}")


def _usual_loss(model: onnx.ModelProto, output: str | None) -> str:
    ending = last_operator(model.graph, output or scored_output(model))
    return _LOSS_AFTER.get(ending, "squared_error")
