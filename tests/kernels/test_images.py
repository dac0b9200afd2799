"""The kernels for images on random geometry, and what is fused around them."""

import numpy as np
import pytest

from ortdata._autodiff import Mode
from ortdata._backends import PORTABLE
from ortdata._ir import Graph
from ortdata._onnx.tracing.replay import trace
from tests.kernels.cases import conv, normed, single
from tests.kernels.running import kernels_in, run, written
from tests.kernels.test_twins import F32, assert_close, feeds_of, model_of, outputs_of


def assert_equals_twin(case, kernel):
    outputs, feeds = outputs_of(case, F32), feeds_of(case, F32)
    wanted = run(outputs, feeds, PORTABLE)
    assert kernel in kernels_in(written(outputs))
    for found, value in zip(run(outputs, feeds), wanted, strict=True):
        assert_close(found, value)


def random_window(rng, largest=4):
    """The lengths of an image, a kernel that fits it, and the attributes."""
    rank = rng.choice([1, 2, 2, 3])
    kernel = rng.integers(1, largest + 1, rank)
    strides, dilations = rng.integers(1, 4, (2, rank))
    pads = rng.integers(0, kernel, (2, rank))
    lengths = np.maximum((kernel - 1) * dilations + 1 - pads.sum(0), 1) + rng.integers(0, 7, rank)
    text = f"strides={strides.tolist()}, dilations={dilations.tolist()}"
    return lengths.tolist(), kernel.tolist(), f"{text}, pads={pads.ravel().tolist()}"


# Groups, and the channels and filters of each.
WIDTHS = [(1, 3, 17), (1, 17, 2), (2, 3, 5), (9, 1, 1), (5, 4, 4), (3, 1, 2), (2, 18, 17)]


@pytest.mark.parametrize("seed", range(28))
def test_a_random_convolution_equals_its_twin(seed):
    rng = np.random.default_rng(seed)
    lengths, kernel, attributes = random_window(rng, 3)
    groups, ins, outs = WIDTHS[seed % len(WIDTHS)]
    if seed % 4 == 3:
        x, w = (2, groups * ins, *(n + 2 for n in lengths)), (groups * ins, outs, *kernel)
        assert_equals_twin(conv(attributes, x, w, "ConvTranspose", groups), "convolution")
    else:
        x, w = (2, groups * ins, *lengths), (groups * outs, ins, *kernel)
        assert_equals_twin(conv(attributes, x, w, groups=groups), "convolution")


def test_a_convolution_of_no_channels_gives_its_bias():
    case = conv("pads=[2, 1, 2, 1]", (2, 0, 3, 4), (5, 0, 3, 3))
    feeds = feeds_of(case, F32)
    y, of_x, of_w, of_bias = run(outputs_of(case, F32), feeds)
    assert (y == 2 * feeds["b"][:, None, None]).all()
    assert (of_x.shape, of_w.shape) == ((2, 0, 3, 4), (5, 0, 3, 3))
    assert_close(of_bias, feeds["upstream"].sum((0, 2, 3)))


@pytest.mark.parametrize(
    "case",
    [
        conv("pads=[0, 0]", (2, 1060, 5), (140, 530, 1), groups=2),
        conv("pads=[0, 0, 0, 0]", (3, 10, 12, 11), (40, 10, 5, 5)),
        conv("pads=[2, 1, 0, 1], dilations=[2, 1]", (3, 40, 9, 8), (3, 40, 3, 3)),
        conv("strides=[2, 2], pads=[1, 1, 1, 1]", (3, 40, 5, 6), (40, 1, 4, 4), "ConvTranspose"),
    ],
    ids=str,
)
def test_a_convolution_of_small_images_equals_its_twin(case):
    assert_equals_twin(case, "convolution")


@pytest.mark.parametrize("seed", range(6))
def test_a_random_max_pooling_equals_its_twin(seed):
    lengths, kernel, attributes = random_window(np.random.default_rng(seed))
    nodes = f"y = MaxPool<kernel_shape={kernel}, {attributes}>(x)"
    assert_equals_twin(single("", nodes, x=(2, 3, *(n + 4 for n in lengths))), "max_pool")


@pytest.mark.parametrize(
    "mode", ["linear", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
)
@pytest.mark.parametrize(
    "coordinates", ["align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel"]
)
def test_resize_picks_the_neighbours_that_the_runtime_picks(mode, coordinates):
    """Sizes with a common factor put targets half-way between two sources, or right on one."""
    kind = 'mode="linear"' if mode == "linear" else f'nearest_mode="{mode}"'
    op = f'Resize<{kind}, coordinate_transformation_mode="{coordinates}">'
    sizes, scales = [((6, 14), (4, 21)), ((5, 20), (1, 6)), ((9, 3), (9, 26))], [1.7, 0.6]
    if mode.startswith("round"):
        sizes, scales = [((5, 3), (10, 18))], [3.0, 4.0]
    for before, after in sizes:
        case = single("", f"y = {op}(x, , , s)", x=(1, 2, *before), s=[1, 2, *after])
        assert_equals_twin(case, "resample")
    case = single("", f"y = {op}(x, , s)", x=(1, 2, 7, 10), s=[1.0, 1.0, *scales])
    assert_equals_twin(case, "resample")


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_padding_with_an_images_own_pixels_equals_numpy(mode):
    case = single("", f'y = Pad<mode="{mode}">(x, p)', x=(2, 3, 4, 5), p=[0, 0, 3, 0, 0, 0, 1, 4])
    feeds = feeds_of(case, F32)
    y, grad = run(outputs_of(case, F32), feeds)
    places = np.pad(np.arange(120).reshape(2, 3, 4, 5), [(0, 0), (0, 0), (3, 1), (0, 4)], mode)
    assert np.array_equal(y, 2 * feeds["x"].ravel()[places])
    assert_close(grad.ravel(), np.bincount(places.ravel(), feeds["upstream"].ravel()))


def forward(case, rows):
    """With every input but x frozen."""
    graph, feeds = Graph(), feeds_of(case, F32)
    inputs = {name: graph.constant(feeds[name]) for name in case.values if name in feeds}
    inputs["x"] = graph.input("x", F32, [rows, *case.values["x"][1:]])
    return trace(model_of(case, F32), ["y"], inputs, Mode(False, 0, None)), feeds["x"]


@pytest.mark.parametrize(
    "case",
    [
        conv("pads=[1, 1, 1, 1]", (60, 96, 7, 7), (96, 96, 3, 3)),
        conv("pads=[1, 1, 1, 1]", (9, 32, 2, 2), (32, 32, 3, 3)),
        conv("strides=[2, 2]", (9, 70, 7, 7), (19, 70, 3, 3)),
        conv("strides=[1, 1]", (9, 530, 5, 5), (70, 530, 1, 1)),
        conv("pads=[2, 2, 2, 2]", (9, 3, 8, 7), (4, 3, 5, 5)),
        conv("pads=[1, 1, 1, 1]", (9, 40, 6, 5), (3, 40, 3, 3)),
        conv("pads=[1, 1, 1, 1]", (9, 3, 5, 5), (3, 1, 3, 3), groups=3),
    ],
    ids=str,
)
def test_a_frozen_convolution_gives_an_image_the_same_bits_in_any_batch(engine, case):
    outputs, x = forward(case, "rows")
    model = written(outputs, threads=2)
    (whole,) = engine.run(model, {"x": x}, 1)
    for rows in (slice(4, 5), slice(2, 7)):
        assert np.array_equal(engine.run(model, {"x": x[rows]}, 1)[0], whole[rows])


@pytest.mark.parametrize("w", [(19, 19, 1, 1), (19, 19, 3, 3), (19, 1, 3, 3), (3, 1, 3, 3)])
def test_a_fixed_norm_a_residual_and_a_clip_take_no_pass_of_their_own(w):
    channels, pads = w[0], [w[2] // 2] * 4
    case = single(
        "",
        f"""c = Conv<pads={pads}, group={channels // w[1]}>(x, w) v = Abs(r)
        n = BatchNormalization(c, g, b, m, v) s = Add(x, n) y = Clip(s, low, high)""",
        x=(5, channels, 8, 7),
        w=w,
        **dict.fromkeys("gbmr", (channels,)),
        low=0.0,
        high=0.6,
    )
    outputs, x = forward(case, 5)
    (wanted,) = run(outputs, {"x": x}, PORTABLE)
    program = written(outputs).graph.node[0].attribute[0].s.decode()
    assert "\nchain" not in program.partition("\nconvolution")[2]
    assert_close(run(outputs, {"x": x})[0], wanted)


@pytest.mark.parametrize("ending", ["y = Relu(n)", "y = Clip(n, low, high)"])
def test_a_training_norm_takes_in_its_activation_and_the_mask_of_its_gradient(ending):
    model = written(outputs_of(normed(ending, low=0.0, high=6.0), F32))
    words = model.graph.node[0].attribute[0].s.decode().split()
    assert "image_norm_gradient" in words
    assert not {"Relu", "Max", "Greater", "Equal"}.intersection(words)
