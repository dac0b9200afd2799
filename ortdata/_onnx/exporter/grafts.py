"""Keeps track of a head on a folder's model, so that the saved folder has the base's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from ortdata._folders import Folder, Graft
from ortdata._onnx.model import (
    Model,
    copy_of,
    names_defined,
    names_read,
    rename_graph,
    replace_all,
    trim,
    unused_name,
    walk_back,
)

_LOGITS = "logits"


def finish_graft(
    model: onnx.ModelProto, base: Model, renamed: Mapping[str, str], *, has_weights: bool
) -> None:
    """Remove what a model with a new head does not need, and attach the base's folder to it.

    A head with no weights will be left out of the saved folder, so there the base stays whole,
    unless it would then ask for inputs that the head has no use for.
    """
    folder, graph = base.folder, model.graph
    if folder.files:
        outputs = onnx.GraphProto(output=base.skeleton.graph.output).SerializeToString()
        graft = folder.graft or Graft(outputs, dict(renamed), has_weights)
        has_weights = has_weights or graft.has_weights
        replace(folder, graft=replace(graft, has_weights=has_weights)).attach(model)
    needed = walk_back(graph.node, [graph.output[0].name], names_read)[1]
    if has_weights or not folder.files or not needed.issuperset(base.inputs):
        trim(graph)


def with_base_outputs(model: Model, folder: Folder) -> Model:
    """The model with the outputs that it had in its folder, after that of a head with weights."""
    if (graft := folder.graft) is None:
        return model
    skeleton = copy_of(model.skeleton)
    graph, names = skeleton.graph, {now: was for was, now in graft.renamed.items()}
    head, defined = copy_of(graph.output[0]), names_defined(graph)
    ports = list(onnx.GraphProto.FromString(graft.outputs).output)
    kept = [copy_of(port) for port in ports if graft.renamed.get(port.name, port.name) in defined]
    for port in kept:
        port.name = graft.renamed.get(port.name, port.name)
    if graft.has_weights or not kept:
        taken = {names.get(name, name) for name in defined - {head.name}}
        names[head.name] = unused_name(_name_for(head, () if kept else ports), taken)
        kept.insert(0, head)
    replace_all(graph.output, kept)
    trim(graph)
    rename_graph(graph, lambda name: names.get(name, name))
    return replace(model, skeleton=skeleton)


def _name_for(head: onnx.ValueInfoProto, replaced: Sequence[onnx.ValueInfoProto]) -> str:
    """That of the old head's output, if the new one stands in for it."""
    ranks = {len(port.type.tensor_type.shape.dim) for port in (head, *replaced)}
    return replaced[0].name if len(replaced) == len(ranks) == 1 else _LOGITS
