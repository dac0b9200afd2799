from functools import partial

from tests.autodiff.rules.harness import case, floats

blocked = partial(case, domain="com.microsoft.nchwc", opset=1, oracle="runtime", free=[(0, 2, 3)])
small = partial(floats, low=-0.3, high=0.3)
# Enough channels for two blocks on any processor.
IMAGES, WINDOW = floats(2, 32, 3, 2), {"kernel_shape": [2, 2]}

CASES = [
    blocked("ReorderInput", floats(2, 20, 3, 2)),
    blocked("ReorderInput", floats(2, 3, 2, 20), channels_last=1, free=[(0, 1, 2)]),
    blocked("ReorderOutput", IMAGES, channels=27),
    blocked("ReorderOutput", IMAGES, channels=32, channels_last=1),
    blocked("Conv", IMAGES, small(32, 32, 2, 2), small(32), small(2, 32, 2, 1), activation="Tanh"),
    blocked("Conv", IMAGES, small(32, 1, 3, 3), group=32, pads=[1, 1, 1, 1]),
    blocked("Conv", floats(2, 3, 4, 4), small(32, 3, 2, 2), small(32), strides=[2, 2]),
    blocked("AveragePool", IMAGES, **WINDOW),
    blocked("MaxPool", floats(1, 32, 3, 2, low=-9.0, high=9.0), **WINDOW),
    blocked("GlobalAveragePool", IMAGES),
    blocked("GlobalMaxPool", floats(1, 32, 3, 2, low=-9.0, high=9.0)),
    blocked("Upsample", IMAGES, scales=[1, 1, 2, 3], free=[(0,)]),
]
