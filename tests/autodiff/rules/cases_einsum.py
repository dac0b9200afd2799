from tests.autodiff.rules.harness import case, floats

EQUATIONS = {
    "ij,jk->ik": [(2, 3), (3, 4)],
    "bhqd, bhkd -> bhqk": [(2, 2, 3, 4), (2, 2, 5, 4)],
    "kj,ij": [(2, 3), (4, 3)],
    "...ij,...jk->...ki": [(2, 1, 2, 3), (3, 3, 4)],
    "i...j,j": [(2, 3, 4), (4,)],
    "i,i->": [(3,), (3,)],
    "i,j->ji": [(2,), (3,)],
    ",ij->j": [(), (2, 3)],
    "ab,bc,cd,b->da": [(2, 3), (3, 4), (4, 2), (3,)],
    "abc,cd->a": [(2, 3, 4), (4, 2)],
    "ijk->ki": [(2, 3, 4)],
    "iji->ji": [(3, 2, 3)],
    "ii": [(3, 3)],
}

CASES = [
    *(
        case("Einsum", *(floats(*shape) for shape in shapes), equation=equation)
        for equation, shapes in EQUATIONS.items()
    ),
    case("Einsum", floats(2, 1), floats(3, 4), equation="ij,jk->ik", free=[(0,), (0, 1)]),
]
