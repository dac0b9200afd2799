from tests.autodiff.rules.harness import case, floats

END = 2**63 - 1

CASES = [
    case("Slice", floats(4, 5), [1], [3]),
    case("Slice", floats(4, 5), [0, -3], [-1, END], [0, -1]),
    case("Slice", floats(4, 5), [-9, 1], [9, 5], [0, 1], [1, 2]),
    case("Slice", floats(4, 5), [-1, 3], [-END, 0], [1, 0], [-1, -2]),
    case("Slice", floats(4, 5), [3], [9], [1]),
    case("Slice", floats(4, 5), [7], [9], [1], free=[()]),
    case("Slice", floats(4, 5), [0, 0], [4, END], [0, 1]),
    case("Pad", floats(2, 3), [1, 0, 2, 1]),
    case("Pad", floats(2, 3), [1, 2], floats(), [-1]),
    case("Pad", floats(3, 4), [-1, 1, 1, -2], oracle="runtime"),
    *(case("Pad", floats(3, 4), [2, 0, 1, 3], mode=mode) for mode in ["reflect", "edge", "wrap"]),
    case("Pad", floats(2, 3, 4), [1, 2], None, [1], mode="reflect"),
    case("Tile", floats(2, 3), [2, 3]),
    case("Tile", floats(2, 1, 3), [1, 4, 1]),
    case("Trilu", floats(2, 3, 4)),
    case("Trilu", floats(4, 3), -1, upper=0),
    case("ReverseSequence", floats(4, 3, 2), [4, 1, 3]),
    case("ReverseSequence", floats(2, 4), [2, 4], batch_axis=0, time_axis=1),
]
