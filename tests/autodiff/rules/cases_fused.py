from functools import partial

import numpy as np

from tests.autodiff.rules.harness import case, floats

contrib = partial(case, domain="com.microsoft", opset=1, oracle="runtime")
ROWS, VECTOR, IMAGE = floats(2, 3, 4), floats(4), floats(2, 2, 4, 4)
IDS, SEGMENTS = np.int32([[1, 4, 1], [0, 2, 3]]), np.int32([[0, 0, 1], [1, 1, 0]])
TABLES = floats(5, 4), floats(6, 4)
embed = partial(contrib, "EmbedLayerNormalization", outputs=2, free=[])
conv = partial(contrib, "FusedConv", IMAGE, floats(3, 2, 3, 3), floats(3), free=[(0, 2, 3)])

CASES = [
    *(contrib(op, ROWS) for op in ["Gelu", "FastGelu", "QuickGelu"]),
    *(contrib(op, ROWS, VECTOR) for op in ["BiasGelu", "FastGelu"]),
    contrib("SkipLayerNormalization", ROWS, ROWS, VECTOR),
    contrib("SkipLayerNormalization", ROWS, ROWS, VECTOR, VECTOR, VECTOR, epsilon=0.1),
    contrib("SkipSimplifiedLayerNormalization", ROWS, ROWS, VECTOR, epsilon=0.1),
    case("SimplifiedLayerNormalization", ROWS, VECTOR, oracle="runtime", epsilon=0.1),
    embed(IDS, None, *TABLES, None, VECTOR, VECTOR),
    embed(IDS, SEGMENTS, *TABLES, floats(2, 4), VECTOR, VECTOR, SEGMENTS, IDS, outputs=3),
    contrib("FusedMatMul", ROWS, floats(2, 5, 4), transB=1, alpha=0.5),
    contrib("FusedMatMul", floats(4, 2, 3), floats(2, 4, 5), transA=1, transBatchA=1),
    contrib("TransposeMatMul", ROWS, floats(3, 5), transA=1),
    contrib("FusedGemm", floats(3, 4), floats(2, 4), floats(2), transB=1, activation="Tanh"),
    contrib("FusedGemm", floats(3, 4), floats(4, 2), activation="Elu", activation_alpha=0.5),
    conv(activation="Sigmoid", strides=[2, 1], pads=[1, 1, 1, 1]),
    conv(floats(2, 3, 2, 2), activation="LeakyRelu", activation_params=[0.3]),
    conv(activation="Clip", activation_params=[-1.0, 6.0]),
]
