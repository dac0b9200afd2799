"""`ortdata inspect`: a model's inputs, outputs and parameters, and what would stop training."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from ortdata import Trainer, losses, optim
from ortdata._onnx.importer import import_model
from ortdata._onnx.model import Model, read
from ortdata._onnx.tracing import learnable_weights
from ortdata._step import Summary, some_of
from ortdata.cli._flags import choice_of
from ortdata.cli._trial import verdict
from ortdata.tabular import Card, TableModel, counted


def run(arguments: argparse.Namespace) -> None:
    path = arguments.model
    # Without its weights, which may be more than one message can hold.
    skeleton = read(path)[0]
    card = Card.read(skeleton) or Card({}, {}, [])
    print(*_interface(path, skeleton, card), sep="\n", flush=True)
    network = TableModel.open(path).network() if card.features else str(path)
    for line in _training(network, arguments.output or card.scores, choice_of(arguments)):
        print(line, flush=True)


def _interface(path: Path, proto: onnx.ModelProto, card: Card) -> Iterator[str]:
    graph = proto.graph
    opsets = ", ".join(f"{o.domain or 'ai.onnx'} {o.version}" for o in proto.opset_import)
    yield f"{path}: {counted(len(graph.node), 'node')}, opsets {opsets}"
    for target in card.targets:
        classes = f"classes {some_of(target.classes)}" if target.classes else "regression"
        yield f"Predicts {target.name}: {classes}"
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [port for port in graph.input if port.name not in weights]
    yield from _section("Inputs", [[*_port(port), _source(card, port.name)] for port in inputs])
    yield from _section("Outputs", [_port(port) for port in graph.output])


def _training(
    source: onnx.ModelProto | str, output: str | None, choice: dict[str, Any]
) -> Iterator[str]:
    model = None
    try:
        model = import_model(source)
        trainer = Trainer(source, _any_loss, optim.SGD(0.0), output=output, seed=0, **choice)
    except (ValueError, NotImplementedError) as error:
        if model and (names := _candidates(model)):
            yield f"\nParameters\n{Summary.of(model, names, ())}"
        yield f"\nTraining would stop: {error}"
        return
    yield f"\nParameters\n{trainer.summary()}\n"
    yield verdict(trainer, model, source)


def _any_loss(prediction: losses.Tensor) -> losses.Tensor:
    # Its derivative is not 0 where a new head gives zeros.
    return prediction * (prediction + 1)


def _candidates(model: Model) -> list[str]:
    reached = {name for output in model.outputs for name in learnable_weights(model, output)}
    return [name for name in model.weights if name in reached and model.is_parameter(name)]


def _port(port: onnx.ValueInfoProto) -> list[str]:
    kind, tensor = port.type.WhichOneof("value") or "unknown", port.type.tensor_type
    if not tensor.elem_type:
        return [port.name, kind.removesuffix("_type"), ""]
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    dims = [dim.dim_value or dim.dim_param or "any" for dim in tensor.shape.dim]
    shape = _shape(dims) if tensor.HasField("shape") else "any shape"
    return [port.name, "string" if dtype.kind == "O" else str(dtype), shape]


def _source(card: Card, name: str) -> str:
    if not (columns := card.inputs.get(name)):
        return ""
    return card.types[name] if columns == [name] else f"from {some_of(columns)}"


def _shape(dims: Sequence[object]) -> str:
    return f"[{', '.join(map(str, dims))}]"


def _section(title: str, rows: list[list[str]]) -> Iterator[str]:
    yield f"\n{title}"
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
