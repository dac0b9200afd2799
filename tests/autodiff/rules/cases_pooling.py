from tests.autodiff.rules.harness import case, floats

WINDOWS = [
    ((2, 2, 7), {"kernel_shape": [3]}),
    ((2, 2, 5, 6), {"kernel_shape": [2, 2], "strides": [2, 2]}),
    ((2, 2, 5, 6), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 1, 2]}),
    ((2, 2, 6, 5), {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1}),
    ((2, 2, 6, 5), {"kernel_shape": [3, 2], "strides": [2, 1], "auto_pad": "SAME_UPPER"}),
    ((2, 2, 6, 5), {"kernel_shape": [3, 2], "strides": [2, 1], "auto_pad": "SAME_LOWER"}),
    ((1, 2, 6, 5), {"kernel_shape": [2, 2], "dilations": [2, 1]}),
    ((1, 2, 3, 4, 4), {"kernel_shape": [2, 2, 3]}),
]

CASES = [
    *(
        case(op, floats(*shape), oracle="runtime", **window)
        for op in ["MaxPool", "AveragePool", "LpPool"]
        for shape, window in WINDOWS
    ),
    case("MaxPool", floats(2, 2, 4, 5), kernel_shape=[2, 3], outputs=2, oracle="runtime"),
    case(
        "MaxPool",
        floats(2, 2, 4, 5),
        kernel_shape=[2, 3],
        outputs=2,
        storage_order=1,
        oracle="runtime",
    ),
    case("AveragePool", floats(2, 2, 4, 5), kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    case("LRN", floats(2, 5, 2, 3), size=3, alpha=0.7, beta=0.6, bias=2.0, oracle="runtime"),
    case("LpPool", floats(2, 2, 6), kernel_shape=[2], p=3, oracle="runtime"),
    *(
        case(op, floats(*shape), oracle="runtime")
        for op in ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"]
        for shape in [(2, 3, 4), (2, 3, 4, 2)]
    ),
]
