from functools import partial

from tests.autodiff.rules.harness import case, floats

contrib = partial(case, domain="com.microsoft", opset=1, oracle="runtime")
ROWS, VECTOR = floats(2, 3, 4), floats(4)

CASES = [
    *(contrib(op, ROWS) for op in ["Gelu", "FastGelu", "QuickGelu"]),
    *(contrib(op, ROWS, VECTOR) for op in ["BiasGelu", "FastGelu"]),
    contrib("SkipLayerNormalization", ROWS, ROWS, VECTOR),
    contrib("SkipLayerNormalization", ROWS, ROWS, VECTOR, VECTOR, VECTOR, epsilon=0.1),
]
