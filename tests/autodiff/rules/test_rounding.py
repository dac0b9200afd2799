import numpy as np
import pytest
import torch

from ortdata import Trainer
from tests.autodiff.rules.rounding import CASES
from tests.importer.files import normal, parse, run


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, id=c.name, marks=[] if c.is_old else pytest.mark.stock_only) for c in CASES],
)
def test_the_value_is_the_runtimes_and_the_gradient_is_straight_through(case):
    trainer = Trainer(case.model, lambda p, upstream: p * upstream, threads=1)
    assert set(trainer.trainable) <= {"gain", "b"}
    X = normal(*case.shape, seed=3)
    (expected,) = run(case.model, X)
    # Where a sum lies between two levels, the runtime's integers may round it the other way.
    error = abs(trainer.predict(X) - expected)
    assert np.mean(error > 1e-4) < 0.02 or (case.name == "QLinearSoftmax" and error.max() < 0.005)
    assert error.max() < 0.022

    upstream = normal(*expected.shape, seed=4)
    gain = torch.tensor(trainer.get_parameters()["gain"], requires_grad=True)
    (case.function(torch, torch.tensor(X) * gain) * torch.tensor(upstream)).mean().backward()
    found = trainer.gradients(X, upstream)[1]["gain"]
    np.testing.assert_allclose(found, gain.grad, atol=1e-3 * gain.grad.abs().max())


def test_integer_arithmetic_on_levels_is_named_and_not_taken_for_a_constant():
    body = """Z = Mul(X, W) q = QuantizeLinear(Z, s) r = BitwiseNot(q)
        D = DequantizeLinear(r, s) Y = Add(D, Z)"""
    trainer = Trainer(parse(body, W=(3,), s=np.float32(0.1)))
    with pytest.raises(NotImplementedError, match="BitwiseNot of uint8"):
        trainer.step(normal(4, 3), normal(4, 3))
