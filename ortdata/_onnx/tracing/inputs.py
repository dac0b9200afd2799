"""A model's inputs as tensors of a graph, for questions that no batch is at hand for."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ortdata._autodiff import Mode
from ortdata._ir import Graph, Kind, Tensor, operator_of, origins
from ortdata._onnx.model import Model, attribute, axis_labels, input_at, standard_op
from ortdata._onnx.tracing.replay import trace

_BATCH_LABEL = re.compile(r".*batch.*|b|bs|n|rows", re.IGNORECASE)


def graph_inputs(model: Model, shapes: Mapping[str, Sequence[int | str]]) -> dict[str, Tensor]:
    """Inputs of these shapes, and the parameters, on whose values no answer may then rest."""
    graph = Graph()
    given = {name: graph.input(name, model.inputs[name].dtype, shapes[name]) for name in shapes}
    for name in filter(model.is_parameter, model.weights):
        given[name] = graph.input(name, model.weights[name].dtype, model.weights[name].shape)
    return given


def batch_axes(model: Model) -> dict[str, int | None]:
    """Each input's axis of rows, or None for an input that is the same for all rows."""
    labels, time_major = axis_labels(model), _time_major(model)
    has_free_rows = any(port.shape and port.shape[0] is None for port in model.inputs.values())

    def axis(name: str, shape: tuple[int | None, ...] | None) -> int | None:
        if shape is None:
            return 0
        if name in time_major:
            return 1
        named = [place for place, label in enumerate(labels[name]) if _BATCH_LABEL.fullmatch(label)]
        # "N" and "B" say so only where nothing else does: (B, N, D) and (M, N) are common too.
        if named and (named[0] == 0 or "batch" in labels[name][named[0]].lower()):
            return named[0]
        if shape and (shape[0] is None or not has_free_rows):
            return 0
        return (
            shape.index(None) if None in shape else 0 if shape[:1] == (model.fixed_rows,) else None
        )

    return {name: axis(name, port.shape) for name, port in model.inputs.items()}


def _time_major(model: Model) -> set[str]:
    """The inputs whose second axis becomes the rows of a recurrent layer or a Scan."""
    values: list[str] = []
    for node in model.nodes if model.skeleton.producer_name != "ortdata" else ():
        if operator_of(node).kind is Kind.RECURRENT and not attribute(node, "layout"):
            values += filter(None, (input_at(node, index) for index in (0, 5, 6)))
        # The Scan of opset 8, whose first input is left out, has its rows first.
        elif standard_op(node) == "Scan" and node.input[0]:
            is_plain = not any(attribute(node, "scan_input_axes") or ())
            values += node.input[-attribute(node, "num_scan_inputs") :] if is_plain else []
    ports = {name: port for name, port in model.inputs.items() if port.shape is not None}
    found: set[str] = set()
    if values and len(ports) == len(model.inputs):
        given = graph_inputs(model, {name: port.dims(name) for name, port in ports.items()})
        # Some models can be traced only on exact shapes.
        with suppress(ValueError):
            for x in trace(model, values, given, Mode()):
                found |= (
                    {y.name for y, at in origins(x, 1).items() if at == 1} if x.rank > 1 else set()
                )
    return found
