import numpy as np

from tests.autodiff.rules.harness import case, floats

CASES = [
    case("Gather", floats(4, 3), [[0, 3, -1], [0, 0, -3]]),
    case("Gather", floats(2, 4, 3), np.int32([1, 1, -2]), axis=1),
    case("Gather", floats(2, 4), [3, 0, 3], axis=-1),
    *(case("Gather", floats(2, 4, 3), index, axis=1) for index in [0, 2, -1, [-3]]),
    case("GatherElements", floats(3, 4), [[0, 0], [-1, 3], [2, 1]], axis=1, oracle="runtime"),
    case("GatherElements", floats(3, 4), [[0, 2, -1], [0, 1, 2]], oracle="runtime"),
    case("GatherND", floats(3, 4, 2), [[0, 1], [-1, -1], [0, 1], [2, 3]]),
    case("GatherND", floats(3, 2), [[[0], [2]], [[-1], [0]]]),
    case("GatherND", floats(2, 3, 2), [[[1], [1]], [[0], [-1]]], batch_dims=1, oracle="runtime"),
    case("TopK", floats(3, 5), [2], outputs=2),
    case("TopK", floats(4, 3), [3], outputs=2, axis=0, largest=0),
    case("Compress", floats(3, 4), [True, False, True], axis=-1),
    case("Compress", floats(2, 3), [False, True, True, False, True]),
]
CASES += [case("Unique", floats(2, 3))]
