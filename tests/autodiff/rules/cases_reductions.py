import numpy as np

from tests.autodiff.rules.harness import case, floats, on_new_onnx

ANYWHERE = "Sum Mean SumSquare L1 L2 LogSumExp Max Min Prod"
AXES = [(None, 0), (None, 1), ([1], 0), ([-1, 0], 1)]

CASES = [
    *(
        case(f"Reduce{op}", floats(2, 3, 2), axes, keepdims=keepdims)
        for op in ANYWHERE.split()
        for axes, keepdims in AXES
    ),
    *(case("ReduceLogSum", floats(2, 3, 4, low=0.5), axes, keepdims=keep) for axes, keep in AXES),
    case("ReduceSum", floats(2, 3), np.zeros(0, np.int64), noop_with_empty_axes=1),
    case("CumSum", floats(3, 4), 0),
    case("CumSum", floats(3, 4), -1, exclusive=1, reverse=1),
]
CASES += [
    on_new_onnx(case("MeanVarianceNormalization", floats(3, 2, 2, 2))),
    *(
        case("CumProd", floats(2, 5), 1, exclusive=e, reverse=r, opset=26, free=([0],))
        for e, r in [(0, 0), (1, 1)]
    ),
]
