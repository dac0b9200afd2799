"""Models that take the CUDA target's substitutes and checks, each with a few rows."""

import numpy as np

from ortdata import layers as nn
from tests.models import parse

RNG = np.random.RandomState(0)
LABELS = np.arange(12) % 3


def floats(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def stacked(stack, *shape):
    return nn.sequential([*stack, nn.Linear(3)], shape, seed=0), floats(12, *shape)


def mlp(depth=2):
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(16), nn.ReLU())]
    return stacked([*hidden, nn.Dropout(0.1)], 20)


def cnn():
    block = [nn.Conv(4, 3, padding=1), nn.BatchNorm(), nn.ReLU()]
    return stacked(
        [*block, nn.MaxPool(2), *block, nn.MaxPool(3, stride=2), nn.Flatten()], 3, 12, 12
    )


def strided():
    """The adjoints of these have each kind of uneven padding."""
    graph = """g (float[n, 2, 32, 31] X) => (float[n, 3] out) {
        a = Conv(X, first)
        b = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(a, w)
        c = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(b)
        d = Conv<strides=[2, 3], pads=[0, 2, 1, 0]>(c, w)
        e = ConvTranspose<strides=[2, 1], pads=[0, 2, 2, 0], output_padding=[1, 0]>(d, w)
        f = Flatten(e) out = MatMul(f, head) }"""
    weights = {"first": floats(2, 2, 1, 1), "w": floats(2, 2, 3, 3) / 3, "head": floats(48, 3) / 9}
    return parse(graph, **weights), floats(12, 2, 32, 31)


def recurrent(op):
    gates = 2 * {"GRU": 3, "LSTM": 4}[op]
    graph = f"""g (float[n, 4, 3] X, int32[n] lengths) => (float[n, 3] out) {{
        t = Transpose<perm=[1, 0, 2]>(X)
        y = {op}<hidden_size=2, direction="bidirectional">(t, w, r, , lengths)
        rows = Transpose<perm=[2, 0, 1, 3]>(y) f = Flatten(rows) out = MatMul(f, head) }}"""
    model = parse(graph, w=floats(2, gates, 3), r=floats(2, gates, 2), head=floats(16, 3))
    return model, {"X": floats(12, 4, 3), "lengths": np.arange(12, dtype=np.int32) % 4 + 1}


def embedding():
    """Its second column holds codes from 0 to 6, which it shifts by three."""
    graph = """g (float[n, 2] X) => (float[n, 3] out) {
        column = Gather<axis=1>(X, one) codes = Cast<to=7>(column) ids = Add(codes, three)
        out = Gather(table, ids) }"""
    model = parse(graph, one=1, three=3, table=floats(10, 3))
    return model, np.float32(np.arange(24).reshape(12, 2) % 7)


def attention():
    graph = """g (int64[n, 5] X) => (float[n, 3] out) {
        e = Gather(table, X) h = LayerNormalization(e, scale) q = MatMul(h, w)
        k = Transpose<perm=[0, 2, 1]>(h) s = MatMul(q, k) p = Softmax(s) m = MatMul(p, h)
        g = Gelu(m) first = Gather<axis=1>(g, zero) out = MatMul(first, head) }"""
    weights = {"table": floats(9, 8), "scale": floats(8), "w": floats(8, 8), "head": floats(8, 3)}
    return parse(graph, zero=0, **weights), RNG.randint(9, size=(12, 5))
