from tests.autodiff.rules.harness import case, floats

WEIGHTS = [0.5, 1.0, 2.0]

CASES = [
    each
    for op in ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"]
    for each in [
        case(op, floats(4, 3), [0, 2, 2, 1]),
        case(op, floats(4, 3), [0, -100, 2, 1], WEIGHTS, ignore_index=-100),
        case(op, floats(2, 3, 2), [[0, 1], [2, 1]], WEIGHTS, reduction="none"),
        case(op, floats(2, 3, 2), [[0, 1], [2, 1]], reduction="sum", ignore_index=1),
    ]
] + [case("SoftmaxCrossEntropyLoss", floats(2, 3), [0, 2], outputs=2)]
