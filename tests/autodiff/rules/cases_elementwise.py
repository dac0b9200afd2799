import numpy as np

from tests.autodiff.rules.harness import case, floats

ANYWHERE = "Abs Asinh Atan Cos Cosh Erf Exp Neg Sin Sinh Ceil Floor Round Sign"
BROADCASTS = [((3, 4), (3, 4)), ((2, 3, 4), (4,)), ((3, 1), (1, 4)), ((), (2, 3)), ((1, 1), (3, 2))]

CASES = [
    *(
        case(op, floats(3, 4), oracle="runtime" if op == "Erf" else "reference")
        for op in ANYWHERE.split()
    ),
    *(case(op, floats(3, 4, low=-0.9, high=0.9)) for op in ["Acos", "Asin", "Atanh", "Tan"]),
    *(case(op, floats(3, 4, low=1.2)) for op in ["Acosh", "Log", "Reciprocal", "Sqrt"]),
    *(
        case(op, floats(*a), floats(*b, low=0.5))
        for op in ["Add", "Sub", "Mul", "Div", "Max", "Min"]
        for a, b in BROADCASTS
    ),
    *(case(op, floats(2, 3), floats(3), floats(2, 1)) for op in ["Sum", "Max", "Min"]),
    case("Mean", floats(2, 3), floats(3), floats(2, 1)),
    case("Pow", floats(3, 4, low=0.5), floats(4)),
    case("Pow", floats(3, 4), 2.0),
    case("Pow", floats(3, 4), 3),
    case("Pow", 2.0, floats(3, 4)),
    case("Cast", floats(3, 4), to=11),
    case("Mod", floats(3, 4, low=-5, high=5), floats(4, low=0.7), fmod=1),
    case("Clip", floats(4, 4), -1.0, 1.0),
    case("Clip", floats(4, 4), None, floats(low=0.99, high=1.01)),
    case("Clip", floats(4, 4), floats(low=-1.01, high=-0.99), floats(low=0.99, high=1.01)),
    case("Where", np.array([[True], [False], [True]]), floats(3, 4), floats(4)),
]
