"""The report of `ortdata inspect`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
from onnx import helper

from ortdata._autodiff import learnable_weights
from ortdata._importer import import_model
from ortdata._model import Model
from ortdata._step import resolve, some_of
from ortdata.tabular import Card, counted, load_model, trained_part


def describe(path: Path) -> Iterator[str]:
    proto = load_model(path)
    card, graph = Card.read(proto), proto.graph
    opsets = ", ".join(f"{o.domain or 'ai.onnx'} {o.version}" for o in proto.opset_import)
    yield f"{path}: {counted(len(graph.node), 'node')}, opsets {opsets}"
    if card:
        classes = f"classes {some_of(card.classes)}" if card.classes else "regression"
        yield f"Predicts {card.target!r}: {classes}"
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [port for port in graph.input if port.name not in weights]
    yield from _section("Inputs", [[*_port(port), _source(card, port.name)] for port in inputs])
    yield from _section("Outputs", [_port(port) for port in graph.output])
    yield from _training(proto if card is None else trained_part(proto, card), card)


def _training(proto: onnx.ModelProto, card: Card | None) -> Iterator[str]:
    try:
        model = import_model(proto)
    except (ValueError, NotImplementedError) as error:
        yield f"\nTraining would stop: {error}"
        return
    try:
        output = card.scores if card else None
        names = resolve(model, "squared_error", output, None, None).trainable
        verdict = "Nothing would stop training."
    except (ValueError, NotImplementedError) as error:
        names, verdict = _candidates(model), f"Training would stop: {error}"
    arrays = {name: model.weights[name] for name in names}
    total = counted(sum(array.size for array in arrays.values()), "value")
    rows = [[name, str(array.dtype), _shape(array.shape)] for name, array in arrays.items()]
    yield from _section(f"Trainable parameters ({total})", rows)
    yield f"\n{verdict}"


def _candidates(model: Model) -> list[str]:
    reached = {name for output in model.outputs for name in learnable_weights(model, output)}
    return [name for name, weight in model.weights.items() if name in reached and weight.ndim]


def _port(port: onnx.ValueInfoProto) -> list[str]:
    kind, tensor = port.type.WhichOneof("value") or "unknown", port.type.tensor_type
    if not tensor.elem_type:
        return [port.name, kind.removesuffix("_type"), ""]
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    dims = [dim.dim_value or dim.dim_param or "any" for dim in tensor.shape.dim]
    shape = _shape(dims) if tensor.HasField("shape") else "any shape"
    return [port.name, "string" if dtype.kind == "O" else str(dtype), shape]


def _source(card: Card | None, name: str) -> str:
    if card is None or not (columns := card.inputs.get(name)):
        return ""
    return card.types[name] if columns == [name] else f"from {some_of(columns)}"


def _shape(dims: Sequence[object]) -> str:
    return f"[{', '.join(map(str, dims))}]"


def _section(title: str, rows: list[list[str]]) -> Iterator[str]:
    yield f"\n{title}"
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
