"""Reads a user's model into the form that is traced, one pass after another."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from ortdata._onnx.importer.batch_axis import free_batch_axis
from ortdata._onnx.importer.same_padding import spell_out_padding
from ortdata._onnx.importer.validation import validate
from ortdata._onnx.model import (
    Model,
    ModelSource,
    Notes,
    Port,
    adapt_nodes,
    all_nodes,
    at_opset,
    inline_functions,
    is_zip_map,
    opset_of,
    pop_notes,
    read,
    read_coefficients,
    widen_nodes,
    widened,
)
from ortdata._onnx.parameters import find_parameters


def import_model(source: ModelSource) -> Model:
    """A model that ortdata stored keeps the parameters and the shapes that it had then."""
    skeleton, weights, files = read(source)
    stored = pop_notes(skeleton)
    _use_short_domain(skeleton)
    inline_functions(skeleton)
    validate(skeleton)
    spell_out_padding(skeleton, weights, must=stored is None)
    notes = stored or find_parameters(skeleton, weights)
    weights = {name: widened(weight) for name, weight in weights.items()}
    # A message frees its memory only as a whole.
    skeleton = onnx.load_from_string(skeleton.SerializeToString())
    model = _traced_form(skeleton, weights, notes)
    if stored:
        return replace(model, files=files)
    model = free_batch_axis(model, partial(_traced_form, notes=notes))
    return replace(model, files=files)


def _use_short_domain(model: onnx.ModelProto) -> None:
    for scope, nodes in [(model, model.graph.node), *((f, f.node) for f in model.functions)]:
        for each in [*scope.opset_import, *all_nodes(nodes)]:
            if each.domain == "ai.onnx":
                each.domain = ""


def _traced_form(skeleton: onnx.ModelProto, arrays: dict[str, np.ndarray], notes: Notes) -> Model:
    graph = skeleton.graph
    weights = {stub.name: arrays[stub.name] for stub in graph.initializer}
    weights |= read_coefficients(graph, notes.mirrored)
    nodes = at_opset(graph.node, opset_of(skeleton), weights)
    widen_nodes(nodes)
    adapt_nodes(nodes, graph)
    inputs = {port.name: Port.of(port) for port in graph.input if port.name not in weights}
    zipped = {node.output[0] for node in graph.node if is_zip_map(node)}
    probabilities = Port(np.dtype(np.float32), (None, None))
    outputs = {x.name: probabilities if x.name in zipped else Port.of(x) for x in graph.output}
    return Model(skeleton, nodes, inputs, outputs, weights, **notes.roles)
