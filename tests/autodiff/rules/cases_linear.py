from tests.autodiff.rules.harness import case, floats

MATMULS = [
    ((3, 4), (4, 5)),
    ((2, 3, 4), (4, 5)),
    ((3, 4), (2, 4, 5)),
    ((2, 1, 3, 4), (3, 4, 2)),
    ((4,), (2, 4, 3)),
    ((2, 3, 4), (4,)),
    ((4,), (4,)),
]

CASES = [
    *(case("MatMul", floats(*a), floats(*b)) for a, b in MATMULS),
    case("MatMul", floats(2, 3, 4), floats(4, 5), free=[(0, 1)]),
    case("Gemm", floats(3, 4), floats(4, 5)),
    case("Gemm", floats(3, 4), floats(4, 5), floats(5), alpha=0.5, beta=2.0),
    case("Gemm", floats(4, 3), floats(4, 5), floats(3, 1), transA=1),
    case("Gemm", floats(3, 4), floats(5, 4), floats(), transB=1),
    case("Gemm", floats(4, 3), floats(5, 4), floats(3, 5), transA=1, transB=1),
]
