"""Cuts a user's model at one of its values, and joins another graph on there."""

import onnx
from onnx import helper, numpy_helper

from ortdata._autodiff import Mode
from ortdata._ir import IR_VERSION, OPSET, Graph, Tensor, is_float
from ortdata._onnx.exporter import as_exported, finish_graft
from ortdata._onnx.importer import import_model
from ortdata._onnx.model import (
    ModelSource,
    at_opset,
    names_defined,
    opset_of,
    rename_graph,
    replace_all,
    unused_name,
)
from ortdata._onnx.parameters import layer_input
from ortdata._onnx.tracing import trace

_CUT = "ortdata:cut"
# No shape follows from a weight with more elements.
_SMALL = 4096


class Stump:
    """The part of a model that computes one value. None of its values has the `reserved` name."""

    def __init__(
        self, source: ModelSource, cut: str | None, layer: str | None, reserved: str
    ) -> None:
        self._model = import_model(source)
        if layer is not None:
            cut = layer_input(self._model, layer, "replace")
        self._reserved = reserved
        self._names = names_defined(self._model.skeleton.graph) | set(self._model.weights)
        floats = [name for name, port in self._model.outputs.items() if is_float(port.dtype)]
        self._cut = next(iter(floats), "") if cut is None else cut
        if self._cut not in self._names:
            raise ValueError(
                f"after is {cut!r}, but must name a value of floats in the model. Its outputs "
                f"are {list(self._model.outputs)}. To name a layer, use replace."
            )

    def declare(self, graph: Graph) -> tuple[Tensor, dict[str, Tensor]]:
        """Inputs of the graph that stand for the value and for each of the model's inputs."""
        scratch = Graph()
        given = {n: scratch.input(n, p.dtype, p.dims(n)) for n, p in self._model.inputs.items()}
        # As constants, they would stay in memory until the collector finds the graph's cycles.
        large = {n: w for n, w in self._model.weights.items() if w.size > _SMALL}
        given |= {n: scratch.input(n, w.dtype, w.shape) for n, w in large.items()}
        (value,) = trace(self._model, [self._cut], given, Mode())
        if not value.is_float:
            raise ValueError(
                f"The new layers would read {self._cut!r}, which holds {value.dtype}, but they "
                "need floats."
            )
        declared = self._model.outputs.get(self._cut)
        shape = declared.shape if declared and declared.shape else (None,) * value.rank
        if value.known_shape is not None:
            pairs = zip(value.shape, shape, strict=True)
            shape = tuple(found if isinstance(found, int) else stated for found, stated in pairs)
        inputs = {n: graph.input(n, p.dtype, p.dims(n)) for n, p in self._model.inputs.items()}
        return graph.input(_CUT, value.dtype, shape), inputs

    def unused_prefix(self, wanted: str) -> str:
        return unused_name(wanted, {name.partition(".")[0] for name in self._names}) + "."

    def joined(self, head: onnx.ModelProto, prefix: str) -> onnx.ModelProto:
        """The stump, then the head, whose private names get the prefix."""
        model = as_exported(self._model, {})
        graph, spare = model.graph, unused_name(self._reserved, {*self._names, self._reserved})
        _raise_opset(model)
        rename_graph(graph, lambda name: spare if name == self._reserved else name)
        cut = spare if self._cut == self._reserved else self._cut
        # The file may hold in float16 what was traced in float32.
        wanted = next(p.type.tensor_type.elem_type for p in head.graph.input if p.name == _CUT)
        graph.node.append(helper.make_node("Cast", [cut], [prefix + _CUT], prefix, to=wanted))
        kept = {*self._model.inputs, *(weight.name for weight in head.graph.initializer)}
        rename_graph(head.graph, lambda n: n if n in kept or n == self._reserved else prefix + n)
        for node in head.graph.node:
            node.name = node.name and prefix + node.name
        graph.node.extend(head.graph.node)
        graph.initializer.extend(head.graph.initializer)
        replace_all(graph.output, head.graph.output)
        renamed = {self._reserved: spare} if self._reserved in self._names else {}
        finish_graft(model, self._model, renamed, has_weights=bool(head.graph.initializer))
        # Equal labels promise equal lengths, and the head's were chosen apart from the model's.
        for dim in graph.output[0].type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = prefix + dim.dim_param
        return model


def _raise_opset(model: onnx.ModelProto) -> None:
    """The head's nodes are valid from OPSET on."""
    if (version := opset_of(model)) < OPSET:
        graph = model.graph
        small = {x.name: numpy_helper.to_array(x) for x in graph.initializer if len(x.dims) == 1}
        replace_all(graph.node, at_opset(graph.node, version, small))
        others = [each for each in model.opset_import if each.domain]
        replace_all(model.opset_import, [helper.make_opsetid("", OPSET), *others])
    model.ir_version = max(model.ir_version, IR_VERSION)
