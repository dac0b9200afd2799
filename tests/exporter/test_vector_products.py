import numpy as np
import pytest

from ortdata import Trainer
from tests.importer.files import normal, parse, run


@pytest.mark.parametrize("opset", [9, 21])
@pytest.mark.parametrize(
    ("ending", "formula"),
    [
        ("Y = MatMul(T, w)", lambda t, w: t @ w),
        ("Y = MatMul(w, T)", lambda t, w: w @ t),
        ("v = Tanh(w) R = Relu(T) Y = MatMul(R, v)", lambda t, w: t.clip(0) @ np.tanh(w)),
    ],
)
def test_a_transposed_product_with_a_vector_is_right_under_a_default_session(
    ending, formula, opset
):
    ports = "(float[N, 4, 4] X) => (float[N, 4] Y)"
    trainer = Trainer(parse(f"T = Transpose<perm = [0, 2, 1]>(X) {ending}", ports, opset, w=(4,)))
    X = normal(3, 4, 4)
    trainer.step(X, normal(3, 4))
    wanted = formula(X.transpose(0, 2, 1), trainer.get_parameters()["w"])
    np.testing.assert_allclose(trainer.predict(X), wanted, atol=1e-5)
    np.testing.assert_allclose(run(trainer.to_onnx(), X)[0], wanted, atol=1e-5)
