from tests.autodiff.rules.harness import case, floats

REDUCTIONS = ["add", "mul", "max", "min"]

CASES = [
    case("ScatterElements", floats(3, 4), [[0, -1], [2, 1]], floats(2, 2), axis=1),
    *(
        case("ScatterElements", floats(3, 2), [[0, -1], [0, 2], [1, 2]], floats(3, 2), reduction=r)
        for r in REDUCTIONS
    ),
    case("TensorScatter", floats(2, 4, 3), floats(2, 2, 3), [1, 3], mode="circular", opset=24),
    case("ScatterND", floats(3, 4), [[0, 1], [-1, -2]], floats(2)),
    case("ScatterND", floats(3, 2, 2), [[[2]], [[0]]], floats(2, 1, 2, 2)),
    *(
        case("ScatterND", floats(3, 2), [[0], [-1], [0], [2]], floats(4, 2), reduction=r)
        for r in REDUCTIONS
    ),
]
