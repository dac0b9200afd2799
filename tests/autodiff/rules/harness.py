"""Checks one operator's gradient against finite differences of an independent evaluator."""

import zlib
from dataclasses import dataclass, field, replace

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from ortdata._autodiff.backward import gradients
from ortdata._autodiff.rules import Mode
from ortdata._backends import NATIVE, PORTABLE
from ortdata._ir.graph import Graph
from ortdata._onnx.importer.importer import import_model
from ortdata._onnx.tracing.replay import trace
from tests.kernels.running import run


@dataclass(frozen=True)
class Floats:
    """An input to differentiate by, drawn away from the kinks at zero and at ties."""

    shape: tuple
    low: float
    high: float

    def draw(self, rng):
        size = int(np.prod(self.shape))
        spread = (rng.permutation(size) + rng.uniform(0.3, 0.7, size)) / size
        values = self.low + spread * (self.high - self.low)
        return np.where(abs(values) < 0.02, values + 0.04, values).reshape(self.shape)


def floats(*shape, low=-2.0, high=2.0):
    return Floats(shape, low, high)


@dataclass
class Case:
    op: str
    inputs: tuple
    attributes: dict = field(default_factory=dict)
    outputs: int = 1
    opset: int = 21
    domain: str = ""
    # For each leading input, the axes whose length is left open in the second check. By default
    # that is every axis of every differentiated input, each under a name of its own.
    free: tuple | None = None
    # "reference" is ONNX's evaluator in float64. Where that is wrong, "runtime" is float32.
    oracle: str = "reference"
    needs_new_onnx: bool = False

    def __str__(self):
        shapes = ("x".join(map(str, x.shape)) for x in self.inputs if isinstance(x, Floats))
        return "-".join([self.op, *shapes, *(f"{k}={v}" for k, v in self.attributes.items())])[:90]


def case(op, *inputs, outputs=1, opset=21, domain="", free=None, oracle="reference", **attributes):
    """An input is `floats(...)`, a constant, or None where it is left out."""
    return Case(op, inputs, attributes, outputs, opset, domain, free, oracle)


def on_new_onnx(case):
    """For a case that the oldest supported onnx evaluates wrongly, or not at all."""
    return replace(case, needs_new_onnx=True)


def check(case, *, dynamic_shapes):
    rng = np.random.RandomState(zlib.crc32(str(case).encode()))
    point = {f"in{i}": x.draw(rng) for i, x in enumerate(case.inputs) if isinstance(x, Floats)}
    evaluate, step, tolerance = _oracle(case)
    expected = {i: y for i, y in enumerate(evaluate(point)) if y.dtype.kind == "f"}
    upstream = {i: rng.normal(size=y.shape) for i, y in expected.items()}

    def loss(name, shift):
        results = evaluate(point | {name: point[name] + shift})
        return sum((results[i] * weights).sum() for i, weights in upstream.items())

    found = _ours(case, point, upstream, dynamic_shapes)
    for values, _ in found:
        for value, wanted in zip(values, expected.values(), strict=True):
            assert value.shape == wanted.shape
            np.testing.assert_allclose(value, wanted, rtol=1e-3, atol=1e-4)

    for name, *grads in zip(point, *(grads for _, grads in found), strict=True):
        assert {grad.shape for grad in grads} == {point[name].shape}
        for _ in range(2):
            direction = rng.uniform(-1, 1, point[name].shape)
            derivative = (loss(name, step * direction) - loss(name, -step * direction)) / (2 * step)
            for grad in grads:
                scale = max(np.linalg.norm(grad * direction), 0.1)
                assert abs((grad * direction).sum() - derivative) < tolerance * scale, name


def _model(case, dtype, sized=False):
    names = ["" if x is None else f"in{i}" for i, x in enumerate(case.inputs)]
    results = [f"out{i}" for i in range(case.outputs)]
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    inputs, constants = [], []
    for name, x in zip(names, case.inputs, strict=True):
        if isinstance(x, Floats):
            shape = x.shape if sized else [None] * len(x.shape)
            inputs.append(helper.make_tensor_value_info(name, element, shape))
        elif x is not None:
            x = np.asarray(x)
            constants.append(
                numpy_helper.from_array(x.astype(dtype) if x.dtype == float else x, name)
            )
    node = helper.make_node(case.op, names, results, domain=case.domain, **case.attributes)
    outputs = [helper.make_empty_tensor_value_info(name) for name in results]
    opsets = {"": 21} | {case.domain: case.opset}
    return helper.make_model(
        helper.make_graph([node], "case", inputs, outputs, constants),
        opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
        ir_version=10,
    )


def _oracle(case):
    if case.oracle == "reference":
        evaluator = ReferenceEvaluator(_model(case, np.float64))
        return lambda point: list(map(np.asarray, evaluator.run(None, point))), 1e-4, 2e-3
    session = onnxruntime.InferenceSession(_model(case, np.float32, sized=True).SerializeToString())
    return lambda point: session.run(None, _single(point)), 2e-3, 2e-2


def _ours(case, point, upstream, dynamic_shapes):
    """The values and the gradients, on each CPU target."""
    graph, model = Graph(), import_model(_model(case, np.float32))
    given = {}
    for name, value in point.items():
        index = int(name[2:])
        free = range(value.ndim) if case.free is None else [*case.free, *[()] * 9][index]
        shape = [None if dynamic_shapes and a in free else n for a, n in enumerate(value.shape)]
        given[name] = graph.input(name, np.float32, shape)
    mode = Mode(True, 0, graph.constant(0.0))
    results = trace(model, [f"out{i}" for i in upstream], given, mode)
    loss = sum((y * weights).sum() for y, weights in zip(results, upstream.values(), strict=True))
    outputs = [*results, *gradients(loss, list(given.values()))]
    found = [run(outputs, _single(point), target) for target in (PORTABLE, NATIVE)]
    return [(each[: len(results)], each[len(results) :]) for each in found]


def _single(point):
    return {name: np.asarray(value, np.float32) for name, value in point.items()}
