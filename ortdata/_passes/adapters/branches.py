"""The nodes that add a low-rank update to a site, in the traced model or in a file."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from ortdata._onnx.model import constant_node, copy_of, replace_all, subgraphs
from ortdata._passes.adapters.exposing import exposed
from ortdata._passes.adapters.sites import Site

Nodes = list[onnx.NodeProto]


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
    after: dict[str, Callable[[str], Nodes]] = {}
    replaced = {}
    for branch in branches:
        if is_beside(branch.sites):
            after |= {str(site.y): _beside(branch, site) for site in branch.sites}
        else:
            first += _on_weight(branch)
            replaced[branch.sites[0].weight] = branch.adapted_weight
    parts = (part for node in nodes for part in _exposing(node, after, opset))
    return first + _edited(parts, after, replaced)


def _exposing(node: onnx.NodeProto, matmuls: Container[str], opset: int) -> Nodes:
    """The node is taken apart only if it hides one of these matmuls."""
    parts = exposed(node, opset)
    return parts if any(name in matmuls for part in parts for name in part.output) else [node]


def _edited(
    nodes: Iterable[onnx.NodeProto],
    after: Mapping[str, Callable[[str], Nodes]],
    replaced: Mapping[str, str],
) -> Nodes:
    result = []
    for node in map(copy_of, nodes):
        result.append(node)
        node.input[:] = [replaced.get(name, name) for name in node.input]
        for inner in subgraphs(node):
            replace_all(inner.node, _edited(inner.node, after, replaced))
        for index, name in enumerate(node.output):
            if name in after:
                node.output[index] = f"{name}:lora:base"
                result += after[name](node.output[index])
    return result


def _beside(branch: Branch, site: Site) -> Callable[[str], Nodes]:
    nodes: Nodes = []

    def add(op: str, *inputs: str | np.ndarray) -> str:
        names = []
        for each in inputs:
            names.append(each if isinstance(each, str) else f"{site.y}:lora:{len(nodes)}")
            if not isinstance(each, str):
                nodes.append(constant_node(names[-1], each))
        nodes.append(_node(op, names, f"{site.y}:lora:{len(nodes)}"))
        return nodes[-1].output[0]

    x = str(site.x)
    if branch.dropout:
        x = add("Dropout", x, np.array(branch.dropout, np.float32), np.array(True))
    low = add("MatMul", x, branch.down)
    if site.gain != 1:
        low = add("Mul", low, np.array(site.gain, branch.dtype))
    change = add("MatMul", low, branch.up)
    return lambda base: [*nodes, _node("Add", [base, change], str(site.y))]


def _on_weight(branch: Branch) -> Nodes:
    site, result = branch.sites[0], branch.adapted_weight
    nodes = [_node("MatMul", [branch.down, branch.up], f"{result}:delta")]
    if site.transposed:
        nodes.append(_node("Transpose", nodes[0].output, f"{result}:transposed"))
    return [*nodes, _node("Add", [site.weight, nodes[-1].output[0]], result)]


def _node(op: str, inputs: Iterable[str], output: str) -> onnx.NodeProto:
    return helper.make_node(op, list(inputs), [output], output)
