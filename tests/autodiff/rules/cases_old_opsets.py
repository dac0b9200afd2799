from functools import partial

import numpy as np

from tests.autodiff.rules.harness import case, floats

old = partial(case, opset=9, oracle="runtime")
DOUBLE = np.float32([1, 1, 2, 2])

CASES = [
    *(old("Upsample", floats(1, 2, 3, 4), DOUBLE, mode=mode) for mode in ["nearest", "linear"]),
    old("Resize", floats(1, 2, 3, 4), DOUBLE, mode="linear", opset=10),
    old("Scatter", floats(3, 4), [[0, 1], [2, 1]], floats(2, 2), axis=1),
    old("GroupNormalization", floats(2, 4, 3), floats(2), floats(2), num_groups=2, opset=18),
    old("Softmax", floats(2, 3, 4)),
    old("Clip", floats(4, 4), min=-1.0, max=1.0),
    old("Pad", floats(2, 3), pads=[1, 0, 1, 2], value=2.0),
    old("Slice", floats(4, 5), starts=[1], ends=[3], axes=[1]),
    old("TopK", floats(3, 5), k=2, outputs=2),
]
