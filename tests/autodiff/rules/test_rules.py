from importlib import import_module
from pathlib import Path

import pytest

from ortdata._autodiff.rules import LOWERINGS, RULES
from tests.autodiff.rules.harness import check
from tests.autodiff.rules.rounding import CASES as ROUNDING
from tests.autodiff.rules.test_fused import CASES as LATER_FUSED
from tests.autodiff.rules.test_random import OPERATORS as RANDOM

CASES = [
    case
    for path in sorted(Path(__file__).parent.glob("cases_*.py"))
    for case in import_module(f"tests.autodiff.rules.{path.stem}").CASES
]


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=pytest.mark.stock_only if c.needs_new_onnx else ()) for c in CASES],
    ids=str,
)
def test_gradient_equals_finite_differences(case):
    check(case, dynamic_shapes=False)
    check(case, dynamic_shapes=True)


def test_every_rule_has_a_case():
    tabled = {("", op) for op in RULES} | set(LOWERINGS)
    # Rounding and sampling have no finite differences.
    rounding = {(node.domain, node.op_type) for each in ROUNDING for node in each.model.graph.node}
    random = {("", op) for op in RANDOM}
    assert (
        tabled - rounding - random - {(case.domain, case.op) for case in CASES + LATER_FUSED}
        == set()
    )
