"""Joins the copies that PyTorch's exporters make of a parameter that is used more than once.

They fold each use's Transpose or Slice into an initializer of its own. Trained apart, the copies
of a tied embedding, or of a layer that is applied twice, would become another model.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np
import onnx
from onnx import helper

from ortdata._ir import is_float
from ortdata._onnx.model import constant_node, names_defined, replace_all, unused_name
from ortdata._onnx.parameters.roles import is_fresh, torch_layer, torch_origins

FOLDED_BY_TORCHSCRIPT = re.compile(r"onnx::\w+|\d+")
_Origins = dict[str, frozenset[str]]


def retie(graph: onnx.GraphProto, weights: dict[str, np.ndarray]) -> None:
    origins = torch_origins(graph)
    for find in (_links, _expansions):
        if links := list(find(graph, weights, origins)):
            _replace_copies(graph, weights, links)


def _replace_copies(
    graph: onnx.GraphProto, weights: dict[str, np.ndarray], links: list[onnx.NodeProto]
) -> None:
    copies = {link.output[0] for link in links}.intersection(weights)
    for name in copies:
        del weights[name]
    for field in (graph.initializer, graph.input):
        replace_all(field, (each for each in field if each.name not in copies))
    for link in reversed(links):
        graph.node.insert(0, link)


def _links(
    graph: onnx.GraphProto, weights: dict[str, np.ndarray], origins: _Origins
) -> Iterator[onnx.NodeProto]:
    """For each copy, a node that computes it from the weight that is kept."""
    in_modules = [node for node in graph.node if node.name.startswith("/")]
    layers = {name: torch_layer(node) for node in in_modules for name in node.input}
    names = [n for n, x in weights.items() if is_float(x.dtype) and x.size and not is_fresh(x)]
    folded = {name for name in names if _is_folded(name, origins)}
    alike: dict[Hashable, list[str]] = defaultdict(list)
    for name in sorted(names, key=folded.__contains__):
        value = weights[name]
        kept = alike[origins.get(name), value.dtype, value.size, value.flat[0], value.flat[-1]]
        for other in kept if name in folded else ():
            # TorchScript records no origins, and a fresh encoder's layers are equal but not tied.
            is_same_layer = name in origins or layers.get(name, name) == layers.get(other)
            if np.array_equal(value, weights[other]):
                if is_same_layer:
                    yield helper.make_node("Identity", [other], [name])
                    break
            elif value.ndim == 2 and np.array_equal(value, weights[other].T):
                yield helper.make_node("Transpose", [other], [name], perm=[1, 0])
                break
        else:
            kept.append(name)


def _expansions(
    graph: onnx.GraphProto, weights: dict[str, np.ndarray], origins: _Origins
) -> Iterator[onnx.NodeProto]:
    """Likewise for a copy that is broadcast, as the bias is in an unrolled RNN's first step."""
    taken = names_defined(graph)
    for name, value in weights.items():
        for other in sorted(x for x in origins.get(name, ()) if x != name and x in weights):
            parameter = weights[other]
            fits = value.shape[value.ndim - parameter.ndim :] == parameter.shape
            if fits and not is_fresh(parameter) and (value == parameter).all():
                shape = unused_name(f"{name}.shape", taken)
                yield constant_node(shape, np.array(value.shape, np.int64))
                yield helper.make_node("Expand", [other, shape], [name])
                break


def _is_folded(name: str, origins: _Origins) -> bool:
    if name in origins:
        return bool(origins[name] - {name})
    return bool(FOLDED_BY_TORCHSCRIPT.fullmatch(name))
