from collections import Counter

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ortdata import Trainer, losses
from ortdata._backends import PORTABLE
from ortdata._backends.serializing import serialize
from ortdata._step.graphs import step_graph
from ortdata._step.signature import Field, Specialiser
from ortdata._step.terms import TARGET
from tests.models import mlp, parse

FLOAT, INT = np.dtype(np.float32), np.dtype(np.int64)


def operators(trainer, target=PORTABLE):
    signature = Field("X", FLOAT, (32, 4)), Field(TARGET, INT, (32, 1))
    model = serialize(step_graph(trainer._recipe, signature).outputs, target).model
    onnx.checker.check_model(model, full_check=True)
    return Counter(node.op_type for node in model.graph.node)


def test_the_step_looks_written_by_hand():
    found = operators(Trainer(mlp(), "cross_entropy"))
    # Two forward, two for the weights, and one between the layers.
    assert found["Gemm"] == 5
    assert found["Sqrt"] == found["LogSoftmax"] == 1
    assert not found.keys() & {"Shape", "MatMul", "Transpose", "Identity", "Pow"}


def test_what_is_frozen_gets_no_gradient():
    assert operators(Trainer(mlp(), "cross_entropy", trainable=["2.*"]))["Gemm"] == 3


def test_an_l2_penalty_costs_two_nodes_for_its_gradient_and_three_for_its_value():
    model, penalty = mlp(hidden=4096), losses.L2(0.1, ["0.weight"])
    extra = operators(Trainer(model, "cross_entropy", penalty=penalty))
    extra.subtract(operators(Trainer(model, "cross_entropy")))
    assert +extra == {"ReduceSumSquare": 1, "Mul": 2, "Add": 2}


@given(st.lists(st.tuples(*[st.integers(1, 4)] * 3), min_size=1, max_size=60))
def test_a_few_signatures_serve_any_stream_and_claim_nothing_false(shapes):
    specialiser, chosen = Specialiser([]), set()
    for rows, a, b in shapes:
        exact = Field("a", FLOAT, (rows, a)), Field("b", FLOAT, (rows, b))
        chosen.add(signature := specialiser.choose(exact))
        lengths = {n: n for n in range(1, 5)}
        for loose, field in zip(signature, exact, strict=True):
            for dim, length in zip(loose.shape, field.shape, strict=True):
                assert lengths.setdefault(dim, length) == length
    assert len(chosen) <= Specialiser.MAX_EXACT + 3


def test_a_length_that_may_be_one_broadcasts_rightly():
    graph = """g (float[n, p] a, float[n, q] b) => (float[n, r] out) {
        scaled = Mul(a, w) out = Mul(scaled, b) }"""
    trainer = Trainer(parse(graph, w=np.float32([1])), lambda z, y: z.sum(1))
    for p, q in [(2, 2), (3, 3), (1, 4), (5, 1), (1, 6), (7, 7)]:
        batch = {"a": np.ones((2, p)), "b": np.ones((2, q))}
        assert trainer.gradients(batch, np.zeros(2))[1]["w"] == pytest.approx(max(p, q))


def test_a_target_is_not_broadcast_once_lengths_are_open():
    graph = "g (float[n, t] X) => (float[n, t] out) { out = Mul(X, w) }"
    trainer = Trainer(parse(graph, w=np.float32([1])))
    for length in (2, 3, 4):
        trainer.step(np.ones((2, length)), np.ones((2, length)))
    with pytest.raises(ValueError, match="shape"):
        trainer.step(np.ones((2, 5)), np.ones((2, 1)))
