from tests.autodiff.rules.harness import case, floats

CASES = [
    case("Identity", floats(2, 3)),
    case("Reshape", floats(2, 3, 4), [0, -1, 2]),
    case("Flatten", floats(2, 3, 4), axis=2),
    case("Squeeze", floats(2, 1, 4), [1]),
    case("Unsqueeze", floats(2, 3), [0, -1]),
    case("Expand", floats(3, 1), [2, 1, 4]),
    case("Transpose", floats(2, 3, 4), perm=[1, 2, 0]),
    case("Transpose", floats(2, 3, 4)),
    case("Concat", floats(2, 3), floats(2, 1), floats(2, 2), axis=-1),
    case("Split", floats(2, 5), [2, 3], outputs=2, axis=1),
    case("Split", floats(5, 2), outputs=3, num_outputs=3),
]
