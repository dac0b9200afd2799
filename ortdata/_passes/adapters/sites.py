"""The table of matrix products that an adapter can be attached to."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ortdata._ir import is_float
from ortdata._onnx.model import Model, all_graphs, all_nodes, attribute, constant_value, opset_of
from ortdata._passes.adapters.exposing import exposed


@dataclass(frozen=True)
class Site:
    """One product of data and a weight, by the names of the file's values."""

    # The initializer, which is the packed one if it is quantized.
    weight: str
    inputs: int
    outputs: int
    # Whether a float weight is stored as (outputs, inputs).
    transposed: bool = False
    # The floats before and after the product: `y` gets `gain * x @ delta` added. A product that
    # is hidden inside a node has neither, and the node then reads `weight + delta`.
    x: str | None = None
    y: str | None = None
    gain: float = 1.0


class Values:
    """Who writes and who reads each value of a file, once its products are exposed."""

    def __init__(self, model: Model) -> None:
        self._graph = graph = model.skeleton.graph
        self.weights: Mapping[str, np.ndarray] = model.weights
        self._outputs = {port.name for each in all_graphs(graph) for port in each.output}
        opset = opset_of(model.skeleton)
        self.nodes = list(all_nodes([x for node in graph.node for x in exposed(node, opset)]))
        self._writers = {name: node for node in self.nodes for name in node.output}
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self._readers[name].append(node)

    def writer(self, name: str) -> onnx.NodeProto | None:
        return self._writers.get(name)

    def readers(self, name: str) -> list[onnx.NodeProto]:
        return self._readers.get(name, [])

    def numbers(self, name: str) -> list[int] | None:
        """The elements of a value that the file states."""
        node = self.writer(name)
        is_constant = node is not None and node.op_type == "Constant"
        value = constant_value(node) if node and is_constant else self.weights.get(name)
        return None if value is None else value.ravel().tolist()

    def matrix(self, name: str) -> tuple[str, bool] | None:
        """The initializer of two axes that this value holds, and whether it is flipped."""
        flipped = False
        while (node := self.writer(name)) is not None and node.op_type in CARRIERS:
            flipped ^= node.op_type == "Transpose" and attribute(node, "perm") != [0, 1]
            name = node.input[0]
        return (name, flipped) if name in self.weights and self.weights[name].ndim == 2 else None

    def count_uses(self, name: str) -> int:
        """How many nodes compute with this value, as it is or as a carrier hands it on."""
        return (name in self._outputs) + sum(
            self.count_uses(node.output[0]) if node.op_type in CARRIERS else 1
            for node in self.readers(name)
        )

    def is_quantized(self, weight: str) -> bool:
        rounds = any(node.op_type == "QuantizeLinear" for node in self.readers(weight))
        return rounds or not is_float(self.weights[weight].dtype)

    def float_type(self, name: str) -> np.dtype:
        """The type in which the file holds a value of floats."""
        return helper.tensor_dtype_to_np_dtype(self._floats.get(name, onnx.TensorProto.FLOAT))

    @cached_property
    def _floats(self) -> dict[str, int]:
        # Not ONNX's inference, which stops at the first of the runtime's own operators.
        found = {port.name: port.type.tensor_type.elem_type for port in self._graph.input}
        found |= {stub.name: stub.data_type for stub in self._graph.initializer}
        found = {name: element for name, element in found.items() if element in _FLOATS}
        for node in self.nodes:
            stated = [each.i if each.name == "to" else each.t.data_type for each in node.attribute]
            elements = [*filter(None, stated), *(found[n] for n in node.input if n in found)]
            if elements and elements[0] in _FLOATS:
                found |= dict.fromkeys(node.output, elements[0])
        return found


_FLOATS = {getattr(onnx.TensorProto, name) for name in ("BFLOAT16", "DOUBLE", "FLOAT", "FLOAT16")}
# These give their first input's matrix, in another type or transposed.
CARRIERS = frozenset({"Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Transpose"})
Finder = Callable[[onnx.NodeProto, Values], Site | None]
SITES: dict[tuple[str, str], Finder] = {}


def product(*ops: str, domain: str = "") -> Callable[[Finder], Finder]:
    def register(finder: Finder) -> Finder:
        SITES.update({(domain, op): finder for op in ops})
        return finder

    return register


def find_sites(values: Values) -> dict[str, list[Site]]:
    """Each weight's products, in the order of the graph."""
    found: dict[str, list[Site]] = defaultdict(list)
    for node in values.nodes:
        finder = SITES.get((node.domain, node.op_type))
        if finder is not None and (site := finder(node, values)) is not None:
            found[site.weight].append(site)
    return dict(found)


def packed_weights(model: Model) -> dict[str, tuple[int, int]]:
    """The two widths of each product whose weight is held as integers."""
    return {
        weight: (site.inputs, site.outputs)
        for weight, (site, *_) in find_sites(Values(model)).items()
        if not is_float(model.weights[weight].dtype)
    }


def matrix_site(values: Values, operand: str, flipped: bool, **where: Any) -> Site | None:
    """The site of an operand that is read as (inputs, outputs), or if `flipped`, the other way."""
    if (found := values.matrix(operand)) is None:
        return None
    weight, transposed = found[0], found[1] ^ flipped
    inputs, outputs = values.weights[weight].shape[:: -1 if transposed else 1]
    return Site(weight, inputs, outputs, transposed, **where)


@product("MatMul")
def _matmul(node: onnx.NodeProto, values: Values) -> Site | None:
    left, right = node.input
    beside = matrix_site(values, right, False, x=left, y=node.output[0])
    return beside or matrix_site(values, left, True)


@product("Gemm")
def _gemm(node: onnx.NodeProto, values: Values) -> Site | None:
    left, right = node.input[:2]
    flips_left, flips_right = (bool(attribute(node, name)) for name in ("transA", "transB"))
    where = {} if flips_left else {"x": left, "y": node.output[0], "gain": attribute(node, "alpha")}
    beside = matrix_site(values, right, flips_right, **where)
    return beside or matrix_site(values, left, not flips_left)


@product("Einsum")
def _einsum(node: onnx.NodeProto, values: Values) -> Site | None:
    operands, _, result = attribute(node, "equation").replace(" ", "").partition("->")
    for name, axes in zip(node.input, operands.split(","), strict=True):
        if site := matrix_site(values, name, axes[:1] in result):
            return site
    return None
