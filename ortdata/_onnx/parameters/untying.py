"""Gives each layer its own copy of a weight that an exporter shared because it was equal.

Only weights filled with one value, as fresh biases and scales are, can be equal by chance.
Others that are shared are taken to be tied on purpose.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator

import numpy as np
import onnx

from ortdata._ir import is_float
from ortdata._onnx.model import (
    add_weight,
    copy_of,
    names_defined,
    names_read,
    replace_all,
    standard_op,
    unused_name,
)
from ortdata._onnx.parameters.retying import FOLDED_BY_TORCHSCRIPT
from ortdata._onnx.parameters.roles import (
    STATISTIC_INPUTS,
    WEIGHT_INPUTS,
    is_filled,
    is_fresh,
    properties,
    torch_inputs,
    torch_layer,
    varying_names,
)

_Use = tuple[onnx.NodeProto, int]
_SLOTS: dict[str, Container[int]] = {
    **WEIGHT_INPUTS,
    "Add": (0, 1),
    "Mul": (0, 1),
    "Concat": range(2**31),
    "BatchNormalization": (1, 2, *STATISTIC_INPUTS),
}
# The owner of the ones and zeros that an exporter gives to a normalisation with no weights.
_NOBODY = object()
_TORCH_CALL = "pkg.torch.onnx.fx_node"


def untie(graph: onnx.GraphProto, weights: dict[str, np.ndarray]) -> set[str]:
    """Gives the names of the copies that belong to no layer, and so are constants."""
    _replace_identities(graph, weights)
    owners, taken = _Owners(graph, weights), names_defined(graph)
    constants = set()
    for name, uses in _uses_of_filled(graph, weights).items():
        groups: dict[Hashable, list[_Use]] = defaultdict(list)
        for use in uses:
            groups[owners.of(*use)].append(use)
        del groups[name if name in groups else next(iter(groups))]
        for owner, group in groups.items():
            copy = unused_name(owner if isinstance(owner, str) else name, taken)
            taken.add(copy)
            add_weight(graph, weights, copy, weights[name])
            if owner is _NOBODY:
                constants.add(copy)
            elif not isinstance(owner, str):
                _copy_description(graph, name, copy)
            for node, index in group:
                node.input[index] = copy
    return constants


def _may_be_merged(weight: np.ndarray) -> bool:
    return is_float(weight.dtype) and weight.ndim > 0 and is_filled(weight)


def _replace_identities(graph: onnx.GraphProto, weights: dict[str, np.ndarray]) -> None:
    """TorchScript's exporter keeps a merged weight's name, as an Identity of the one it kept."""
    readers = Counter(name for node in graph.node for name in names_read(node))
    norms = [node for node in graph.node if standard_op(node) == "BatchNormalization"]
    statistics = {node.input[index] for node in norms for index in STATISTIC_INPUTS}
    outputs = {port.name for port in graph.output}
    kept = []
    for node in graph.node:
        if standard_op(node) == "Identity" and node.input[0] in weights:
            source, name = node.input[0], node.output[0]
            is_apart = is_fresh(weights[source]) or not FOLDED_BY_TORCHSCRIPT.fullmatch(name)
            is_merged = readers[source] > 1 and _may_be_merged(weights[source]) and is_apart
            if name not in outputs and (is_merged or name in statistics):
                add_weight(graph, weights, name, weights[source])
                continue
        kept.append(node)
    if len(kept) < len(graph.node):
        replace_all(graph.node, kept)


def _uses_of_filled(
    graph: onnx.GraphProto, weights: dict[str, np.ndarray]
) -> dict[str, list[_Use]]:
    varying, uses = varying_names(graph, weights), defaultdict(list)
    for node in graph.node:
        if varying.intersection(node.input):
            for index, name in enumerate(node.input):
                if name in weights and index in _SLOTS.get(standard_op(node), ()):
                    uses[name].append((node, index))
    return {n: found for n, found in uses.items() if len(found) > 1 and _may_be_merged(weights[n])}


def _copy_description(graph: onnx.GraphProto, name: str, copy: str) -> None:
    for described in [copy_of(value) for value in graph.value_info if value.name == name]:
        described.name = copy
        graph.value_info.append(described)


class _Owners:
    """Recognises a layer that is applied more than once, whose weights stay shared."""

    def __init__(self, graph: onnx.GraphProto, weights: dict[str, np.ndarray]) -> None:
        self._weights = weights
        self._torch_inputs = torch_inputs(graph)
        self._writers = {name: node for node in graph.node for name in node.output}

    def of(self, node: onnx.NodeProto, index: int) -> Hashable:
        """The weight's own name if the file records it, else a key that its equals share."""
        if self._is_bare_normalisation(node, index):
            return _NOBODY
        if node.op_type == "Concat":
            # Fresh tokens stand side by side. One token may well be put before several inputs.
            return ("Concat", node.input[:index].count(node.input[index]))
        sources, name = list(self._torch_sources(node)), node.input[index]
        if len(sources) <= 1 and not is_fresh(self._weights[name]):
            return sources[0] if sources else name
        if sources:
            if len(sources) == len(node.input) - 1 and node.op_type not in ("Add", "Mul"):
                return sources[index - 1]
            if node.op_type == "Add" and sources[-1].endswith("bias"):
                return sources[-1]
            return (node.op_type, index, *sources)
        if node.name.startswith("/"):
            return (index, torch_layer(node))
        return (index, *(self._distinct_weights(node) or node.output))

    def _is_bare_normalisation(self, node: onnx.NodeProto, index: int) -> bool:
        call = properties(node).get(_TORCH_CALL)
        if not call or not node.op_type.endswith("Normalization") or index in STATISTIC_INPUTS:
            return False
        # A GroupNorm's own weights are applied after this node.
        is_helper = node.op_type == "InstanceNormalization" and "group_norm.default" in call
        return is_helper or not any(self._torch_sources(node))

    def _torch_sources(self, node: onnx.NodeProto) -> Iterator[str]:
        call = properties(node).get(_TORCH_CALL, "")
        for placeholder in re.findall(r"%(\w+)", call):
            if placeholder in self._torch_inputs:
                yield self._torch_inputs[placeholder].name

    def _distinct_weights(self, node: onnx.NodeProto) -> list[str]:
        """The layer's other weights: its own, or those of the product to which it adds."""
        before = [self._writers[name] for name in node.input if name in self._writers]
        layer = [
            node,
            *(each for each in before if (node.op_type, each.op_type) == ("Add", "MatMul")),
        ]
        names = [name for each in layer for name in each.input if name in self._weights]
        return [name for name in names if not is_fresh(self._weights[name])]
