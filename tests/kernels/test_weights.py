"""Matmuls with frozen weights, quantized ones and low-rank updates, against numpy."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from ortdata import LoRA, Trainer, optim
from ortdata._autodiff import Mode, gradients
from ortdata._ir import Graph
from ortdata._onnx.importer import import_model
from ortdata._onnx.tracing.replay import trace
from tests.autodiff.rules.rounding import packed
from tests.kernels.running import kernels_in, written
from tests.models import parse

F32 = np.float32


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(F32)


def integers(shape, low, high):
    return np.random.default_rng(shape).integers(low, high, shape)


def model_of(nodes, inputs, outputs, **weights):
    model = parse(f"m (float[n, {inputs}] x) => (float[n, {outputs}] y) {{ {nodes} }}", **weights)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def n_bits(bits, block, zeros, inputs, outputs, accuracy=0):
    """A model, and its weight as floats."""
    grid = (outputs, -(-inputs // block))
    q, scale = integers((*grid, block), 0, 2**bits), normal(*grid) / 2**bits
    zero = integers(grid, 0, 2**bits) if zeros else np.full(grid, 2 ** (bits - 1))
    zero = zero + 0.25 if zeros == "float" else zero
    weights = {"b": packed(q, bits), "s": scale.ravel()}
    if zeros:
        weights["z"] = (F32(zero) if zeros == "float" else packed(zero, bits)).ravel()
    sizes = f"K={inputs}, N={outputs}, bits={bits}, block_size={block}, accuracy_level={accuracy}"
    nodes = f"y = com.microsoft.MatMulNBits<{sizes}>(x, {', '.join(weights)})"
    weight = ((q - zero[..., None]) * scale[..., None]).reshape(outputs, -1)[:, :inputs]
    return model_of(nodes, inputs, outputs, **weights), weight.T


def linear(dtype, shape, axis, block=0, reader="Gemm(x, w)"):
    """DequantizeLinear, with one scale for the whole weight if there is no axis."""
    limits, grid = ml_dtypes.iinfo(dtype), [*shape] if block else [1, 1]
    if axis is not None:
        grid[axis] = -(-shape[axis] // (block or 1))
    q, zero = (integers(each, limits.min, limits.max + 1) for each in (shape, tuple(grid)))
    scale = abs(normal(*grid)) / limits.max
    spread = [np.repeat(x, block or 1, axis or 0)[: shape[0], : shape[1]] for x in (zero, scale)]
    weight = (q - spread[0]) * spread[1]
    weight = weight.T if "transB" in reader else weight
    zero, scale = (x if block else x.squeeze() for x in (zero.astype(dtype), scale))
    nodes = f"w = DequantizeLinear<axis={axis or 0}, block_size={block}>(q, s, z) y = {reader}"
    return model_of(nodes, *weight.shape, q=q.astype(dtype), s=scale, z=zero), weight


QUANTIZED = {
    "4-bit": lambda: n_bits(4, 32, None, 576, 291),
    "4-bit-ragged": lambda: n_bits(4, 16, "packed", 70, 1043),
    "4-bit-float-zeros": lambda: n_bits(4, 128, "float", 1100, 23),
    "8-bit": lambda: n_bits(8, 64, "packed", 130, 131),
    "int8-columns": lambda: linear(np.int8, (531, 76), 1),
    "int8-rows": lambda: linear(np.int8, (76, 531), 0, reader="Gemm<transB=1>(x, w)"),
    "uint8-whole": lambda: linear(np.uint8, (4100, 5), None),
    "int4-blocks-of-rows": lambda: linear(ml_dtypes.int4, (204, 99), 0, 24),
    "uint4-blocks-of-columns": lambda: linear(ml_dtypes.uint4, (204, 99), 1, 32),
}


def both_ways(model):
    """The output, and the gradient in the input."""
    graph, imported = Graph(has_own_kernels=True), import_model(model)
    x = graph.input("x", F32, ["rows", imported.inputs["x"].shape[1]])
    (y,) = trace(imported, ["y"], {"x": x}, Mode())
    return [y, *gradients(y * graph.input("upstream", F32, ["rows", y.shape[1]]), [x])]


def calls(model, kernel):
    (region,) = model.graph.node
    return [x for x in region.attribute[0].s.decode().splitlines() if x.startswith(f"{kernel} ")]


def assert_close(found, wanted, tolerance=1e-5):
    largest = np.nanmax(abs(wanted), initial=0)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * largest)


def rounded(x):
    return x.astype(F32).astype(ml_dtypes.bfloat16).astype(float)


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_matmul_decodes_its_own_weight(engine, name):
    model, weight = QUANTIZED[name]()
    for rows, threads in [(0, 1), (1, 1), (13, 3), (200, 2)]:
        native = written(both_ways(model), threads=threads)
        assert len(calls(native, "matmul")) == 2
        assert not calls(native, "dequantize")
        x, upstream = (normal(rows, size) for size in weight.shape)
        y, grad = engine.run(native, {"x": x, "upstream": upstream}, threads)
        assert_close(y, x @ weight)
        assert_close(grad, upstream @ weight.T)


@pytest.mark.parametrize("name", ["4-bit", "int8-columns", "4-bit-float-zeros"])
def test_a_decoded_weight_is_rounded_to_bfloat16(engine, name):
    model, weight = QUANTIZED[name]()
    graph = (y := both_ways(model)[0]).graph
    (w,) = (x for x, encoding in graph.encodings.items() if encoding.after is None)
    w = w.cast(ml_dtypes.bfloat16).cast(F32)
    given = [graph.input(name, F32, [9, size]) for name, size in zip("ab", w.shape, strict=True)]
    a, b = (x.cast(ml_dtypes.bfloat16).cast(F32) for x in given)
    native = written([a @ w, b.op("Gemm", w, transB=1)])
    assert not calls(native, "dequantize")
    stored = np.zeros(w.shape)
    weight = weight if w.shape[1] == y.shape[1] else weight.T
    stored[: weight.shape[0], : weight.shape[1]] = rounded(weight)
    feeds = {x.name: normal(*x.shape) for x in given}
    first, second = engine.run(native, feeds)
    assert_close(first[:, : weight.shape[1]], rounded(feeds["a"]) @ rounded(weight))
    if stored.shape == weight.shape:
        assert_close(second, rounded(feeds["b"]) @ stored.T)


def test_another_reader_gets_the_whole_weight(engine):
    model, weight = linear(np.int8, (132, 131), 1, reader="Identity(w)")
    graph = Graph(has_own_kernels=True)
    (w,) = trace(import_model(model), ["y"], {"x": graph.input("x", F32, [1, 132])}, Mode())
    native = written([w + graph.input("other", F32, [])], threads=3)
    assert "dequantize" in kernels_in(native)
    assert_close(*engine.run(native, {"other": np.array(1, F32)}, 3), weight + 1)


@pytest.mark.parametrize(
    ("bits", "block", "zeros"),
    [(4, 16, None), (8, 32, None), (4, 32, None), (4, 32, "packed"), (4, 128, "float")],
)
def test_activations_are_rounded_to_int8_by_blocks(engine, bits, block, zeros):
    model, weight = n_bits(bits, block, zeros, 640, 70, accuracy=4)
    shapes = {"x": (15, 640), "upstream": (15, 70), "low": (15, 5), "up": (5, 70), "bias": (70,)}
    feeds = {name: normal(*shape) for name, shape in shapes.items()}
    x, upstream, low, up, bias = feeds.values()
    # The largest sums, and none.
    x[1], x[2], x[3], x[5, 7] = 9, -9, 0, np.nan
    blocks = x.reshape(-1, block)
    largest = np.maximum(abs(blocks).max(1, keepdims=True), F32(1e-30))
    wanted = (np.round(blocks * (127 / largest)) * (largest / 127)).reshape(x.shape) @ weight
    plain = written(both_ways(model), threads=2)
    is_in_integers = bits == 4 and block > 16
    assert bool(calls(plain, "round_to_int8")) != is_in_integers
    y, grad = engine.run(plain, feeds, 2)
    assert_close(y, wanted)
    assert_close(grad, upstream @ weight.T)
    alone = engine.run(written(both_ways(model)[:1]), {"x": x[8:9]})
    assert np.array_equal(*alone, y[8:9])

    graph = (y := both_ways(model)[0]).graph
    factors = graph.input("low", F32, ["rows", 5]), graph.input("up", F32, up.shape)
    joined = written([(y + bias + factors[0] @ factors[1]).op("Relu")], threads=3)
    assert len(calls(joined, "matmul")) == 1
    assert_close(*engine.run(joined, feeds, 3), np.maximum(wanted + bias + low @ up, 0))


@pytest.mark.parametrize("dtype", [F32, np.float64])
@pytest.mark.parametrize(
    ("inputs", "outputs", "rank"), [(531, 403, 8), (390, 70, 3), (70, 1100, 24), (65, 5, 64)]
)
def test_a_low_rank_update_joins_the_matmul(engine, inputs, outputs, rank, dtype):
    graph = Graph()
    shapes = {"x": (3, 23, inputs), "a": (inputs, rank), "b": (rank, outputs)}
    x, a, b = (graph.input(name, dtype, shape) for name, shape in shapes.items())
    weight = normal(inputs, outputs).astype(float)
    y = x @ graph.constant(weight, dtype) + (x @ a) @ b
    native = written([y, *gradients(y * graph.input("g", dtype, y.shape), [x, a, b])], threads=2)
    # Each way the rows' small matmul and the joined one, then one for each factor.
    assert len(calls(native, "matmul")) == 6 + (outputs <= 64)
    feeds = {
        name: normal(*shape).astype(dtype) for name, shape in (shapes | {"g": y.shape}).items()
    }
    x, a, b, g = (value.reshape(-1, value.shape[-1]).astype(float) for value in feeds.values())
    wanted = [x @ (weight + a @ b), g @ (weight + a @ b).T, x.T @ g @ b.T, (x @ a).T @ g]
    for found, value in zip(engine.run(native, feeds, 2), wanted, strict=True):
        assert_close(found.reshape(value.shape), value, 1e-5 if dtype == F32 else 1e-13)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("inputs", "outputs"), [(1100, 289), (130, 257), (600, 3), (70, 1)])
def test_a_row_depends_on_no_other_row_and_not_on_the_threads(
    engine, inputs, outputs, is_transposed
):
    graph = Graph()
    weight = graph.constant(normal(outputs, inputs) if is_transposed else normal(inputs, outputs))
    x = graph.input("x", F32, ["rows", inputs])
    y = x.op("Gemm", weight, normal(outputs), transB=int(is_transposed), alpha=0.3)
    # The kernel skips the zeros of a batch from the first half.
    rows = normal(400, inputs)
    rows[:200] *= rows[:200] > 0.5
    (whole,) = engine.run(written([y]), {"x": rows})
    for first, last, threads in [(0, 200, 1), (7, 8, 1), (150, 157, 2), (3, 60, 3), (1, 400, 2)]:
        (part,) = engine.run(written([y], threads=threads), {"x": rows[first:last]}, threads)
        assert np.array_equal(part, whole[first:last])


@pytest.mark.parametrize("axis", [0, -1])
def test_a_tied_embedding_is_not_transposed_whole(engine, axis):
    graph, table, indices = Graph(), normal(37, 41), integers((3, 5), -37, 37)
    given = graph.input("table", F32, table.shape).swap_last_axes()
    native = written([given.op("Gather", graph.input("at", np.int64, (3, 5)), axis=axis)])
    assert not any(" 37 " in call and " 41 " in call for call in calls(native, "copy"))
    (found,) = engine.run(native, {"table": table, "at": indices})
    assert np.array_equal(found, table.T.take(indices, axis))


@pytest.mark.parametrize("settings", [{}, {"recompute": True}, {"precision": "bfloat16"}], ids=str)
@pytest.mark.parametrize("name", ["4-bit", "int8-columns"])
def test_lora_on_a_quantized_weight_trains_as_on_the_standard_graph(name, settings):
    model, weight = QUANTIZED[name]()
    x, y = (normal(20, size) for size in weight.shape)
    found = []
    for kernels in ("native", "standard"):
        settings = {"adapter": LoRA(), "seed": 0, "threads": 1, **settings, "kernels": kernels}
        trainer = Trainer(model, "squared_error", optim.SGD(0.01), **settings)
        losses = [trainer.step(x, y) for _ in range(3)]
        # A frozen weight that is set takes effect.
        (scales,) = (each for each in model.graph.initializer if each.name == "s")
        trainer.set_parameters({"s": np.zeros(scales.dims, F32)})
        found.append([*losses, trainer.step(x, y)])
        assert found[-1][-1] < losses[-1] / 10
    np.testing.assert_allclose(*found, rtol=1e-2 if "precision" in settings else 1e-4)
