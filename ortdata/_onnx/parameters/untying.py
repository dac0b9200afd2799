"""Gives each layer its own copy of an array that an exporter shared because it was equal."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import onnx

from ortdata._ir import Kind, is_float, operator_of
from ortdata._onnx.model import (
    add_weight,
    all_nodes,
    names_defined,
    readers_of,
    replace_all,
    standard_op,
    unused_name,
    writers_of,
)
from ortdata._onnx.parameters import records
from ortdata._onnx.parameters.modules import ModulePath, Modules
from ortdata._onnx.parameters.names import is_made_up, role_at
from ortdata._onnx.parameters.records import leaf
from ortdata._onnx.parameters.roles import varying_names
from ortdata._onnx.parameters.values import is_fresh

_Read = tuple[onnx.NodeProto, int]


class _Owner(NamedTuple):
    """Reads with equal owners share an array."""

    # The parameters that it holds, where torch.export records that. A constant holds none.
    parameters: frozenset[str] | None
    place: Hashable = None


_NOBODY = _Owner(frozenset())


def untie(model: onnx.ModelProto, weights: dict[str, np.ndarray]) -> dict[str, str]:
    """Gives the name of each copy, with that of the array that it was made from."""
    graph = model.graph
    copies = _replace_aliases(model, weights)
    # TorchScript leaves an alias for each array that it merges, so other sharing is the user's.
    is_intact = copies or records.is_as_torchscript_wrote(model)
    is_torch = model.producer_name == "pytorch"
    if is_intact and is_torch and any(map(records.is_torchscript_node, graph.node)):
        return copies
    reads = readers_of(graph.node)
    shared = [name for name, found in reads.items() if len(found) > 1 and name in weights]
    owners, taken, edits = _Owners(graph, weights), names_defined(graph), []
    for name in (name for name in shared if is_float(weights[name].dtype)):
        groups = owners.grouped(name, reads[name])
        for owner, group in groups.items():
            # The name of a parameter promises its layout, which a folded matrix may not have.
            is_whole = name in owners.parameters or weights[name].ndim < 2
            is_named = is_whole and owner.place is None and len(owner.parameters or ()) == 1
            copy = unused_name(min(owner.parameters or ()) if is_named else name, taken)
            taken.add(copy)
            edits.append((name, copy, owner, group))
    for name, copy, owner, group in edits:
        add_weight(graph, weights, copy, weights[name])
        copies[copy] = name
        if owner.parameters is not None and copy not in owner.parameters:
            element, shape = graph.initializer[-1].data_type, weights[name].shape
            graph.value_info.append(onnx.helper.make_tensor_value_info(copy, element, shape))
            records.record_origin(graph.value_info[-1], owner.parameters)
        for node, index in group:
            node.input[index] = copy
    return copies


def _replace_aliases(model: onnx.ModelProto, weights: dict[str, np.ndarray]) -> dict[str, str]:
    """TorchScript keeps a merged array's name, as an Identity of the one that it kept.

    It does the same to each folded use of one parameter, and `retie` joins those again.
    """
    graph, copies = model.graph, {}
    aliases = [n for n in graph.node if standard_op(n) == "Identity" and n.input[0] in weights]
    readers = readers_of(all_nodes(graph.node) if aliases else ())
    outputs = {port.name for port in graph.output}
    for alias in aliases:
        source, name = alias.input[0], alias.output[0]
        is_merged = weights[source].ndim > 0 and is_fresh(weights[source])
        is_merged &= len(readers[source]) > 1
        if model.producer_name == "pytorch" and re.fullmatch(r"Identity_\d+", alias.name):
            is_folded = records.FOLDED_BY_TORCHSCRIPT.fullmatch(name)
            is_merged |= not is_folded or any(n.name.startswith("/") for n, _ in readers[name])
        is_merged |= any(index in operator_of(n).statistics for n, index in readers[name])
        if is_merged and name not in outputs and is_float(weights[source].dtype):
            add_weight(graph, weights, name, weights[source])
            copies[name] = source
    if copies:
        replace_all(graph.node, [n for n in graph.node if copies.keys().isdisjoint(n.output)])
    return copies


class _Owners:
    """Says whose an array is at each node that reads it."""

    def __init__(self, graph: onnx.GraphProto, weights: Mapping[str, np.ndarray]) -> None:
        self._graph, self._weights = graph, weights
        self._inputs, self._origins = records.torch_inputs(graph), records.torch_origins(graph)
        self.parameters = {name for kind, name in self._inputs.values() if kind == "PARAMETER"}
        # Not a method, whose cycle would keep the weights until a collection.
        self._sources = partial(_sources, self._inputs, weights)
        self._modules = Modules(graph, weights, self._sources)

    def grouped(self, name: str, reads: list[_Read]) -> dict[_Owner, list[_Read]]:
        """The reads that need a copy, by owner. The others keep the array."""
        groups: dict[_Owner, list[_Read]] = defaultdict(list)
        own, first = _Owner(self._origins.get(name)), reads[0][0]
        for node, index in reads:
            owner = self._by_call(node, index, own)
            if not owner and own.parameters:
                owner = self._by_module(node, index, own.parameters, first)
            elif not owner and own != _NOBODY:
                owner = self._by_layer(node, index)
            groups[owner or own].append((node, index))
        owned = [each for each in groups if each.parameters == own.parameters]
        del groups[own if own in groups else next(iter(owned or groups))]
        return groups

    def _by_call(self, node: onnx.NodeProto, index: int, own: _Owner) -> _Owner | None:
        """By the call that torch.export records for the node."""
        call, row = records.torch_call(node), operator_of(node)
        # A GroupNorm's own weights are applied after this node.
        if node.op_type == "InstanceNormalization" and "group_norm" in call.target:
            return _NOBODY
        if sources := self._sources(node, index):
            if index in row.statistics:
                return _Owner(frozenset(), sources)
            return own if sources & (own.parameters or set()) else _Owner(sources & self.parameters)
        # Any other argument that is not data may be what this input was folded from.
        others = [each for each in call.arguments if each not in self._inputs]
        data = sum(name in self._varying for name in node.input)
        is_plain = len(others) <= data or self._varying.issuperset(others)
        is_unclaimed = row.parameters or others == call.arguments
        return _NOBODY if call.target and is_plain and is_unclaimed else None

    def _by_module(
        self, node: onnx.NodeProto, index: int, like: frozenset[str], first: onnx.NodeProto
    ) -> _Owner | None:
        """For an input that the dynamo exporter folded from a parameter, as it did those `like`."""
        name, path = node.input[index], self._modules.path(node)
        found = self._folded_in(path, like) if node.metadata_props else like
        if not is_fresh(self._weights[name]):
            is_shared = self._modules.share(self._modules.path(first), path)
            return None if is_shared else _Owner(found or like)
        # The slices of one new bias are equal too, so each stays with its own layer.
        is_whole = set(map(leaf, found)) <= {leaf(name)}
        return _Owner(found, None if is_whole else (path, index, *self._other_weights(node)))

    def _by_layer(self, node: onnx.NodeProto, index: int) -> _Owner | None:
        """Where nothing is recorded, only the biases and scales of new layers are told apart."""
        name, row = node.input[index], operator_of(node)
        is_slot = index in (*row.parameters, *row.statistics)
        is_slot |= node.op_type in ("Add", "Concat", "Mul")
        in_module = node.name.startswith("/")
        is_literal = not self._weights[name].ndim and (is_made_up(name) or not in_module)
        if not is_slot or is_literal or not is_fresh(self._weights[name]):
            return None
        if row.kind is Kind.CONCATENATION:
            # Fresh tokens stand side by side. One token may well be put before several inputs.
            return _Owner(None, node.input[:index].count(name))
        if self._varying.isdisjoint(node.input):
            return None
        layer = self._modules.path(node) if in_module else self._other_weights(node) or node.output
        return _Owner(None, (node.op_type, index, *layer))

    def _folded_in(self, path: ModulePath, like: frozenset[str]) -> frozenset[str]:
        """What an input may have been computed from, in the nearest module that has any such."""
        for end in range(len(path), -1, -1):
            module = ".".join(path[:end])
            if held := self._unread[module] | {n for n in like if n.rpartition(".")[0] == module}:
                return frozenset({n for n in held if leaf(n) in map(leaf, like)} or held)
        return frozenset()

    def _other_weights(self, node: onnx.NodeProto) -> list[str]:
        """The weights that are not fresh, of the node or of the matmul that it adds to."""
        before = [self._writers[name] for name in node.input if name in self._writers]
        layer = [node, *(n for n in before if (node.op_type, n.op_type) == ("Add", "MatMul"))]
        names = [name for each in layer for name in each.input if name in self._weights]
        return [name for name in names if not is_fresh(self._weights[name])]

    @cached_property
    def _unread(self) -> dict[str, set[str]]:
        """By module, the parameters that no recorded call reads as they are."""
        calls = (records.torch_call(node).arguments for node in self._graph.node)
        read = {self._inputs[each].name for call in calls for each in call if each in self._inputs}
        found = defaultdict(set)
        for name in self.parameters - read:
            found[name.rpartition(".")[0]].add(name)
        return found

    @cached_property
    def _varying(self) -> set[str]:
        return varying_names(self._graph, self._weights)

    @cached_property
    def _writers(self) -> dict[str, onnx.NodeProto]:
        return writers_of(self._graph.node)


def _sources(
    inputs: Mapping[str, records.TorchInput],
    weights: Mapping[str, np.ndarray],
    node: onnx.NodeProto,
    index: int,
) -> frozenset[str]:
    """The parameters or buffers, among those of the node's call, that this input stands for."""
    arguments, role = records.torch_call(node).arguments, role_at(node, index)
    sources = [inputs[each].name for each in arguments if each in inputs]
    if fitting := frozenset(name for name in sources if role and role in leaf(name)):
        return fitting
    places = [at for at, x in enumerate(node.input) if x in weights and is_float(weights[x].dtype)]
    has_other_role = role and any(name.endswith(("weight", "bias")) for name in sources)
    is_in_order = len(places) == len(sources) and not (has_other_role and len(arguments) > 2)
    return frozenset([sources[places.index(index)]] if is_in_order and index in places else ())
