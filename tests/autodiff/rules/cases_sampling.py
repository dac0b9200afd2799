import numpy as np

from tests.autodiff.rules.harness import case, floats

GRID = floats(2, 2, 3, 2, low=-1.6, high=1.7)
PLACES = np.array([[[0, 3, 3]]])


def grid_sample(mode, padding, aligned, **more):
    settings = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    return case("GridSample", floats(2, 2, 3, 4), GRID, **settings, **more)


CASES = [
    grid_sample("linear", "zeros", 0),
    grid_sample("linear", "reflection", 1),
    grid_sample("nearest", "border", 0),
    # The reference computes its cubic weights in float32.
    grid_sample("cubic", "reflection", 0, oracle="runtime"),
    grid_sample("cubic", "zeros", 1, oracle="runtime"),
    case("Col2Im", floats(2, 8, 6), [4, 3], [2, 2], strides=[2, 1], pads=[1, 0, 1, 0], free=([0],)),
    case("Col2Im", floats(1, 4, 3), [5, 1], [2, 1], dilations=[2, 1], free=([0],)),
    case("MaxUnpool", floats(1, 1, 3), PLACES, kernel_shape=[2], strides=[2], free=()),
]
