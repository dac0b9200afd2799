from tests.autodiff.rules.harness import case, floats

CASES = [
    case("LayerNormalization", floats(2, 3, 4), floats(4), floats(4)),
    case("LayerNormalization", floats(2, 3, 4), floats(4), floats(4), free=[(0, 1)]),
    case("LayerNormalization", floats(2, 3, 4), floats(3, 4), axis=1, epsilon=0.1),
    case("LayerNormalization", floats(3, 4), floats(4), floats(4), outputs=3),
    case("RMSNormalization", floats(2, 3, 4), floats(4), opset=23),
    case("RMSNormalization", floats(2, 3, 4), floats(3, 4), opset=23, axis=-2, epsilon=0.1),
    case("LpNormalization", floats(3, 4)),
    case("LpNormalization", floats(3, 4), axis=0, p=1, oracle="runtime"),
]
