"""`ortdata export-step`: a model's training step, as plain ONNX."""

import argparse

from ortdata import Trainer, optim
from ortdata._disk import replacing
from ortdata.cli._flags import OPTIMIZERS, choice_of
from ortdata.cli._paths import check_folder, check_output
from ortdata.tabular import TableModel, counted

_FILES = ("step.onnx", "predict.onnx", "state.safetensors", "step.json")
_ENCODER = "encode.onnx"


def run(arguments: argparse.Namespace) -> None:
    model, folder = TableModel.open(arguments.model), arguments.out
    encoder = model.encoder()
    files = [*_FILES, *[_ENCODER] * (encoder is not None)]
    check_folder(folder, "--out")
    for name in (*_FILES, _ENCODER) if folder.exists() else ():
        check_output(folder / name, "A file of --out", model.files)
    loss = arguments.loss or model.loss(arguments.output)
    optimizer = next(name for name in OPTIMIZERS if name.lower() == arguments.optimizer)
    rate = [arguments.learning_rate] if arguments.learning_rate else []
    trainer = Trainer(
        model.network(),
        loss,
        getattr(optim, optimizer)(*rate),
        output=arguments.output or model.card.scores,
        seed=arguments.seed,
        **choice_of(arguments, model.trainable),
    )
    trainer.export_step(folder)
    if encoder is None:
        # An earlier export's would feed this step another model's features.
        (folder / _ENCODER).unlink(missing_ok=True)
    else:
        with replacing(folder / _ENCODER) as draft:
            draft.write_bytes(encoder.SerializeToString())
    named = loss if isinstance(loss, str) else "the sum of its targets' losses"
    print(
        f"The step trains {counted(len(trainer.trainable), 'parameter')} on {named}, with "
        f"{optimizer} at a learning rate of {trainer.learning_rate:g}."
    )
    targets = model.card.targets
    which = "one flag for each class" if targets[1:] else "the index"
    parts = [
        f"{which} of {each.name} in {each.classes}"
        if each.classes
        else f"({each.name} - {each.offset}) / {each.scale}"
        for each in targets
    ]
    if parts:
        print(f"Its target is {', and then '.join(parts)}.")
    print(f"Wrote {', '.join(files)} to {folder}")
