"""Convolutions and poolings with arbitrary attributes, against torch."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from onnx import TensorProto, helper
from torch.nn import functional

from ortdata._autodiff.backward import gradients
from ortdata._autodiff.rules import Mode
from ortdata._backends.serializing import serialize
from ortdata._ir.graph import Graph
from ortdata._ir.tensor import ShapeError
from ortdata._onnx.importer.importer import import_model
from ortdata._onnx.tracing.replay import trace
from ortdata._runtime.session import Session


@dataclass
class Geometry:
    lengths: tuple
    kernel: tuple
    strides: tuple
    dilations: tuple
    before: tuple
    after: tuple

    @property
    def attributes(self):
        pads = [*self.before, *self.after]
        return {"strides": self.strides, "dilations": self.dilations, "pads": pads}

    def function(self, name):
        return getattr(functional, f"{name}{len(self.kernel)}d")

    def pad(self, x, sign=1):
        pairs = zip(self.before[::-1], self.after[::-1], strict=True)
        return functional.pad(x, [sign * amount for pair in pairs for amount in pair])


@st.composite
def axes(draw, pooling, dilated):
    kernel, stride = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    dilation = draw(st.integers(1, 2 if dilated else 1))
    before = draw(st.integers(0, kernel // 2 if pooling else 3))
    after = before if pooling else draw(st.integers(0, 3))
    length = (kernel - 1) * dilation + draw(st.integers(1, 5))
    return length, kernel, stride, dilation, before, after


def geometries(pooling=False, dilated=True):
    each = st.lists(axes(pooling, dilated), min_size=1, max_size=3)
    return each.map(lambda rows: Geometry(*zip(*rows, strict=True)))


def normal(*shape):
    return np.random.RandomState(len(shape) + sum(shape)).normal(size=shape).astype(np.float32)


def traced(op, arrays, attributes, is_open=False):
    names = [f"in{index}" for index in range(len(arrays))]
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
    node = helper.make_node(op, names, ["y"], **attributes)
    proto = helper.make_graph([node], op, ports, [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model(proto, opset_imports=[helper.make_opsetid("", 21)])
    shapes = [array.shape for array in arrays]
    if is_open:
        shapes[0] = [length if axis == 1 else None for axis, length in enumerate(shapes[0])]
    graph = Graph()
    given = {n: graph.input(n, np.float32, shape) for n, shape in zip(names, shapes, strict=True)}
    return trace(import_model(model), ["y"], given, Mode(training=True))[0], given


def assert_matches(op, arrays, attributes, in_torch):
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    output = in_torch(*leaves)
    upstream = normal(*output.shape)
    wanted = [output.detach(), *torch.autograd.grad(output, leaves, torch.tensor(upstream))]
    for is_open in (False, True):
        y, given = traced(op, arrays, attributes, is_open)
        results = [y, *gradients(y * upstream, list(given.values()))]
        named = {f"result{index}": result for index, result in enumerate(results)}
        model = serialize(named, keep_inputs=y.graph.inputs).model
        feeds = dict(zip(given, arrays, strict=True))
        found = Session(model.SerializeToString(), threads=1).run(feeds)
        for ours, theirs in zip(found, wanted, strict=True):
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(ours, theirs, atol=1e-4 * max(theirs.abs().max().item(), 1))


rows = st.sampled_from([1, 2, 9])
groups = st.sampled_from([1, 1, 3])
channels = st.sampled_from([1, 2, 17])


@given(geometries(), rows, groups, channels, channels)
def test_conv(at, rows, groups, channels, filters):
    x = normal(rows, groups * channels, *at.lengths)
    w, b = normal(groups * filters, channels, *at.kernel), normal(groups * filters)

    def in_torch(x, w, b):
        return at.function("conv")(at.pad(x), w, b, at.strides, 0, at.dilations, groups)

    assert_matches("Conv", [x, w, b], at.attributes | {"group": groups}, in_torch)


@given(geometries(), rows, groups, channels, channels, st.integers(0, 2))
def test_conv_transpose(at, rows, groups, channels, filters, extra):
    x, w = (
        normal(rows, groups * channels, *at.lengths),
        normal(groups * channels, filters, *at.kernel),
    )
    extras = [extra % stride for stride in at.strides]
    full = (np.array(at.lengths) - 1) * at.strides + (np.array(at.kernel) - 1) * at.dilations + 1
    assume(all(full + extras > np.add(at.before, at.after)))

    def in_torch(x, w):
        y = at.function("conv_transpose")(x, w, None, at.strides, 0, extras, groups, at.dilations)
        return at.pad(y, -1)

    attributes = at.attributes | {"group": groups, "output_padding": extras}
    assert_matches("ConvTranspose", [x, w], attributes, in_torch)


@given(geometries(pooling=True), st.booleans())
def test_max_pool_gives_a_tie_to_the_element_that_torch_does(at, ceil):
    def in_torch(x):
        return at.function("max_pool")(x, at.kernel, at.strides, at.before, at.dilations, ceil)

    attributes = at.attributes | {"kernel_shape": at.kernel, "ceil_mode": ceil}
    assert_matches("MaxPool", [normal(2, 3, *at.lengths).round()], attributes, in_torch)


@given(geometries(pooling=True, dilated=False), st.booleans())
def test_max_pool_of_tiles_gives_a_tie_to_the_element_that_torch_does(at, ceil):
    def in_torch(x):
        return at.function("max_pool")(x, at.kernel, ceil_mode=ceil)

    attributes = {"kernel_shape": at.kernel, "strides": at.kernel, "ceil_mode": ceil}
    assert_matches("MaxPool", [normal(2, 3, *at.lengths).round()], attributes, in_torch)


@given(geometries(pooling=True, dilated=False), st.booleans(), st.booleans())
def test_average_pool(at, ceil, counts_pads):
    def in_torch(x):
        return at.function("avg_pool")(x, at.kernel, at.strides, at.before, ceil, counts_pads)

    settings = {"kernel_shape": at.kernel, "ceil_mode": ceil, "count_include_pad": counts_pads}
    assert_matches("AveragePool", [normal(2, 3, *at.lengths)], at.attributes | settings, in_torch)


def test_lp_pool_has_no_gradient_where_a_window_is_zero():
    def in_torch(x):
        return torch.linalg.vector_norm(x.unfold(2, 2, 2), dim=3)

    x = np.float32([[[0, 0, 3, -4]]])
    assert_matches("LpPool", [x], {"kernel_shape": [2], "strides": [2]}, in_torch)


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "message"),
    [
        ("Conv", [(2, 8, 8, 3), (4, 3, 3, 3)], {}, "3 channels on the second"),
        ("Conv", [(2, 3, 2, 8), (4, 3, 3, 3)], {}, r"\(3, 3\), which does not fit into .*\(2, 8\)"),
        ("MaxPool", [(2, 3, 1, 1)], {"kernel_shape": [2, 2]}, "does not fit"),
        ("AveragePool", [(2, 3, 4)], {"kernel_shape": [2, 2]}, "a fixed length for each axis"),
    ],
)
def test_inputs_that_do_not_fit_are_named(op, shapes, attributes, message):
    with pytest.raises(ShapeError, match=message):
        traced(op, [normal(*shape) for shape in shapes], attributes)
