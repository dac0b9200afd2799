import numpy as np

from tests.autodiff.rules.harness import case, floats

AFFINE = floats(4), floats(4)
RUNNING = np.linspace(-1, 1, 4), np.linspace(0.5, 2, 4)
SHAPES = [(5, 4), (3, 4, 5), (2, 4, 3, 2), (2, 4, 32, 16)]

CASES = [
    *(
        case("BatchNormalization", floats(*shape), *AFFINE, floats(4), floats(4, low=0.5))
        for shape in SHAPES
    ),
    *(
        case("BatchNormalization", floats(*shape), *AFFINE, *RUNNING, training_mode=1)
        for shape in SHAPES
    ),
    *(case("InstanceNormalization", floats(*shape), *AFFINE, epsilon=0.1) for shape in SHAPES[1:]),
    *(
        case("GroupNormalization", floats(*shape), *AFFINE, num_groups=2, oracle="runtime")
        for shape in SHAPES[1:]
    ),
]
