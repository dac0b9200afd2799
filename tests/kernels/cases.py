"""For each kernel, some nodes that reach it, at sizes that are no multiple of a tile.

A tuple is the shape of a float input to differentiate by, an array is an input as it is, and
anything else is a constant. The first axis of x, q, k and v is the rows.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(eq=False)
class Case:
    kernels: str
    nodes: str
    values: dict
    # Whether the runtime can run the expansion in float64.
    has_float64_twin: bool

    def __str__(self):
        shapes = ("x".join(map(str, x)) for x in self.values.values() if isinstance(x, tuple))
        return f"{self.kernels.split()[0]}-{'-'.join(shapes)}"


def case(kernels, nodes, has_float64_twin=True, **values):
    return Case(kernels, nodes, values, has_float64_twin)


def single(kernels, nodes, **values):
    return case(kernels, nodes, False, **values)


def conv(attributes, x, w, op="Conv", groups=1):
    filters = w[0] if op == "Conv" else w[1] * groups
    nodes = f"y = {op}<group={groups}, {attributes}>(x, w, b)"
    return single("convolution", nodes, x=x, w=w, b=(filters,))


def normed(ending, x=(3, 5, 7, 6), **values):
    """The convolution puts the channels last."""
    return single(
        "image_norm image_norm_gradient",
        f"""c = Conv(x, w) n, m, v = BatchNormalization<training_mode=1>(c, g, b, mean, var)
        {ending}""",
        x=x,
        w=(19, 5, 1, 1),
        g=(19,),
        b=(19,),
        mean=[0.0] * 19,
        var=[1.0] * 19,
        **values,
    )


def scaling(kernels, node, shape, **values):
    """For a node that has no rows of its own."""
    return case(kernels, f"s = {node} y = Mul(x, s)", **values, x=(2, *shape))


def extreme(op, x, axes):
    """With a sum, since the runtime's extremes drop NaN."""
    nodes = f"a = {op}(x, axes) b = ReduceMean(x, axes) y = Add(a, b)"
    return case("extreme", nodes, x=x, axes=axes)


def recurrent(op, gates, width, attributes, cell=None):
    cell = cell or op.lower()
    directions = 2 if "bidirectional" in attributes else 1
    return case(
        f"{cell} {cell}_gradient",
        f"""t = Transpose<perm=[1, 0, 2]>(x)
        y = {op}<hidden_size={width}, {attributes}>(t, w, r, b)""",
        x=(7, 5, 11),
        w=(directions, gates * width, 11),
        r=(directions, gates * width, width),
        b=(directions, 2 * gates * width),
    )


def attention(queries, keys, depth, bias):
    return case(
        "attention attention_gradient",
        f"""t = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, t) scaled = Mul(s, scale)
        {"scores = Add(scaled, mask)" if bias else "scores = Identity(scaled)"}
        p = Softmax<axis=-1>(scores) y = MatMul(p, v)""",
        q=(2, 3, queries, depth),
        k=(2, 3, keys, depth),
        v=(2, 3, keys, depth + 2),
        scale=0.25,
        **({"mask": (queries, keys)} if bias else {}),
    )


def rotary(pairs, is_interleaved):
    """With the gradients in the angles' tables too."""
    joined = "turned = Concat<axis=-1>(minus, a)"
    if is_interleaved:
        joined = """left = Unsqueeze(minus, last) right = Unsqueeze(a, last)
        both = Concat<axis=-1>(left, right) turned = Reshape(both, flat)"""
    return case(
        "rotary",
        f"""a = Slice(x, zero, middle, last, step) b = Slice(x, second, end, last, step)
        minus = Neg(b) {joined} own = Mul(x, cos) other = Mul(turned, sin) y = Add(own, other)""",
        x=(2, 3, 5, 2 * pairs),
        cos=(5, 2 * pairs),
        sin=(1, 1, 5, 2 * pairs),
        zero=[0],
        middle=[2 * pairs if is_interleaved else pairs],
        second=[1 if is_interleaved else pairs],
        end=[2 * pairs],
        last=[-1],
        step=[2 if is_interleaved else 1],
        flat=[0, 3, 5, 2 * pairs],
    )


INDICES = np.random.RandomState(0).randint(-13, 13, (5, 9), dtype=np.int64)
PLACES = np.array([-13, 4, 12, 0, -1, 7, 3, -2], np.int32).reshape(2, 2, 2)

CASES = [
    case("matmul", "y = Gemm(x, w, b)", x=(13, 37), w=(37, 71), b=(71,)),
    case("matmul", "y = Gemm<transB=1, alpha=0.5>(x, w, b)", x=(50, 531), w=(131, 531), b=(1,)),
    case("matmul", "h = Gemm(x, w, b) y = Relu(h)", x=(203, 19), w=(19, 3), b=(3,)),
    case("matmul", "y = MatMul(x, w)", x=(1, 1100), w=(1100, 150)),
    case("matmul", "y = MatMul(x, w)", x=(3, 1, 7, 5), w=(4, 5, 17)),
    case("matmul", "y = MatMul(x, w)", x=(9, 33), w=(33,)),
    # Half of h is zero, and is skipped. With w first, it is w that gets the NaN or the infinity.
    case("matmul", "h = Relu(x) y = MatMul(h, w)", w=(35, 531), x=(37, 35)),
    case(
        "matmul",
        "h = Relu(x) s = Gemm<transB=1, alpha=0.5, beta=2.0>(h, w, b) y = Relu(s)",
        x=(131, 70),
        w=(139, 70),
        b=(139,),
    ),
    # Few units fire, so it is the right operand of w's gradient that has the zeros.
    # The forward matmul is deep enough for threads to share out the rows of w.
    case("matmul", "h = Gemm(x, w, b) y = Relu(h)", x=(70, 531), w=(531, 131), b=[-5.0]),
    case("chain sum", "a = Mul(x, g) s = Add(a, b) y = Tanh(s)", x=(7, 9, 83), g=(83,), b=(9, 1)),
    case("chain", "s = Sigmoid(x) a = Abs(b) m = Max(s, a) y = Div(x, m)", x=(601,), b=(1,)),
    single("chain", "y = Gelu(x)", x=(19, 67)),
    single("chain", 'y = Gelu<approximate="tanh">(x)', x=(19, 67)),
    single("chain", "e = Elu(x) h = HardSwish(e) s = Softplus(h) y = LeakyRelu(s)", x=(3, 700)),
    case("sum", "y = ReduceSum(x, axes)", x=(37, 5, 67), axes=[0, 2]),
    case("sum", "y = ReduceMean(x, axes)", x=(3, 70, 35), axes=[1]),
    case("sum", "y = ReduceSumSquare(x, axes)", x=(3, 4500), axes=[1]),
    case("sum", "y = ReduceSum(x, axes)", x=(1100, 70), axes=[0]),
    case("sum", "y = ReduceSumSquare(x)", x=(7, 4500)),
    case("copy", "t = Transpose<perm=[0, 2, 1]>(x) y = Concat<axis=1>(t, t)", x=(3, 37, 21)),
    case("copy", "y = Pad(x, pads)", x=(5, 6, 19), pads=[0, 2, -1, 0, 1, 3]),
    case("gather gather_gradient", "y = Gather<axis=1>(x, i)", x=(3, 13, 21), i=INDICES),
    scaling("gather", "GatherND<batch_dims=1>(w, i)", (5, 3), w=(5, 13, 14, 3), i=INDICES[:, :2]),
    scaling(
        "scatter",
        "ScatterElements<axis=1>(w, i, u)",
        (4, 13, 3),
        w=(4, 13, 3),
        i=PLACES,
        u=(PLACES / 9).tolist(),
    ),
    scaling(
        "scatter",
        'ScatterElements<reduction="add">(w, i, u)',
        (13, 11),
        w=(13, 11),
        i=INDICES,
        u=(INDICES / 9).tolist(),
    ),
    case("copy", "y = Tile(x, repeats)", x=(3, 5, 19), repeats=[1, 2, 3]),
    case("chain", "y = Trilu(x, diagonal)", x=(3, 19, 21), diagonal=2),
    case("chain", "y = Trilu<upper=0>(x)", x=(2, 21, 19)),
    extreme("ReduceMax", (5, 3, 37), [-1]),
    extreme("ReduceMin", (3, 2, 5, 7, 43), [1, 2, 4]),
    extreme("ReduceMax", (3, 9, 301), [1]),
    case("cumulative_sum", "y = CumSum(x, axis)", x=(3, 9, 301), axis=1),
    case("cumulative_sum", "y = CumSum<exclusive=1, reverse=1>(x, axis)", x=(3, 21), axis=-1),
    case("softmax", "y = Softmax(x)", x=(9, 301)),
    case("softmax", "y = LogSoftmax<axis=1>(x)", x=(5, 3, 19)),
    case("cross_entropy", "y = Identity(x)", x=(37, 3)),
    case("cross_entropy", "y = Identity(x)", x=(5, 45)),
    case(
        "standardise standardise_gradient",
        "y = LayerNormalization(x, g, b)",
        x=(3, 7, 85),
        g=(85,),
        b=(85,),
    ),
    case(
        "standardise standardise_gradient",
        "s = Mul(x, x) m = ReduceMean(s, axes) e = Add(m, eps) r = Sqrt(e) y = Div(x, r)",
        x=(11, 37),
        axes=[-1],
        eps=1e-5,
    ),
    case(
        "batch_norm batch_norm_gradient",
        "y, m, v = BatchNormalization<training_mode=1>(x, g, b, mean, var)",
        x=(5, 3, 7, 9),
        g=(3,),
        b=(3,),
        mean=[0.0] * 3,
        var=[1.0] * 3,
    ),
    attention(5, 19, 9, bias=False),
    attention(1, 37, 19, bias=True),
    attention(101, 35, 17, bias=True),
    rotary(19, is_interleaved=False),
    rotary(11, is_interleaved=True),
    normed("y = Identity(n)", x=(9, 5, 1, 1)),
    normed("y = Relu(n)"),
    normed("y = Clip(n, low, high)", low=-0.25, high=0.5),
    normed("s = Add(n, q) y = Relu(s)", q=(3, 19, 7, 6)),
    conv("pads=[1, 1, 1, 1]", (3, 3, 19, 21), (7, 3, 3, 3)),
    # Deeper than one chunk, with taps that see only padding.
    conv("pads=[1, 1, 1, 1]", (3, 601, 1, 2), (5, 601, 3, 3)),
    # By Winograd's method: in patches of 2 and of 4, dilated, and along one axis.
    conv("pads=[1, 1, 1, 1]", (9, 33, 2, 6), (35, 33, 3, 3)),
    conv("pads=[0, 3, 2, 0]", (2, 37, 19, 20), (32, 37, 3, 3)),
    conv("pads=[1, 0, 0, 1]", (3, 32, 10, 7), (32, 34, 3, 3), "ConvTranspose"),
    conv("pads=[2, 3, 2, 3], dilations=[2, 3]", (2, 19, 15, 23), (21, 19, 3, 3)),
    conv("pads=[8, 0], dilations=[4]", (2, 33, 93), (35, 33, 3)),
    # Filters so large that each thread transforms its own, and patches so many that it does those.
    conv("pads=[1, 1, 1, 1]", (2, 83, 7, 8), (99, 83, 3, 3)),
    conv("pads=[1, 1]", (3, 17, 1403), (18, 17, 3)),
    conv("strides=[2, 2], pads=[0, 1, 2, 1]", (2, 6, 13, 37), (4, 3, 3, 2), groups=2),
    conv("strides=[3], dilations=[2]", (3, 5, 41), (9, 5, 4)),
    conv("strides=[1, 1]", (2, 19, 7, 9), (71, 19, 1, 1)),
    conv("strides=[2, 2]", (2, 19, 7, 8), (21, 19, 1, 1)),
    conv("pads=[1, 0, 1, 1, 0, 1]", (2, 2, 4, 5, 6), (3, 2, 2, 3, 2)),
    conv("pads=[1, 1, 1, 1]", (3, 21, 9, 11), (21, 1, 3, 3), groups=21),
    conv("pads=[0, 0, 1, 1], strides=[2, 2]", (2, 21, 8, 19), (21, 1, 3, 3), groups=21),
    conv("pads=[2, 2, 2, 2], strides=[2, 2]", (2, 3, 14, 17), (3, 1, 5, 5), groups=3),
    conv("pads=[3, 3, 3, 3]", (2, 67, 5, 9), (67, 1, 7, 7), groups=67),
    conv("pads=[1, 1, 1, 1], strides=[2, 1]", (2, 20, 5, 9), (20, 4, 3, 3), groups=5),
    conv("pads=[1, 1]", (2, 6, 9), (6, 2, 3), groups=3),
    conv("pads=[1, 1]", (2, 24, 9), (24, 8, 3), groups=3),
    conv("pads=[1, 1]", (2, 7, 9), (21, 1, 3), groups=7),
    conv("pads=[2, 2]", (2, 5, 301), (5, 1, 5), groups=5),
    conv("strides=[3], dilations=[2]", (2, 5, 9), (5, 1, 4), "ConvTranspose", groups=5),
    # A Pad joins the window, and a residual and a ReLU the epilogue. A chain keeps the layout.
    single(
        "convolution chain",
        """p = Pad(x, pads) c = Conv(p, w) s = Add(c, x) r = Relu(s) d = Conv(r, u)
        gate = Sigmoid(d) m = Mul(gate, g) y = Concat<axis=1>(m, r)""",
        x=(2, 17, 9, 7),
        w=(17, 17, 2, 3),
        u=(18, 17, 1, 1),
        g=(18, 1, 1),
        pads=[0, 0, 1, 0, 0, 0, 0, 2],
    ),
    conv("strides=[2, 2], output_padding=[1, 0]", (2, 3, 5, 7), (3, 4, 3, 3), "ConvTranspose"),
    single(
        "max_pool max_pool_gradient",
        "y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)",
        x=(3, 2, 9, 37),
    ),
    single(
        "max_pool max_pool_gradient",
        "y = MaxPool<kernel_shape=[3, 3], strides=[2, 1], pads=[1, 1, 1, 1]>(x)",
        x=(2, 3, 8, 7),
    ),
    single("resample", "y = AveragePool<kernel_shape=[2, 3], strides=[2, 2]>(x)", x=(2, 19, 9, 8)),
    single(
        "resample", 'y = Resize<mode="linear">(x, , s)', x=(2, 19, 5, 7), s=[1.0, 1.0, 2.0, 1.5]
    ),
    single("resample", "y = Resize(x, , s)", x=(2, 3, 9), s=[1.0, 1.0, 2.0]),
    case("resample", 'y = Pad<mode="reflect">(x, p)', x=(2, 3, 5, 4), p=[0, 0, 2, 1, 0, 0, 0, 3]),
    single("max_pool", "y = MaxPool<kernel_shape=[7, 5], strides=[7, 5]>(x)", x=(3, 2, 7, 11)),
    recurrent("RNN", 1, 37, 'direction="bidirectional"'),
    recurrent("RNN", 1, 5, 'activations=["Relu"]', "relu_rnn"),
    recurrent("LSTM", 4, 19, 'direction="bidirectional"'),
    recurrent("GRU", 3, 21, 'direction="reverse", linear_before_reset=1'),
]
