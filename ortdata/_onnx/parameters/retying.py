"""Joins the copies that PyTorch's exporters make of a parameter that is used more than once.

They fold each use's Transpose or Slice into an initializer of its own. Trained apart, the copies
of a tied embedding, or of a layer that is applied twice, would become another model.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import islice

import numpy as np
import onnx
from onnx import helper

from ortdata._ir import is_float
from ortdata._onnx.model import constant_node, names_defined, replace_all, unused_name
from ortdata._onnx.parameters.modules import Modules
from ortdata._onnx.parameters.records import FOLDED_BY_TORCHSCRIPT, Origins, torch_origins
from ortdata._onnx.parameters.values import is_fresh

# Beside that of its own module, so that many equal layers take linear time.
_COMPARED = 4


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
    graph: onnx.GraphProto, weights: dict[str, np.ndarray], origins: Origins
) -> Iterator[onnx.NodeProto]:
    """For each copy, a node that computes it from the weight that is kept."""
    names = [name for name, x in weights.items() if is_float(x.dtype) and x.size]
    if not (folded := {name for name in names if _is_folded(name, origins)}):
        return
    readers = {x: node for node in graph.node if node.name.startswith("/") for x in node.input}
    modules = Modules(graph, weights, lambda n, at: None if n.input[at] in folded else n.input[at])
    alike: dict[Hashable, dict[Hashable, str]] = defaultdict(dict)
    for name in sorted(names, key=folded.__contains__):
        value, reader = weights[name], readers.get(name)
        kept = alike[origins.get(name), value.dtype, value.size, value.flat[0], value.flat[-1]]
        is_new = is_fresh(value)
        # The slices of one new bias are equal too, so such a copy must be at the very same node.
        place = (modules.path(reader), reader.name.rpartition("/")[2] * is_new) if reader else name
        others = [kept.get(place), *islice(kept.values(), 0 if is_new else _COMPARED)]
        for other in filter(None, others) if name in folded else ():
            if np.array_equal(value, weights[other]):
                paths = [modules.path(readers[x]) for x in (name, other) if x in readers]
                if name in origins or (len(paths) == 2 and modules.share(*paths)):
                    yield helper.make_node("Identity", [other], [name])
                    break
            elif value.ndim == 2 and np.array_equal(value, weights[other].T):
                yield helper.make_node("Transpose", [other], [name], perm=[1, 0])
                break
        else:
            kept.setdefault(place, name)


def _expansions(
    graph: onnx.GraphProto, weights: dict[str, np.ndarray], origins: Origins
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


def _is_folded(name: str, origins: Origins) -> bool:
    if name in origins:
        return bool(origins[name] - {name})
    return bool(FOLDED_BY_TORCHSCRIPT.fullmatch(name))
