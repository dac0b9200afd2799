"""Each kernel, forward and backward, against its twin in standard operators."""

from functools import cache

import numpy as np
import pytest
from onnx import helper, numpy_helper, parser

from ortdata import losses
from ortdata._autodiff import Mode, gradients
from ortdata._backends import PORTABLE
from ortdata._backends.native.build import SOURCES
from ortdata._ir import Graph
from ortdata._onnx.importer import import_model
from ortdata._onnx.tracing.replay import trace
from tests import systems
from tests.kernels.cases import CASES
from tests.kernels.running import kernels_in, run, written

F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
each_case = pytest.mark.parametrize("case", CASES, ids=str)


def model_of(case, dtype):
    header = '<ir_version: 10, opset_import: ["": 21]> nodes () => (float y)'
    model = parser.parse_model(f"{header} {{ {case.nodes} }}")
    model.graph.output[0].ClearField("type")
    for name, x in case.values.items():
        if isinstance(x, tuple | np.ndarray):
            kind, rank = (dtype, len(x)) if isinstance(x, tuple) else (x.dtype, x.ndim)
            element = helper.np_dtype_to_tensor_dtype(kind)
            model.graph.input.append(helper.make_tensor_value_info(name, element, [None] * rank))
        else:
            constant = np.array(x, dtype if np.array(x).dtype == float else None)
            model.graph.initializer.append(numpy_helper.from_array(constant, name))
    return import_model(model)


def shapes_of(case, rows=None):
    """With `rows`, the inputs that are named x, q, k or v have so many."""
    shapes = {name: x for name, x in case.values.items() if isinstance(x, tuple)}
    return {n: (rows, *x[1:]) if n in "xqkv" and rows is not None else x for n, x in shapes.items()}


@cache
def outputs_of(case, dtype, rows=None):
    """The result, and the gradient of a weighted sum of it in each float input."""
    graph = Graph()
    floats = {name: graph.input(name, dtype, x) for name, x in shapes_of(case, rows).items()}
    arrays = {n: x for n, x in case.values.items() if isinstance(x, np.ndarray)}
    others = {name: graph.input(name, x.dtype, x.shape) for name, x in arrays.items()}
    mode = Mode(True, 0, graph.constant(0.0))
    (y,) = trace(model_of(case, dtype), ["y"], floats | others, mode)
    if case.kernels == "cross_entropy":
        y, _ = losses.CrossEntropy()._values(y, graph.input("labels", np.int64, [y.shape[0]]))
    upstream = graph.input("upstream", dtype, y.shape)
    return [y * 2, *gradients(y * upstream, list(floats.values()))]


def feeds_of(case, dtype, rows=None):
    rng, y = np.random.RandomState(0), outputs_of(case, F32, None if rows is None else "rows")[0]
    shapes = shapes_of(case, rows)
    shapes["upstream"] = [n if isinstance(n, int) else rows for n in y.shape]
    # Both types get the same numbers, which are small enough for no gate to saturate.
    feeds = {n: (rng.normal(size=x) / 2).astype(F32).astype(dtype) for n, x in shapes.items()}
    arrays = {name: x for name, x in case.values.items() if isinstance(x, np.ndarray)}
    return feeds | arrays | {"labels": rng.randint(3, size=shapes["upstream"][:1], dtype=np.int64)}


@cache
def native(case, dtype, threads, rows=None):
    return written(outputs_of(case, dtype, rows), threads=threads)


@cache
def expected(case, dtype, spoilt_by=None):
    dtype = dtype if case.has_float64_twin else F32
    return run(outputs_of(case, dtype), spoilt(feeds_of(case, dtype), spoilt_by), PORTABLE)


def spoilt(feeds, value):
    first = next(iter(feeds.values()))
    first.flat[first.size // 2] = first.flat[first.size // 2] if value is None else float(value)
    return feeds


def assert_close(found, wanted, where=True):
    tolerance = 1e-11 if found.dtype == wanted.dtype == F64 else 2e-5
    assert found.shape == wanted.shape
    scale = np.abs(wanted).max(initial=1, where=where)
    assert np.abs(np.where(where, found, 0) - np.where(where, wanted, 0)).max() <= tolerance * scale


@each_case
def test_the_case_is_one_region_that_calls_its_kernels(case):
    for model in (native(case, F32, 1), native(case, F32, 3, "rows")):
        assert [node.op_type for node in model.graph.node] == ["Region"]
        assert set(case.kernels.split()) <= kernels_in(model)


@systems.reads_sources
def test_every_kernel_has_a_case():
    lines = (line for path in SOURCES.rglob("*.cpp") for line in path.read_text().splitlines())
    registered = {
        x.split("(")[1].split(")")[0] for x in lines if x.startswith("ORTDATA_") and "_KERNEL(" in x
    }
    # These have tests of their own.
    registered -= {"commit", "dequantize", "integers", "mark", "round_to_int8", "row_sums"}
    registered -= {"linear_cross_entropy", "linear_cross_entropy_gradient"}
    assert registered == {x for c in CASES for x in c.kernels.split()}


@each_case
def test_a_kernel_equals_its_twin_on_one_to_three_threads(engine, case):
    for dtype, threads in [(F32, 1), (F32, 3), (F64, 2)]:
        found = engine.run(native(case, dtype, threads), feeds_of(case, dtype), threads)
        for value, wanted in zip(found, expected(case, dtype), strict=True):
            assert_close(value, wanted)


# The oldest runtime's own kernels drop NaN in places, so it is no oracle for this.
@pytest.mark.stock_only
@each_case
def test_nan_and_infinity_are_neither_lost_nor_spread(engine, case):
    for value, threads in [("nan", 1), ("inf", 1), ("nan", 3)]:
        found = engine.run(native(case, F32, threads), spoilt(feeds_of(case, F32), value), threads)
        for ours, wanted in zip(found, expected(case, F32, value), strict=True):
            assert_close(ours, wanted, np.isfinite(ours) & np.isfinite(wanted))
        assert np.array_equal(np.isfinite(found[0]), np.isfinite(expected(case, F32, value)[0]))


@each_case
def test_no_rows_give_empty_results_and_zero_gradients(engine, case):
    found = engine.run(native(case, F32, 3, "rows"), feeds_of(case, F32, 0), 3)
    assert [x.shape for x in found[1:]] == list(shapes_of(case, 0).values())
    assert not any(x.any() for x in found)
