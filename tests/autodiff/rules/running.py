"""Runs a few nodes as a model's would be traced, on given values."""

import numpy as np
from onnx import helper, numpy_helper, parser

from ortdata._autodiff.backward import gradients
from ortdata._autodiff.rules import Mode
from ortdata._backends.serializing import serialize
from ortdata._ir.graph import Graph
from ortdata._onnx.importer.importer import import_model
from ortdata._onnx.tracing.replay import trace
from ortdata._runtime.session import Session


class Traced:
    """`nodes` is ONNX text that ends in `y`. Arrays are inputs, and other values constants."""

    def __init__(self, nodes, *, dynamic_shapes=False, threads=1, seed=0, training=True, **values):
        self.feeds = {name: x for name, x in values.items() if isinstance(x, np.ndarray)}
        header = '<ir_version: 10, opset_import: ["": 21]> nodes () => (float y)'
        model = parser.parse_model(f"{header} {{ {nodes} }}")
        model.graph.output[0].ClearField("type")
        graph, given = Graph(), {}
        for name, x in values.items():
            if name in self.feeds:
                kind = helper.np_dtype_to_tensor_dtype(x.dtype)
                model.graph.input.append(helper.make_tensor_value_info(name, kind, [None] * x.ndim))
                is_open = dynamic_shapes and x.dtype.kind == "f"
                given[name] = graph.input(name, x.dtype, [None] * x.ndim if is_open else x.shape)
            else:
                constant = np.float32(x) if isinstance(x, float) else np.array(x)
                model.graph.initializer.append(numpy_helper.from_array(constant, name))
        mode = Mode(training, seed, graph.input("counter", np.float64, []))
        (y,) = trace(import_model(model), ["y"], given, mode)
        upstream = graph.input("upstream", y.dtype, [None] * y.rank).assuming(y.shape)
        floats = [x for x in given.values() if x.is_float]
        self._sessions, self.operators = [], []
        for outputs in ([y], gradients(y * upstream, floats)):
            inputs = [x for x in graph.inputs if x.name != "upstream" or outputs[0] is not y]
            written = serialize(
                {f"y{i}": x for i, x in enumerate(outputs)}, keep_inputs=inputs
            ).model
            self._sessions.append(Session(written.SerializeToString(), threads=threads))
            self.operators.append([node.op_type for node in written.graph.node])

    def value(self, counter=0):
        return self._sessions[0].run(self.feeds | {"counter": np.array(float(counter))})[0]

    def gradients(self, upstream, counter=0):
        return self._sessions[1].run(
            self.feeds | {"counter": np.array(float(counter)), "upstream": upstream}
        )
