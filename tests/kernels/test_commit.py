"""The update in place, and several steps in one call, against the standard graph."""

from copy import copy

import numpy as np
import pytest

from ortdata import Trainer, losses, optim
from ortdata._backends import BOUNDS, COUNTERS, STARTS, Library
from ortdata._step import scalar_table, step_graph
from ortdata._step.signature import Field
from ortdata._step.terms import TARGET
from tests.kernels.engines import Refusal
from tests.kernels.running import kernels_in
from tests.models import assert_same_parameters, blobs, mlp

X, Y = blobs(35)
ROWS, STARTS_OF_BATCHES = 7, np.array([28, 0, 14, 7])
OPTIMIZERS = [
    optim.Adam(0.01),
    optim.AdamW(0.01),
    optim.SGD(0.1, momentum=0.9),
    optim.ClipByGlobalNorm(optim.RMSprop(0.01), 0.1),
]


class DampedAdam(optim.Adam):
    def update(self, weight, grad, slots, factors):
        weight, slots = super().update(weight, grad, slots, factors)
        return weight - slots["first"] * slots["second"], slots


def trainer_of(optimizer, kernels, **options):
    penalty = losses.L2(0.01)
    model = mlp(hidden=131)
    return Trainer(model, "cross_entropy", optimizer, penalty=penalty, kernels=kernels, **options)


def take_steps(engine, trainer, X=X, starts=STARTS_OF_BATCHES):
    """Run the trainer's own step on the engine, which writes to the trainer's state."""
    recipe, state = trainer._recipe, trainer._state
    fields = Field("X", X.dtype, (ROWS, 4)), Field(TARGET, Y.dtype, (ROWS,))
    backend = copy(trainer._model.backend)
    backend.library, backend.threads = Library("", False), 2
    model = backend.compile(step_graph(recipe, fields), fields).model
    assert "commit" in kernels_in(model)
    table = scalar_table(recipe.optimizer, recipe.layout, 0, 1.0)
    feeds = {name: table[name].copy() for name in table.dtype.names} | state.sides[0]
    feeds |= {name: state.bookkeeping[name] for name in (BOUNDS, COUNTERS)}
    return engine.run(model, feeds | {"X": X, TARGET: Y, STARTS: starts}, 2)[0]


def standard_steps(trainer, starts):
    return [trainer.step(X[start : start + ROWS], Y[start : start + ROWS]) for start in starts]


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda each: type(each).__name__)
def test_steps_in_one_call_equal_standard_steps(engine, optimizer):
    ours, theirs = trainer_of(optimizer, "native"), trainer_of(optimizer, "standard")
    found = take_steps(engine, ours)
    np.testing.assert_allclose(found, standard_steps(theirs, STARTS_OF_BATCHES), rtol=1e-5)
    assert ours.steps == 4
    assert_same_parameters(ours, theirs, 1e-5)


def test_the_product_of_two_results_of_one_operation_is_no_square():
    ours, theirs = (trainer_of(DampedAdam(0.01), kernels) for kernels in ("native", "standard"))
    for trainer in (ours, theirs):
        trainer.step(X, Y)
    assert_same_parameters(ours, theirs, 1e-5)


def test_products_in_bfloat16_equal_those_of_rounded_operands(engine):
    ours, theirs = (
        trainer_of(optim.SGD(0.1), k, precision="bfloat16") for k in ("native", "standard")
    )
    take_steps(engine, ours, starts=STARTS_OF_BATCHES[:1])
    standard_steps(theirs, STARTS_OF_BATCHES[:1])
    assert_same_parameters(ours, theirs, 1e-5)


def test_a_step_that_is_not_finite_changes_nothing_and_ends_the_call(engine):
    ours, theirs = (trainer_of(optim.Adam(0.01), kernels) for kernels in ("native", "standard"))
    spoilt = X.copy()
    spoilt[14] = np.nan
    take_steps(engine, ours, spoilt)
    standard_steps(theirs, STARTS_OF_BATCHES[:2])
    assert ours._state.bookkeeping[COUNTERS].tolist() == [2, 1]
    assert_same_parameters(ours, theirs, 1e-5)


def test_an_update_that_would_overflow_one_weight_changes_none(engine):
    trainer = trainer_of(optim.SGD(3e38), "native")
    parameters = trainer.get_parameters()
    last = next(name for name in reversed(parameters) if parameters[name].ndim == 2)
    trainer.set_parameters({last: parameters[last] * 1000})
    before = trainer.get_parameters()
    assert np.isfinite(take_steps(engine, trainer)[0])
    assert trainer.steps == 0
    assert_same_parameters(trainer, before)


@pytest.mark.parametrize("start", [-1, 29])
def test_a_batch_outside_its_block_is_refused(engine, start):
    with pytest.raises(Refusal, match="more rows"):
        take_steps(engine, trainer_of(optim.Adam(), "native"), starts=np.array([0, start]))
