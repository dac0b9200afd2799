"""A kernel refuses what it is given, and reads nothing outside it."""

import numpy as np
import pytest

from ortdata import Trainer, losses
from ortdata._ir import Graph
from tests.kernels.engines import Refusal
from tests.kernels.running import run, written
from tests.models import blobs, mlp

TABLE = np.ones((5, 3), np.float32)


@pytest.mark.parametrize("index", [5, -6, 2**62, -(2**63)])
def test_an_index_out_of_range_is_refused(engine, index):
    graph = Graph()
    x, indices = graph.input("x", np.float32, [5, 3]), graph.input("i", np.int64, [5])
    for y in (x.op("Gather", indices), losses.CrossEntropy()._values(x, indices)[0]):
        with pytest.raises(Refusal, match=f"index {index} is out of"):
            engine.run(written([y * 2]), {"x": TABLE, "i": np.array([0, 1, index, 2, 0])})


@pytest.mark.parametrize("op", ["Add", "MatMul"])
def test_open_lengths_that_do_not_fit_are_refused(engine, op):
    graph = Graph()
    a, b = (graph.input(name, np.float32, [None, None]) for name in "ab")
    y = a.op(op, b)
    with pytest.raises(Refusal, match=r"does not fit|can be multiplied"):
        engine.run(written([y]), {"a": TABLE, "b": np.ones((4, 2), np.float32)})


def test_an_open_length_may_be_broadcast_again_in_each_of_many_layers():
    graph = Graph()
    total, step = (graph.input(name, np.float32, [None, 3]) for name in "ab")
    for _ in range(400):
        total += step
    # The runtime's Floor starts a region, which works out the last length from the first.
    (found,) = run([total.op("Floor") + step], {"a": TABLE, "b": TABLE[:1]})
    np.testing.assert_array_equal(found, TABLE * 402)


def test_a_program_whose_view_leaves_its_tensor_is_refused(engine):
    model = written([Graph().input("x", np.float32, [5, 3]).slice(0, 3, 5) * 2])
    program = model.graph.node[0].attribute[0]
    # The slice starts at element 9, and has two axes.
    assert program.s.count(b" 9 2 2 3 3 1") == 1
    program.s = program.s.replace(b" 9 2 2 3 3 1", b" 10 2 2 3 3 1")
    with pytest.raises(Refusal, match="a view inside its tensor"):
        engine.run(model, {"x": TABLE})


def test_a_file_that_names_our_domain_is_refused():
    model = mlp()
    model.graph.node[1].domain, model.graph.node[1].op_type = "ortdata", "Region"
    model.opset_import.add(domain="ortdata", version=1)
    with pytest.raises(ValueError, match="ortdata's own"):
        Trainer(model, "cross_entropy").step(*blobs())
