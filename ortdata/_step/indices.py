"""The graph that computes, from a batch alone, the indices that the model will look up."""

from collections.abc import Sequence

from ortdata._autodiff import Mode
from ortdata._ir import Dim, Graph, Kind, Node, Tensor, computing, reads, unaliased
from ortdata._step.forward import batch_inputs, forward_all
from ortdata._step.graphs import Built, Recipe, state_inputs, unpacked_weights
from ortdata._step.signature import Signature

# What follows these is an activation, even where the weights are frozen.
_LAYERS = Kind.LINEAR | Kind.RECURRENT


def lookup_graph(recipe: Recipe, signature: Signature, outputs: Sequence[str]) -> Built:
    """For each node that takes such indices: those, and the least and the most that it allows.

    An output's name is a number, a space, and what the user knows the node as.
    """
    graph = Graph()
    batch = batch_inputs(graph, signature)
    weights = unpacked_weights(recipe.layout, state_inputs(graph, recipe.layout))
    values = forward_all(recipe.objective, outputs, batch, weights, Mode())
    sites = [
        (f"the {node.op} of {node.source}", found[0], graph.ints(found[1]), graph.ints(found[2]))
        for node in computing(values.values())
        if (found := _limits(node)) is not None and not _is_within(*found)
    ]
    known = set(batch.values())

    def is_known(x: Tensor) -> bool:
        return x in known or (x.node is None and x.value is not None)

    for node in computing(x for site in sites for x in site[1:]):
        is_layer = node.operator.kind in _LAYERS or node.op in ("Loop", "Scan")
        if not (is_layer or node.operator.is_random) and all(map(is_known, reads(node))):
            known.update(node.outputs)
    sites = [site for site in sites if all(is_known(unaliased(x)) for x in site[1:])]
    named = ((label, x) for label, *tensors in sites for x in tensors)
    return Built({f"{number} {label}": x for number, (label, x) in enumerate(named)})


def _limits(node: Node) -> tuple[Tensor, list[Dim], list[Dim]] | None:
    """The node's indices, and the bounds along their last axis."""
    if node.domain or not node.inputs or (shape := node.inputs[0].known_shape) is None:
        return None
    row = node.operator
    if row.lengths is not None and (lengths := node.input(row.lengths)) is not None:
        return lengths, [0], [shape[node["time_axis"] or 0]]
    if row.indices is None:
        return None
    if node["axis"] is not None:
        axes = [shape[node["axis"]]]
    elif isinstance(depth := node.inputs[1].shape[-1], int):
        axes = list(shape[node["batch_dims"] or 0 :][:depth])
    else:
        return None
    return node.inputs[1], [length * -1 for length in axes], [length - 1 for length in axes]


def _is_within(indices: Tensor, least: list[Dim], most: list[Dim]) -> bool:
    if indices.value is None or not indices.is_constant or not all(type(n) is int for n in most):
        return False
    return bool(((indices.value >= least) & (indices.value <= most)).all())
