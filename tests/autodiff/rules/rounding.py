"""Each quantized operator in a small model, with the float function that it stands for in torch.

The functions take torch's module as `t`, so that listing the cases does not import it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import TensorProto, helper

from tests.importer.files import normal, parse, run

RANDOM = np.random.RandomState(0)
INT4 = helper.tensor_dtype_to_np_dtype(TensorProto.INT4)
FLOAT8 = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)
# The input's and the output's scales are such that some values are clipped.
GRIDS = {"s": np.float32(0.013), "z": np.uint8(120), "ys": np.float32(0.021), "yz": np.uint8(131)}


@dataclass
class Rounding:
    """`nodes` go from `x`, of this shape, to `Y`."""

    name: str
    nodes: str
    shape: tuple
    function: object
    constants: dict
    # Whether onnxruntime 1.19 runs the file.
    is_old: bool = True

    @cached_property
    def model(self):
        ports = f"(float{list(self.shape)} X) => (float Y)".replace(str(self.shape[0]), "N", 1)
        weights = GRIDS | self.constants | {"gain": 1 + normal(*self.shape[1:]) / 4}
        model = parse(f"x = Mul(X, gain) {self.nodes}", ports, **weights)
        model.graph.output[0].type.tensor_type.ClearField("shape")
        return model


def integers(*shape, low=-60, high=60, dtype=np.int8):
    return RANDOM.randint(low, high, shape).astype(dtype)


def scales(*shape):
    return RANDOM.uniform(0.002, 0.006, shape).astype(np.float32)


def floats(t, x):
    return t.tensor(np.asarray(x, np.float32))


def on_grid(t, x, scale="s", zero="z"):
    return t.fake_quantize_per_tensor_affine(x, float(GRIDS[scale]), int(GRIDS[zero]), 0, 255)


def dynamic(t, x):
    scale = ((x.max().clamp(min=0) - x.min().clamp(max=0)) / 255).detach()
    return x + ((x / scale).round() * scale - x).detach()


def between_grids(name, nodes, shape, function, **constants):
    """`nodes` go from the levels `q` to the levels `r`."""
    text = f"q = QuantizeLinear(x, s, z) {nodes} Y = DequantizeLinear(r, ys, yz)"

    def whole(t, x):
        return on_grid(t, function(t, on_grid(t, x)), "ys", "yz")

    # That release has no QLinearMatMul at opset 21, and fuses QDQ into one.
    return Rounding(name, text, shape, whole, constants, is_old="MatMul" not in nodes)


def packed(levels, bits):
    """Along the last axis, lowest bits first."""
    each = 8 // bits
    levels = np.pad(levels, [*[(0, 0)] * (levels.ndim - 1), (0, -levels.shape[-1] % each)])
    grouped = levels.reshape(*levels.shape[:-1], -1, each) << np.arange(0, 8, bits)
    return grouped.sum(-1).astype(np.uint8)


def n_bits(bits, zeros, inputs=80, outputs=256, block=32, accuracy=0):
    blocks = -(-inputs // block)
    q, scale = RANDOM.randint(0, 2**bits, (outputs, blocks, block)), scales(outputs, blocks)
    zero = RANDOM.randint(0, 2**bits, (outputs, blocks)) if zeros else 2 ** (bits - 1) + 0 * scale
    weight = ((q - zero[..., None]) * scale[..., None]).reshape(outputs, -1)[:, :inputs]
    constants = {"B": packed(q, bits), "S": scale.ravel(), "b": normal(outputs)}
    if zeros:
        constants["Z"] = (packed(zero, bits) if zeros == "packed" else np.float32(zero)).ravel()
    settings = (
        f"K={inputs}, N={outputs}, bits={bits}, block_size={block}, accuracy_level={accuracy}"
    )
    return Rounding(
        f"MatMulNBits-{bits}-{zeros}-{accuracy}",
        f'Y = com.microsoft.MatMulNBits<{settings}>(x, B, S, "{"Z" * bool(zeros)}", "", b)',
        (5, 3, inputs),
        lambda t, x: x @ floats(t, weight).T,
        constants,
        is_old=bits == 4,
    )


def bitsandbytes(kind, inputs, outputs):
    """The weight is what the runtime makes of the identity matrix."""
    size = inputs * outputs
    codes = integers(-(-size // 2), low=0, high=256, dtype=np.uint8)
    constants = {"B": codes, "S": scales(-(-size // 16)) * 50}
    settings = f"K={inputs}, N={outputs}, block_size=16, quant_type={kind}"
    nodes = f"Y = com.microsoft.MatMulBnb4<{settings}>(x, B, S)"

    def product(t, x):
        ports = f"(float[N, {inputs}] x) => (float[N, {outputs}] Y)"
        (weight,) = run(parse(nodes, ports, **constants), {"x": np.eye(inputs, dtype=np.float32)})
        return x @ floats(t, weight)

    return Rounding(f"MatMulBnb4-{kind}", nodes, (5, 3, inputs), product, constants)


def gathered(name, attributes, inputs, **constants):
    nodes = f"""e = com.microsoft.GatherBlockQuantized<block_size=16, {attributes}>({inputs})
        Y = Add(x, e)"""
    constants |= {"ids": np.array([[2, 0, -1]]), "S": scales(6, 3) * 50}
    return Rounding(name, nodes, (5, 3, 48), lambda t, x: x, constants, is_old=False)


def attention(t, x):
    q, k, v = (
        (dynamic(t, x) @ floats(t, QKV * WS[0])).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
    )
    return t.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def lstm(t, x):
    layer = t.nn.LSTM(6, 4, bias=False, batch_first=True)
    for name, levels in (("weight_ih_l0", GATES), ("weight_hh_l0", RECURRENT)):
        i, o, f, c = np.split(levels[0].T * WS[0], 4)
        getattr(layer, name).data = floats(t, np.concatenate([i, f, c, o]))
    return layer(x)[0]


W, WS, WZ = integers(128, 130), scales(130), integers(130, low=-3, high=3)
DENSE = {"W": W, "ws": WS, "wz": WZ}
WEIGHT = (W - WZ.astype(np.float32)) * WS
KERNEL, KS = integers(3, 2, 3, 3), scales(3)
CONV = {"K": KERNEL, "ks": KS, "kz": np.zeros(3, np.int8)}
BIAS = integers(130, low=-9000, high=9000, dtype=np.int32)
BLOCKS, NIBBLES, QKV = scales(4, 130) * 8, integers(128, 130, low=-8, high=8), integers(6, 24)
GATES, RECURRENT = integers(1, 6, 16), integers(1, 4, 16)
ROWS, IMAGES = (5, 3, 128), (5, 2, 4, 4)
DYNAMIC = "q, qs, qz = DynamicQuantizeLinear(x)"
EMBEDDINGS = {
    name: integers(*shape, low=0, high=255, dtype=np.uint8)
    for name, shape in {"words": (7, 8), "places": (4, 8), "gamma": (8,), "beta": (8,)}.items()
}


def dense(t, x):
    return x @ floats(t, WEIGHT)


def dynamic_dense(t, x):
    return dense(t, dynamic(t, x))


def convolved(t, x, scale):
    return t.nn.functional.conv2d(x, floats(t, KERNEL * scale), padding=1)


CASES = [
    between_grids(
        "QDQ",
        """a = DequantizeLinear(q, s, z) w = DequantizeLinear(W, ws, wz) p = MatMul(a, w)
        r = QuantizeLinear(p, ys, yz)""",
        ROWS,
        dense,
        **DENSE,
    ),
    Rounding(
        "moved levels",
        """q = com.microsoft.QuantizeLinear(x, s, z) t = Transpose<perm=[0, 1, 3, 2]>(q)
        f = Flatten(t) c = Concat<axis=1>(f, f) Y = com.microsoft.DequantizeLinear(c, s, z)""",
        IMAGES,
        lambda t, x: on_grid(t, x).transpose(2, 3).flatten(1).repeat(1, 2),
        {},
    ),
    Rounding(
        "int4 blocks",
        "w = DequantizeLinear<axis=0, block_size=32>(W, ws) n = Neg(w) Y = MatMul(x, n)",
        ROWS,
        lambda t, x: x @ floats(t, -NIBBLES * BLOCKS.repeat(32, 0)),
        {"W": NIBBLES.astype(INT4), "ws": BLOCKS},
    ),
    Rounding(
        "float8",
        """q = QuantizeLinear(x, s, e) a = DequantizeLinear(q, s, e)
        w = DequantizeLinear(W, ys) Y = MatMul(a, w)""",
        ROWS,
        lambda t, x: x.clamp(-448 * 0.013, 448 * 0.013) @ floats(t, NIBBLES * 0.021),
        {"W": NIBBLES.astype(FLOAT8), "e": np.zeros((), FLOAT8)},
        is_old=False,
    ),
    Rounding(
        "MatMulInteger",
        f"""{DYNAMIC} i = MatMulInteger(q, W, qz, wz) f = Cast<to=1>(i)
        m = Mul(qs, ws) Y = Mul(f, m)""",
        ROWS,
        dynamic_dense,
        DENSE,
    ),
    Rounding(
        "MatMulIntegerToFloat",
        f"{DYNAMIC} Y = com.microsoft.MatMulIntegerToFloat(q, W, qs, ws, qz, wz, b)",
        ROWS,
        dynamic_dense,
        DENSE | {"b": normal(130)},
    ),
    Rounding(
        "DynamicQuantizeMatMul",
        "Y = com.microsoft.DynamicQuantizeMatMul(x, W, ws, wz, b)",
        ROWS,
        dynamic_dense,
        DENSE | {"b": normal(130)},
    ),
    Rounding(
        "ConvInteger",
        f"""{DYNAMIC} i = ConvInteger<pads=[1, 1, 1, 1]>(q, K, qz, z) f = Cast<to=1>(i)
        m = Mul(qs, s) Y = Mul(f, m)""",
        IMAGES,
        lambda t, x: convolved(t, dynamic(t, x), 0.013),
        {"K": (KERNEL.astype(int) + 120).astype(np.uint8)},
    ),
    Rounding(
        "QAttention",
        f'{DYNAMIC} Y = com.microsoft.QAttention<num_heads=2>(q, W, b, qs, ws, "", qz)',
        (5, 3, 6),
        attention,
        {"W": QKV, "ws": WS[0], "b": np.zeros(24, np.float32)},
    ),
    Rounding(
        "QEmbedLayerNormalization",
        """e, n = com.microsoft.QEmbedLayerNormalization(
            ids, "", words, places, "", gamma, beta, "", s, ys, "", s, s, z, yz, "", z, z)
        Y = Add(x, e)""",
        (5, 3, 8),
        lambda t, x: x,
        EMBEDDINGS | {"ids": np.int32([[2, 0, 6]])},
    ),
    Rounding(
        "DynamicQuantizeLSTM",
        """t = Transpose<perm=[1, 0, 2]>(x)
        h = com.microsoft.DynamicQuantizeLSTM<hidden_size=4>(
            t, W, R, "", "", "", "", "", ws, wz, ws, wz)
        v = Squeeze(h, one) Y = Transpose<perm=[1, 0, 2]>(v)""",
        (5, 3, 6),
        lstm,
        {"W": GATES, "R": RECURRENT, "ws": WS[:1], "wz": np.int8([0]), "one": [1]},
    ),
    between_grids(
        "QLinearMatMul", "r = QLinearMatMul(q, s, z, W, ws, wz, ys, yz)", ROWS, dense, **DENSE
    ),
    between_grids(
        "QGemm",
        "r = com.microsoft.QGemm<transB=1>(q, s, z, W, ws, wz, b, ys, yz)",
        (5, 128),
        lambda t, x: dense(t, x) + floats(t, BIAS * WS * 0.013),
        **DENSE | {"W": W.T.copy(), "b": BIAS},
    ),
    between_grids(
        "QLinearConv",
        "r = QLinearConv<pads=[1, 1, 1, 1]>(q, s, z, K, ks, kz, ys, yz, b)",
        IMAGES,
        lambda t, x: (
            convolved(t, x, KS[:, None, None, None])
            + floats(t, BIAS[:3] * KS * 0.013)[:, None, None]
        ),
        **CONV | {"b": BIAS[:3]},
    ),
    between_grids(
        "QLinearConv-channels_last",
        """r = com.microsoft.QLinearConv<pads=[1, 1, 1, 1], channels_last=1>(
            q, s, z, K, ks, kz, ys, yz)""",
        (5, 4, 4, 2),
        lambda t, x: convolved(t, x.movedim(3, 1), KS[:, None, None, None]).movedim(1, 3),
        **CONV,
    ),
    *(
        between_grids(op, f"r = com.microsoft.QLinear{op}(q, s, z, q, s, z, ys, yz)", IMAGES, f)
        for op, f in [("Add", lambda t, x: x + x), ("Mul", lambda t, x: x * x)]
    ),
    *(
        between_grids(op, f"r = com.microsoft.QLinear{op}(q, s, z, ys, yz)", IMAGES, f)
        for op, f in [
            ("Sigmoid", lambda t, x: x.sigmoid()),
            ("LeakyRelu<alpha=0.3>", lambda t, x: t.nn.functional.leaky_relu(x, 0.3)),
            ("AveragePool<kernel_shape=[2, 2]>", lambda t, x: t.nn.functional.avg_pool2d(x, 2, 1)),
            ("GlobalAveragePool", lambda t, x: x.mean((2, 3), keepdim=True)),
        ]
    ),
    Rounding(
        "QLinearSoftmax",
        """q = QuantizeLinear(x, s, z) r = com.microsoft.QLinearSoftmax<opset=13>(q, s, z, ps, pz)
        Y = DequantizeLinear(r, ps, pz)""",
        IMAGES,
        lambda t, x: on_grid(t, x).softmax(-1),
        {"ps": np.float32(1 / 256), "pz": np.uint8(0)},
    ),
    between_grids(
        "QLinearConcat",
        "r = com.microsoft.QLinearConcat<axis=1>(ys, yz, q, s, z, q, ys, z)",
        IMAGES,
        lambda t, x: t.cat([x, x * (0.021 / 0.013)], 1),
    ),
    between_grids(
        "QLinearWhere",
        "r = com.microsoft.QLinearWhere(c, q, s, z, q, ys, z, ys, yz)",
        IMAGES,
        lambda t, x: t.where(t.tensor([True, False, False, True]), x, x * (0.021 / 0.013)),
        c=np.array([True, False, False, True]),
    ),
    *(n_bits(4, zeros) for zeros in [None, "packed", "float"]),
    n_bits(4, None, inputs=96, accuracy=4),
    n_bits(8, "packed", inputs=64),
    bitsandbytes(0, 7, 5),
    bitsandbytes(1, 130, 128),
    n_bits(2, "packed", inputs=64),
    gathered("gathered bytes", "bits=4", "T, ids, S", T=integers(6, 24, dtype=np.uint8)),
    gathered(
        "gathered bytes with zeros",
        "bits=8",
        "T, ids, S, Z",
        T=integers(6, 48, dtype=np.uint8),
        Z=integers(6, 3, dtype=np.uint8),
    ),
    gathered(
        "gathered int4",
        "gather_axis=0",
        "T, ids, S, Z",
        T=NIBBLES[:6, :48].astype(INT4),
        Z=NIBBLES[:6, :3].astype(INT4),
    ),
]
