"""A small file that asks for very much either works, or is refused at a stated limit."""

import numpy as np
import pytest

from ortdata import Trainer
from tests.importer.files import normal, parse

X = normal(2, 3)
MEAN = "m = ReduceMean<keepdims = 0>(big) Y = Mul(Z, m)"


@pytest.mark.parametrize(
    "body",
    [
        f"big = Expand(Z, shape) {MEAN}",
        f"big = Tile(Z, repeats) {MEAN}",
        f"f = Reshape(Z, row) a = Tile(f, long) b = Transpose(a) big = Add(a, b) {MEAN}",
        """Y = Loop(count, "", Z) <body = cell (int64 i, bool go, float[N, 3] h)
            => (bool on, float[N, 3] g) { on = Identity(go) g = Tanh(h) }>""",
        f"""s = ReduceSum<keepdims = 0>(Z) c = Less(s, s) big = If(c) <
            then_branch = yes () => (float[A, B, C, D] a) {{ a = Expand(Z, shape) }},
            else_branch = no () => (float[A, B, C, D] b) {{ b = Expand(Z, shape) }}> {MEAN}""",
    ],
    ids=["expand", "tile", "broadcast", "loop", "in a branch"],
)
def test_a_vast_computation_is_refused(body):
    sizes = {"shape": [10**6, 10**6, 1, 1], "repeats": [10**6] * 2, "count": 10**12}
    model = parse(f"Z = Mul(X, W) {body}", W=(3,), row=[1, -1], long=[1, 10**6], **sizes)
    with pytest.raises(ValueError, match="but the limit is"):
        Trainer(model).step(X, X)


@pytest.mark.parametrize("link", ["Identity", "Softmax", "LogSoftmax"])
def test_a_loss_looks_through_a_chain_of_any_length(link):
    def loss(count):
        chain = " ".join(f"g{k + 1} = Gather<axis = 1>(g{k}, turn)" for k in range(count))
        body = f"Z = Mul(X, W) g0 = {link}(Z) {chain} Y = Identity(g{count})"
        trainer = Trainer(parse(body, W=(3,), turn=[1, 2, 0]), "cross_entropy", kernels="standard")
        return trainer.evaluate((X, np.array([0, 1])))

    assert loss(1500) == pytest.approx(loss(0))


# onnxruntime 1.19 itself does not finish loading so many nested branches.
@pytest.mark.stock_only
def test_a_long_chain_of_branches_is_not_traced_twice_for_each():
    body = "r0 = Sigmoid(Z)"
    for k in range(1, 25):
        body = f"""r{k} = If(c) <then_branch = yes () => (float[N, 3] a{k}) {{ a{k} = Sigmoid(X) }},
            else_branch = no () => (float[N, 3] r{k - 1}) {{ {body} }}>"""
    start = "Z = Mul(X, W) s = ReduceSum<keepdims = 0>(X) c = Less(s, s)"
    trainer = Trainer(parse(f"{start} {body} Y = Identity(r24)", W=(3,)), "binary_cross_entropy")
    wanted = np.logaddexp(0, X * trainer.get_parameters()["W"]).mean()
    assert trainer.evaluate((X, 0 * X)) == pytest.approx(wanted, rel=1e-5)
