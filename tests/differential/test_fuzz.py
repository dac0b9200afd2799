"""A quick set of what `make fuzz` runs, and the faults that such runs have found."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

from ortdata._autodiff.rules import RULES, Rule
from tests.differential.fuzz import Case, _agree, check, complaint, outcome, shrunk
from tests.exported.torch_oracle import assert_gradients_match, export, with_distinct_weights

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("seed", range(1, 16))
def test_a_random_module_trains_as_in_torch(seed):
    check(Case.draw(seed))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24, 76))
def test_more_modules_and_both_exporters(seed):
    assert outcome(Case.draw(seed)) in ("passed", "skipped")


def test_a_layer_stays_one_if_it_is_applied_twice_after_another_of_its_name():
    check(Case(0, (("convolution", 78), ("applied_twice", 147)), ((2, 6),) * 2, width=2))


@pytest.mark.stock_only
def test_a_first_state_of_one_number_stays_one_in_a_batch_that_stays_fixed():
    blocks, options = (("learnt_first_state", 336),), {"dynamic": (), "mask": "causal"}
    check(Case(3975, blocks, ((2, 5),) * 2, "dynamo", 1, "cross_entropy", **options))


@pytest.mark.stock_only
def test_a_wrong_rule_is_found_and_shrunk_to_its_block(monkeypatch):
    def fails(case):
        return outcome(case, ["standard"]).startswith("AssertionError")

    monkeypatch.setitem(
        RULES, "Pad", Rule(lambda node, grad: (grad.op("Pad", -node.inputs[1]) * 1.01,))
    )
    padded = next(
        ("padded", n)
        for n in range(9)
        if fails(Case(0, (("linear", 0), ("padded", n)), ((2, 3),) * 2))
    )
    case = Case(1, (("linear", 0), padded, ("activation", 1)), ((2, 3),) * 3, weighted=True)
    assert [name for name, _ in shrunk(case, fails).blocks] == ["linear", "padded"]


def test_a_run_fails_if_it_skips_too_much():
    assert complaint(Counter({("dynamo", "skipped"): 1}))
    counts = Counter({("torchscript", "passed"): 950, ("torchscript", "skipped"): 50})
    assert complaint(counts) is None
    assert "40 modules of the dynamo" in complaint(counts + Counter({("dynamo", "skipped"): 40}))


def test_the_steps_before_an_overflow_are_compared():
    wanted = [(1.0, np.ones(2)), (np.inf, np.ones(2)), (np.ones(2),)]
    assert _agree([wanted[0], (np.nan,)], wanted, wanted)
    assert not _agree([(1.1, np.ones(2)), (np.nan,)], wanted, wanted)
    assert not _agree([(np.nan,)], wanted, wanted)
    assert not _agree([wanted[0], wanted[0], wanted[2]], wanted, wanted)


class TwoLayers(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.a, self.b, self.formula = nn.Linear(4, 4), nn.Linear(4, 4), formula

    def forward(self, x):
        return self.formula(self.a(x), self.b)


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        (lambda h, b: h + h * b(h).sigmoid(), [(1, 5)]),
        (lambda h, b: b(h[:, ::2]), [(2, 6), (2, 8)]),
        (lambda h, b: b(h[:, ::2]), [(1, 8194)]),
    ],
)
def test_graphs_that_an_optimizer_broke(formula, shapes):
    module = with_distinct_weights(TwoLayers(formula))
    model = export(module, torch.randn(2, 5, 4), "torchscript", free=(0, 1))
    assert_gradients_match(module, model, [torch.randn(*shape, 4) for shape in shapes])


def test_a_position_table_that_is_resized_between_two_transposes():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(1, 3, 3, 4))

        def forward(self, x):
            planes = nn.functional.interpolate(
                self.table.permute(0, 3, 1, 2), x.shape[1:3], mode="bicubic"
            )
            return x + planes.permute(0, 2, 3, 1)

    module, inputs = Positions(), [torch.randn(2, n, 5, 4) for n in (5, 4)]
    model = export(module, inputs[0], "torchscript", free=(0, 1))
    assert_gradients_match(module, model, inputs)
