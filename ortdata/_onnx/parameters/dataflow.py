"""Where a graph's stored arrays meet its data, which is most of what shows their roles."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import onnx

from ortdata._ir import is_float
from ortdata._onnx.model import constant_value, standard_op
from ortdata._onnx.parameters.roles import WEIGHT_INPUTS, varying_names

REARRANGE = frozenset({"Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
ARITHMETIC = frozenset({"Add", "Div", "Mul", "Sub"})
PRODUCTS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
_SLOTS = WEIGHT_INPUTS | {"Einsum": (0, 1, 2)}
# These read a shape, and none of the values.
_MEASURE = frozenset({"Shape", "Size"})


class Dataflow:
    """A main graph, with its float initializers and float Constant nodes as `arrays`."""

    def __init__(self, graph: onnx.GraphProto, weights: Mapping[str, np.ndarray]) -> None:
        self.varying = varying_names(graph, weights)
        self.inputs = [port for port in graph.input if port.name not in weights]
        self.nodes = [node for node in graph.node if self.varying.intersection(node.input)]
        self.writers = {name: node for node in graph.node for name in node.output}
        held = (node for node in graph.node if standard_op(node) == "Constant")
        arrays = {**weights, **{node.output[0]: constant_value(node) for node in held}}
        self.arrays = {name: x for name, x in arrays.items() if is_float(x.dtype)}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.readers[name].append(node)

    def origin(self, name: str) -> str:
        """The value of which this one is only another layout or type."""
        while name in self.writers and standard_op(self.writers[name]) in REARRANGE:
            name = self.writers[name].input[0]
        return name

    def operands(self, node: onnx.NodeProto, least: int = 2) -> list[str]:
        """The arrays of at `least` so many elements behind a node's inputs that are not data."""
        found = dict.fromkeys(name for name in node.input if name not in self.varying)
        pending = list(found)
        while pending:
            writer = self.writers.get(pending.pop())
            if writer is not None and standard_op(writer) not in _MEASURE:
                pending += [name for name in writer.input if name not in found]
                found |= dict.fromkeys(writer.input)
        arrays = ((name, self.arrays[name]) for name in found if name in self.arrays)
        return [name for name, x in arrays if x.ndim and x.size >= least]

    @cached_property
    def in_layers(self) -> set[str]:
        """The values that an operator takes as a layer's weight, and the biases of products."""
        return set(self._layer_inputs())

    @cached_property
    def in_norms(self) -> set[str]:
        """The scales and biases of normalisations that are spelt out in arithmetic."""
        found: set[str] = set()
        # What has been divided by a spread, and has not yet had a bias added.
        normalised: set[str] = set()
        for node in self.nodes:
            op, operands = standard_op(node), []
            if op in ARITHMETIC and normalised.intersection(node.input):
                operands = self.operands(node)
                shapes = {self.arrays[name].shape for name in found}
                found.update(n for n in operands if op == "Mul" or self._is_bias(n, shapes))
            passes_on = op in ARITHMETIC | REARRANGE | {"Clip", "Expand", "Max", "Reciprocal"}
            is_biased = op in ("Add", "Sub") and operands
            if self._normalises(node) or (
                passes_on and not is_biased and normalised.intersection(node.input)
            ):
                normalised.add(node.output[0])
        return found

    def _is_bias(self, name: str, shapes_of_scales: set[tuple[int, ...]]) -> bool:
        return is_per_feature(self.arrays[name]) or self.arrays[name].shape in shapes_of_scales

    def _normalises(self, node: onnx.NodeProto) -> bool:
        """Whether this is a normalisation with no bias of its own, or the root of a mean."""
        op = standard_op(node)
        if node.op_type.endswith("Normalization"):
            # Exporters write a group normalisation as this operator, with ones and zeros.
            return op == "InstanceNormalization" or not any(node.input[2:])
        if op not in ("Pow", "Sqrt"):
            return op == "ReduceL2"
        before = self.writers.get(node.input[0])
        while before is not None and standard_op(before) in ARITHMETIC | REARRANGE | {"Max"}:
            data = [name for name in before.input if name in self.varying]
            before = self.writers.get(data[0]) if data else None
        return before is not None and standard_op(before).startswith(("Reduce", "GlobalAverage"))

    def _layer_inputs(self) -> Iterator[str]:
        for node in self.nodes:
            slots = _SLOTS.get(standard_op(node), ())
            is_bias = standard_op(node) == "Add" and any(map(self._lacks_bias, node.input))
            for index, name in enumerate(node.input):
                if name and name not in self.varying and (is_bias or index in slots):
                    yield self.origin(name)

    def _lacks_bias(self, name: str) -> bool:
        node = self.writers.get(self.origin(name))
        if node is None or standard_op(node) not in PRODUCTS or any(node.input[2:]):
            return False
        return not self.varying.issuperset(node.input[:2])


def is_per_feature(array: np.ndarray) -> bool:
    return sum(length > 1 for length in array.shape) <= 1
