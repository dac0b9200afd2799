import numpy as np
import pytest

from ortdata import Trainer
from tests.importer.files import assert_trains, normal, parse

X = normal(5, 3)
BRANCHES = """If(c) <
    then_branch = yes () => (float[N, 3] a) { a = Softmax(Z) },
    else_branch = no () => (float[N, 3] b) { b = Mul(Z, Z) }>"""
BY_SHAPE = "s = Shape(X) n = Gather(s, zero) c = Greater(n, three)"
BY_DATA = "n = ReduceSum<keepdims = 0>(X) c = Cast<to = 9>(n)"


def test_a_branch_decided_by_shapes_is_trained_at_every_size():
    body = f"Z = MatMul(X, W) {BY_SHAPE} Y = {BRANCHES}"
    model = parse(body, opset=11, W=(3, 3), zero=0, three=3)
    trainer = assert_trains(model, X)
    for rows in range(1, 8):
        z = normal(rows, 3) @ trainer.get_parameters()["W"]
        expected = np.exp(z) / np.exp(z).sum(1, keepdims=True) if rows > 3 else z * z
        np.testing.assert_allclose(trainer.predict(normal(rows, 3)), expected, rtol=1e-4)


LOOP = """Loop(three, "", X) <body = twice (int64 i, bool go, float[N, 3] v)
    => (bool on, float[N, 3] w) { on = Identity(go) t = Tanh(v) w = Add(t, X) }>"""


@pytest.mark.parametrize(
    "features",
    [
        f"Z = Neg(X) {BY_DATA} F = {BRANCHES}",
        f"F = {LOOP}",
        "G = com.microsoft.FusedMatMul<transA = 1>(X, X) F = MatMul(X, G)",
    ],
)
def test_nodes_off_the_gradients_path_run_as_they_are(features):
    model = parse(f"{features} Y = Mul(F, W)", opset=12, W=(3,), three=3)
    model.graph.value_info.add(
        name="G", type=parse("", "(float[3, 3] G) => ()").graph.input[0].type
    )
    trainer = assert_trains(model, X)
    np.testing.assert_array_equal(trainer.predict(X.astype(np.float64)), trainer.predict(X))


def test_two_unsupported_operators_are_named_and_one_off_the_path_is_not():
    body = """
        off = local.Third(X) Z = Mul(off, W)
        first = local.Riddle(Z) second = local.Mystery(first) Y = Mul(second, V)
    """
    model = parse(body, W=(3,), V=(3,))
    with pytest.raises(NotImplementedError, match=r"Riddle 'first', local\.Mystery 'second'\. R"):
        Trainer(model)
    assert Trainer(model, trainable=["V"]).trainable == ["V"]


@pytest.mark.parametrize(
    "body",
    [
        "s = SplitToSequence<axis = 1>(Z, two) Y = SequenceAt(s, last)",
        "s = SplitToSequence<axis = -1>(Z, parts) Y = SequenceAt(s, one)",
        """s = SplitToSequence<axis = 1, keepdims = 0>(Z) a = SequenceAt(s, two)
           t = SequenceErase(s, one) u = SequenceInsert(t, a, one) v = SequenceInsert(u, a)
           Y = ConcatFromSequence<axis = 1, new_axis = 1>(v)""",
        """e = SequenceEmpty() n = SequenceLength(e) s = SequenceConstruct(X, Z)
           t = SequenceInsert(s, Z, n) Y = ConcatFromSequence<axis = -1>(t)""",
    ],
)
def test_sequences_are_looked_through(body):
    constants = {"one": 1, "two": 2, "last": -1, "parts": [1, 4]}
    assert_trains(parse(f"Z = MatMul(X, W) {body}", opset=13, W=(3, 5), **constants), X)
