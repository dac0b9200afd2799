"""Reads a user's model into the form that is traced, one pass after another."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from ortdata._folders import ADAPTER, Folder, names_folder
from ortdata._ir import Kind, operator_of
from ortdata._onnx.importer.batch_axis import with_free_batch, without_repeated_parameters
from ortdata._onnx.importer.same_padding import make_pads_explicit
from ortdata._onnx.importer.validation import validate
from ortdata._onnx.model import (
    Model,
    ModelSource,
    Notes,
    Port,
    adapt_nodes,
    all_nodes,
    at_opset,
    copy_of,
    difference_from_file,
    inline_functions,
    is_zip_map,
    opset_of,
    pop_notes,
    read,
    read_coefficients,
    run_file,
    standard_op,
    widen_nodes,
    widened,
)
from ortdata._onnx.parameters import find_parameters
from ortdata._runtime import RUNTIME_ERRORS, read_adapter

_MADE_UP_LENGTH = 32


def import_model(source: ModelSource) -> Model:
    """A model that ortdata stored keeps the parameters and the shapes that it had then."""
    skeleton, weights, files = read(source)
    stored, folder = pop_notes(skeleton), Folder.pop(skeleton)
    folder = folder or _open_folder(source, files, skeleton, weights)
    _use_short_domain(skeleton)
    inline_functions(skeleton)
    validate(skeleton)
    make_pads_explicit(skeleton, weights, must=stored is None)
    file, in_file = copy_of(skeleton), dict(weights)
    notes = stored or find_parameters(skeleton, weights)
    in_file, weights = _widened(in_file, weights)
    # A message frees its memory only as a whole.
    skeleton = onnx.load_from_string(skeleton.SerializeToString())
    model = _traced_form(skeleton, weights, notes)
    if stored:
        return replace(model, files=files, folder=folder)
    original = replace(model, skeleton=file, nodes=[], weights=in_file)
    reimport = partial(_traced_form, notes=notes)
    freed = with_free_batch(model, reimport)
    is_freed = freed is not None and _runs_like(freed, original)
    model = freed if freed and is_freed else without_repeated_parameters(model, reimport)
    is_ours = file.producer_name == "ortdata"
    is_kept = model.skeleton == file and (is_ours or all(map(_is_traced_as_it_is, file.graph.node)))
    return replace(model, files=files, folder=folder, original=None if is_kept else original)


def _open_folder(
    source: ModelSource,
    files: tuple[Path, ...],
    skeleton: onnx.ModelProto,
    weights: dict[str, np.ndarray],
) -> Folder:
    """The file's folder. If its tuning is in a switchable adapter, this switches that on."""
    if not files:
        return Folder()
    folder = Folder.around(files[0], is_named=names_folder(source))
    if folder.has_adapter:
        weights |= read_adapter(files[0].with_name(ADAPTER))
        for stub in skeleton.graph.initializer:
            stub.dims[:] = weights[stub.name].shape
    return replace(folder, has_external_data=len(files) > 1)


def _widened(*sets: dict[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    """An array that several sets hold is widened once."""
    arrays = {id(x): x for weights in sets for x in weights.values()}
    wide = {key: widened(x) for key, x in arrays.items()}
    return [{name: wide[id(x)] for name, x in weights.items()} for weights in sets]


def _runs_like(freed: Model, file: Model) -> bool:
    """On made-up rows, since the model may be exported before it has seen a batch."""
    random, rows = np.random.default_rng(0), 2 if file.fixed_rows == 3 else 3
    feeds = {}
    for name, port in freed.inputs.items():
        shape = [rows, *(length or _MADE_UP_LENGTH for length in (port.shape or ())[1:])]
        values = random.uniform(0, 2, shape)
        feeds[name] = (values if port.dtype.kind == "f" else values >= 1).astype(port.dtype)
    outputs = [name for name, port in freed.outputs.items() if port.dtype.kind == "f"]
    try:
        (found,) = run_file(freed, outputs, feeds, rows)
    except RUNTIME_ERRORS:
        # No shape is right, so this tells whether the file itself runs.
        found = dict.fromkeys(outputs, np.zeros(()))
    return difference_from_file(file, feeds, rows, found) is None


def _is_traced_as_it_is(node: onnx.NodeProto) -> bool:
    """Whether no rule decomposes the node, and no loss takes it for a link to remove."""
    row = operator_of(node)
    is_simple = row.kind in Kind.ELEMENTWISE | Kind.MOVEMENT | Kind.SHAPE | Kind.GENERATOR
    return (is_simple and row.bounds != (0, 1)) or standard_op(node) in ("Gemm", "MatMul")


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
