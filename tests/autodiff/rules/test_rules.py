from importlib import import_module
from pathlib import Path

import pytest

from ortdata._autodiff.rules import LOWERINGS, RULES
from tests.autodiff.rules.harness import check

CASES = [
    case
    for path in sorted(Path(__file__).parent.glob("cases_*.py"))
    for case in import_module(f"tests.autodiff.rules.{path.stem}").CASES
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradient_equals_finite_differences(case):
    check(case, open_shapes=False)
    check(case, open_shapes=True)


def test_every_rule_has_a_case():
    tabled = {("", op) for op in RULES} | set(LOWERINGS)
    assert tabled - {(case.domain, case.op) for case in CASES} == set()
