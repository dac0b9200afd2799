from itertools import permutations, product

import numpy as np
import pytest

from ortdata._backends import CUDA, serialize
from ortdata._ir import Graph
from ortdata._runtime import Session


def stored_as(graph, name, array, order, feeds):
    """The array as the transpose of an input."""
    feeds[name] = np.ascontiguousarray(array.transpose(np.argsort(order)))
    return graph.input(name, np.float32, feeds[name].shape).transpose(*order)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 3, 4), (2, 4, 5)),
        ((2, 3, 4), (1, 4, 5)),
        ((3, 4), (2, 4, 5)),
        ((6, 2, 3, 4), (2, 4, 5)),
        ((6, 2, 3, 4), (6, 1, 4, 5)),
        ((2, 3, 4), (4,)),
        ((4,), (2, 4, 5)),
    ],
)
def test_every_transpose_and_scale_gives_numpys_product(left, right):
    rng, graph, feeds, outputs = np.random.default_rng(0), Graph(), {}, {}
    a, b = (rng.standard_normal(shape, np.float32) for shape in (left, right))
    lefts, rights = (
        [
            stored_as(graph, f"{name}{order}", x, order, feeds)
            for order in permutations(range(x.ndim))
        ]
        for name, x in [("a", a), ("b", b)]
    )
    for x, y in product(lefts, rights):
        outputs[str(len(outputs))] = ((x * 3.0) @ y) / 2.0
    model = serialize(outputs, CUDA).model
    for found in Session(model.SerializeToString(), threads=1).run(feeds):
        np.testing.assert_allclose(found, a @ b * 1.5, atol=1e-5)


def test_attentions_scores_take_one_node():
    graph = Graph()
    query, key = (graph.input(name, np.float32, ["rows", 2, "steps", 8]) for name in "qk")
    model = serialize({"scores": (query * 0.5) @ key.swap_last_axes() / 3.0}, CUDA).model
    assert [node.op_type for node in model.graph.node] == ["FusedMatMul"]
