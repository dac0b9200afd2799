from tests.autodiff.rules.harness import case, floats

PLAIN = "Celu Elu HardSigmoid HardSwish LeakyRelu Relu Selu Shrink Sigmoid Softplus Softsign Tanh"

CASES = [
    *(case(op, floats(4, 4, low=-4, high=4)) for op in PLAIN.split()),
    *(case(op, floats(4, 4), alpha=0.5) for op in ["Celu", "Elu", "LeakyRelu", "ThresholdedRelu"]),
    case("Selu", floats(4, 4), alpha=0.7, gamma=2.0),
    case("HardSigmoid", floats(4, 4), alpha=0.5, beta=0.25),
    case("Gelu", floats(4, 4), oracle="runtime"),
    case("Gelu", floats(4, 4), approximate="tanh"),
    case("PRelu", floats(2, 3, 4), floats(3, 1)),
    case("Hardmax", floats(3, 4)),
    case("Mish", floats(4, 4, low=-4, high=4)),
    case("Swish", floats(4, 4), opset=24, alpha=1.5),
    *(case(op, floats(2, 3, 4), axis=axis) for op in ["Softmax", "LogSoftmax"] for axis in [1, -1]),
]
