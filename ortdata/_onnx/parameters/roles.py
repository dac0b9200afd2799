"""The role of each stored array, as the place where it meets the data shows."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import onnx

from ortdata._ir import Kind, is_float, operator_of
from ortdata._onnx.model import constant_value, flattened, names_read, standard_op, writers_of
from ortdata._onnx.parameters.values import is_filled, is_per_feature


class Role(IntEnum):
    """An array that is used in several ways has the last of its roles."""

    # No gradient reaches it, as with a quantizer's scale.
    SETTING = 0
    NONE = 1
    STATISTIC = 2
    # The scale or bias of a normalisation that is decomposed into arithmetic.
    AFFINE = 3
    # A layer's bias, or any parameter of a normalisation, an activation or a recurrent layer.
    BIAS = 4
    # That of a matmul, a convolution or an embedding.
    WEIGHT = 5


class Use(NamedTuple):
    role: Role
    node: onnx.NodeProto


def varying_names(graph: onnx.GraphProto, weights: Mapping[str, np.ndarray]) -> set[str]:
    """The values that depend on what the inputs hold, and not only on their shapes."""
    return _depending({port.name for port in graph.input if port.name not in weights}, graph.node)


def _depending(inputs: set[str], nodes: Iterable[onnx.NodeProto]) -> set[str]:
    varying = set(inputs)
    for node in nodes:
        if operator_of(node).kind is not Kind.SHAPE and not varying.isdisjoint(names_read(node)):
            varying.update(node.output)
    return varying - {""}


def is_arithmetic(node: onnx.NodeProto) -> bool:
    return standard_op(node) in ("Add", "Div", "Mul", "Sub")


def is_view(node: onnx.NodeProto) -> bool:
    """Whether the node gives its first input in another layout or type."""
    return operator_of(node).converts or operator_of(node).kind in Kind.VIEW


class Dataflow:
    """Follows a graph's data, through the bodies of If, Loop and Scan too.

    Attributes
    ----------
    arrays : dict
        The float initializers, and the float Constant nodes of the main graph.
    nodes : list
        Those that read data.
    uses : dict
        For each array that reaches one of those, the use that says most of it.
    """

    def __init__(self, graph: onnx.GraphProto, weights: Mapping[str, np.ndarray]) -> None:
        held = (node for node in graph.node if standard_op(node) == "Constant")
        arrays = {**weights, **{node.output[0]: constant_value(node) for node in held}}
        self.arrays = {name: x for name, x in arrays.items() if is_float(x.dtype)}
        self.inputs = [port for port in graph.input if port.name not in weights]
        nodes = list(flattened(graph.node))
        self.varying = _depending({port.name for port in self.inputs}, nodes)
        self.nodes: list[onnx.NodeProto] = []
        self.uses: dict[str, Use] = {}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self._writers = writers_of(nodes)
        # For each value that is not data, its arrays, and the last role that each can still have.
        self._sources = {name: {name: Role.WEIGHT} for name in self.arrays}
        # What has been divided by a spread, and has not yet had a bias added.
        self._normalised: set[str] = set()
        for node in nodes:
            if self.varying.isdisjoint(node.output):
                self._pass_sources_on(node)
            else:
                self._meet(node)

    def data(self, node: onnx.NodeProto) -> list[str]:
        return [name for name in node.input if name in self.varying]

    def operands(self, node: onnx.NodeProto) -> list[str]:
        """The arrays of rank 1 or more behind a node's other inputs."""
        found = (name for each in node.input for name in self._sources.get(each, ()))
        return [name for name in found if self.arrays[name].ndim]

    def source_of(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        """The node that computed this one's data, whatever changed its layout or type since."""
        before = self._writers.get(next(iter(self.data(node)), ""))
        while before is not None and is_view(before):
            before = self._writers.get(before.input[0])
        return before

    def _pass_sources_on(self, node: onnx.NodeProto) -> None:
        row = operator_of(node)
        moves = row.converts or row.kind in Kind.MOVEMENT
        most = Role.WEIGHT if moves else Role.AFFINE if is_arithmetic(node) else Role.NONE
        read = node.input[: 1 if moves and row.kind is not Kind.CONCATENATION else None]
        found = {
            x: min(role, most) for name in read for x, role in self._sources.get(name, {}).items()
        }
        if found and row.kind is not Kind.SHAPE:
            self._sources |= dict.fromkeys(node.output, found)

    def _meet(self, node: onnx.NodeProto) -> None:
        self.nodes.append(node)
        is_biased = False
        for index, name in enumerate(node.input):
            self.readers[name].append(node)
            for array, most in self._sources.get(name, {}).items():
                role = self._role(node, index, self.arrays[array])
                role = role if role <= most else Role.NONE
                is_biased |= role is Role.AFFINE and node.op_type != "Mul"
                if array not in self.uses or role > self.uses[array].role:
                    self.uses[array] = Use(role, node)
        if self._normalises(node) or (self._stays_normalised(node) and not is_biased):
            self._normalised.add(node.output[0])

    def _role(self, node: onnx.NodeProto, index: int, array: np.ndarray) -> Role:
        row, op = operator_of(node), standard_op(node)
        if index in row.statistics:
            return Role.STATISTIC
        if index in row.settings or (row.converts and index):
            return Role.SETTING
        if index in row.parameters:
            is_weight = row.kind in Kind.LINEAR | Kind.SELECTION and row.parameters[index] != "bias"
            return Role.WEIGHT if is_weight else Role.BIAS
        if is_arithmetic(node) and array.ndim and (is_per_feature(array) or is_filled(array)):
            before = self.source_of(node)
            if op == "Add" and before is not None and self._lacks_bias(before):
                return Role.BIAS
            if op != "Div" and array.size > 1 and not self._normalised.isdisjoint(node.input):
                return Role.AFFINE
        return Role.NONE

    def _lacks_bias(self, node: onnx.NodeProto) -> bool:
        is_linear = operator_of(node).kind in Kind.LINEAR and not any(node.input[2:])
        return is_linear and not self.varying.issuperset(node.input[:2])

    def _stays_normalised(self, node: onnx.NodeProto) -> bool:
        if self._normalised.isdisjoint(node.input):
            return False
        is_kept = is_view(node) or node.op_type in ("Clip", "Expand", "Max", "Reciprocal")
        return is_kept or is_arithmetic(node)

    def _normalises(self, node: onnx.NodeProto) -> bool:
        """Whether this is a normalisation with no bias of its own, or the root of a mean."""
        op = standard_op(node)
        if node.op_type.endswith("Normalization"):
            # Exporters write a group normalisation as this operator, with ones and zeros.
            return op == "InstanceNormalization" or not any(node.input[2:])
        if op not in ("Pow", "Sqrt"):
            return op == "ReduceL2"
        before = self.source_of(node)
        while before is not None and (is_arithmetic(before) or operator_of(before).picks):
            before = self.source_of(before)
        return before is not None and operator_of(before).kind in Kind.REDUCTION | Kind.POOLING
