"""The nodes that add a low-rank update to a site, in the traced model or in a file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from ortdata._onnx.model import NodeWriter, copy_of, replace_all, subgraphs
from ortdata._passes.adapters.exposing import exposed
from ortdata._passes.adapters.sites import Site

Nodes = list[onnx.NodeProto]
_UNADAPTED = ":lora:base"


@dataclass(frozen=True)
class Branch:
    """``delta = down @ up``, of shapes (inputs, rank) and (rank, outputs), for one weight."""

    sites: list[Site]
    down: str
    up: str
    dtype: np.dtype
    dropout: float = 0.0

    @property
    def adapted_weight(self) -> str:
        return f"{self.up}:weight"


def is_beside(sites: list[Site]) -> bool:
    """Whether the data can go through the two factors, so that `delta` is never computed."""
    return all(site.x and site.transposed == sites[0].transposed for site in sites)


def with_branches(nodes: Iterable[onnx.NodeProto], branches: Iterable[Branch], opset: int) -> Nodes:
    """Copies of the nodes, with each branch added. The factors must exist before all of them."""
    first: Nodes = []
    after: dict[str, Nodes] = {}
    replaced = {}
    for branch in branches:
        if is_beside(branch.sites):
            after |= {str(site.y): _beside(branch, site) for site in branch.sites}
        else:
            first += _on_weight(branch)
            replaced[branch.sites[0].weight] = branch.adapted_weight
    parts = (part for node in nodes for part in _exposing(node, after, opset))
    return first + _edited(parts, after, replaced)


def _exposing(node: onnx.NodeProto, matmuls: Mapping[str, Nodes], opset: int) -> Nodes:
    """The node is taken apart only if it hides one of these matmuls."""
    parts = exposed(node, opset)
    return parts if any(name in matmuls for part in parts for name in part.output) else [node]


def _edited(
    nodes: Iterable[onnx.NodeProto], after: Mapping[str, Nodes], replaced: Mapping[str, str]
) -> Nodes:
    result = []
    for node in map(copy_of, nodes):
        result.append(node)
        node.input[:] = [replaced.get(name, name) for name in node.input]
        for inner in subgraphs(node):
            replace_all(inner.node, _edited(inner.node, after, replaced))
        for index, name in enumerate(node.output):
            if name in after:
                node.output[index] += _UNADAPTED
                result += after[name]
    return result


def _beside(branch: Branch, site: Site) -> Nodes:
    new, x, y = NodeWriter(f"{site.y}:lora:"), str(site.x), str(site.y)
    if branch.dropout:
        x = new.add("Dropout", x, new.constant(branch.dropout, "float32"), new.constant(1, bool))
    low = new.add("MatMul", x, branch.down)
    if site.gain != 1:
        low = new.add("Mul", low, new.constant(site.gain, branch.dtype))
    new.add("Add", y + _UNADAPTED, new.add("MatMul", low, branch.up), output=y)
    return new.nodes


def _on_weight(branch: Branch) -> Nodes:
    site, new = branch.sites[0], NodeWriter(f"{branch.adapted_weight}:")
    delta = new.add("MatMul", branch.down, branch.up)
    delta = new.add("Transpose", delta) if site.transposed else delta
    new.add("Add", site.weight, delta, output=branch.adapted_weight)
    return new.nodes
